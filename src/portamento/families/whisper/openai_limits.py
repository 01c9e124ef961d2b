"""What OpenAI's design takes for granted, and so openai-whisper, MLX and whisper.cpp have no place for."""

from dataclasses import asdict, fields

from portamento.errors import PortamentoError, some
from portamento.families.whisper.config import Config
from portamento.families.whisper.ids import ENGLISH_ONLY, LARGE_V3, MULTILINGUAL, SpecialIds, ids_by_size
from portamento.speech.log_mel import LogMel
from portamento.targets.target import Job

FEED_FORWARD_RATIO = 4
_OPENAI_VOCABULARIES = (ENGLISH_ONLY, MULTILINGUAL, LARGE_V3)
_WITH_A_TOKENIZER = "These targets can hold it: transformers, ctranslate2 and onnx."


def refuse_what_openai_cannot_hold(job: Job, runtime: str) -> None:
    """`runtime` is its name as its users have it. A model that passes is tied, so it has no `proj_out.weight`."""
    assert job.model is not None
    config: Config = job.model.config
    _refuse_other_ids(config, runtime)
    if not config.tied:
        raise PortamentoError(
            f"this model has an untied output layer, and {runtime} has no place for one",
            "It scores tokens with the token embedding, so what proj_out.weight has learned would be lost.",
            "These targets can hold it: transformers, ctranslate2, onnx and sherpa-onnx.",
        )
    _refuse_other_layers(config, runtime)
    refuse_other_features(config, runtime, "Use --to transformers, which has a setting for it.")


def _refuse_other_ids(config: Config, runtime: str) -> None:
    assumed = ids_by_size(config.vocabulary)
    moved = _moved_ids(config.ids, assumed) if config.ids else []
    named = config.tokenizer.added if config.tokenizer else {}
    added = [text for token, text in named.items() if token < config.vocabulary and not text.startswith("<|")]
    listed = f"The added tokens are {some(map(repr, added))}." if added else ""
    if config.vocabulary not in _OPENAI_VOCABULARIES:
        raise PortamentoError(
            f"this model's vocabulary has {config.vocabulary:,} tokens, and {runtime} knows only OpenAI's three",
            f"Those have {ENGLISH_ONLY:,}, {MULTILINGUAL:,} and {LARGE_V3:,}.",
            "It works out the special ids from the vocabulary's size, and can't write an added token.",
            listed,
            _WITH_A_TOKENIZER,
        )
    if moved:
        raise PortamentoError(
            f"{runtime} would get this model's special ids wrong, as it does with any added token",
            f"It works them out from the vocabulary's size, {config.vocabulary:,}: {some(moved, 3)}.",
            "English may stay right, while other languages are translated or loop.",
            listed,
            _WITH_A_TOKENIZER,
        )


def _moved_ids(own: SpecialIds, assumed: SpecialIds) -> list[str]:
    names = [field.name for field in fields(SpecialIds) if field.name != "languages"]
    pairs = {name.replace("_", " "): (getattr(own, name), getattr(assumed, name)) for name in names}
    pairs |= {f"<|{code}|>": (token, assumed.languages.get(code, "missing")) for code, token in own.languages.items()}
    return [f"{name} would be {found} and not {token}" for name, (token, found) in pairs.items() if token != found]


def _refuse_other_layers(config: Config, runtime: str) -> None:
    if config.activation != "gelu":
        advice = "Use --to transformers, or --to onnx."
        raise PortamentoError(f"this model's activation is {config.activation}, and {runtime} has only gelu", advice)
    hidden = FEED_FORWARD_RATIO * config.width
    for side, stack in (("encoder", config.encoder), ("decoder", config.decoder)):
        if stack.hidden != hidden:
            raise PortamentoError(
                f"this model's {side} has feed-forwards of {stack.hidden}, and {runtime} would make them {hidden}",
                f"They are always {FEED_FORWARD_RATIO} times the width there.",
                "These targets can hold it: transformers, ctranslate2, onnx and sherpa-onnx.",
            )


def refuse_other_features(config: Config, runtime: str, advice: str) -> None:
    fixed = asdict(LogMel(config.features.mels))
    for name, value in asdict(config.features).items():
        if value != fixed[name]:
            raise PortamentoError(
                f"this model's features have {name} {value}, and {runtime} always uses {fixed[name]}",
                advice,
            )
