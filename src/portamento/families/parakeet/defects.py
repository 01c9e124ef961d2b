"""What in a folder's own files makes its library crash, or write another text than the network decides on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from portamento.errors import some
from portamento.families.companions import optional_settings, tokenizer_in
from portamento.families.parakeet import tokenizer_json
from portamento.families.parakeet.config import EMBEDDING, FILTERS, WINDOW, Config, TransducerHead
from portamento.families.parakeet.layouts import NEMO
from portamento.families.parakeet.limits import starts_from_zeros
from portamento.families.parakeet.nemo_describe import value_at
from portamento.families.parakeet.read import nemo_tree
from portamento.families.parakeet.transformers_config import CONFIG, GENERATION, PROCESSOR, generation_settings
from portamento.model import Divergence, Model
from portamento.model.vocabulary import WORD_START, is_special

_NOT_GREEDY: dict[str, Any] = {
    "num_beams": 1,
    "do_sample": False,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    **dict.fromkeys(("max_length", "max_new_tokens", "min_new_tokens", "max_time", "stop_strings", "sequence_bias")),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id")),
}
"""The settings of `generate` that change a text, with the values at which they don't."""


def _unloadable(library: str, evidence: str) -> Divergence:
    return Divergence("the model's files", f"{library} can't load it", "Convert it again.", (evidence,))


def _of_decoding(evidence: str, fix: str) -> Divergence:
    return Divergence("decoding", "other decoding settings", fix, (evidence,))


def _is_never_written(token: Any, config: Config) -> bool:
    texts = config._tokenizer.model.texts
    return isinstance(token, int) and (
        token > config.pieces or (0 <= token < config.pieces and is_special(texts[token]))
    )


def _of_generate(folder: Path, config: Config, head: TransducerHead) -> Iterator[Divergence]:
    stated = optional_settings(folder / GENERATION) or optional_settings(folder / CONFIG)
    wanted = generation_settings(config, head)
    ends = stated.get("eos_token_id")
    wrong = [
        key for key in ("decoder_start_token_id", "suppress_tokens") if (stated.get(key) or None) != wanted.get(key)
    ]
    if not all(_is_never_written(token, config) for token in (ends if isinstance(ends, list) else [ends])):
        wrong.append("eos_token_id")
    wrong += [key for key, neutral in _NOT_GREEDY.items() if stated.get(key) not in (None, neutral, [])]
    for key in wrong:
        evidence = f"{GENERATION} has {key} {stated.get(key)}, where `generate` needs {wanted.get(key, 'none')}."
        yield _of_decoding(evidence, f"Set {key} in {GENERATION}.")
    if not head.durations_are_indices:
        evidence = f"transformers takes a duration's index for its value, and these are {list(head.durations)}."
        yield _of_decoding(evidence, "Keep this model in NeMo or MLX.")


def _of_the_tokenizer(folder: Path, config: Config) -> Iterator[Divergence]:
    path, processor = folder / tokenizer_json.NAME, optional_settings(folder / PROCESSOR)
    _, ids = tokenizer_json.read(path, config.pieces)
    has_blank = str(processor.get("blank_token", "<blank>")) in ids
    merges_repeats = (processor.get("decoder_type") or ("tdt" if has_blank else "ctc")) == "ctc"
    if merges_repeats != config.ctc:
        does = "keeps a label that is repeated on the next frame" if config.ctc else "merges a token that is said twice"
        yield _of_decoding(f"Its processor {does}.", f"Set decoder_type in {PROCESSOR}.")
    if WORD_START not in str(optional_settings(path).get("decoder")):
        yield _of_decoding(
            f"Its tokenizer doesn't turn {WORD_START} into a space.", f"Mend the decoder in {path.name}."
        )
    padding = tokenizer_in(folder).get("pad_token")
    if config.transducer and padding in config._tokenizer.model.texts and not is_special(padding):
        yield _of_decoding(f"Its tokenizer drops the piece {padding!r} as padding.", "Make the blank its pad_token.")


def of_transformers(model: Model) -> Iterator[Divergence]:
    folder, config = model.checkpoint.path.parent, model.config
    if config.transducer:
        yield from _of_generate(folder, config, config.transducer)
    yield from _of_the_tokenizer(folder, config)
    if model.assumes("features"):
        yield _unloadable("AutoProcessor", "The folder has no preprocessor's config.")


def of_nemo(model: Model) -> Iterator[Divergence]:
    """Only of an archive: bare weights are not for `restore_from`."""
    config, tree, checkpoint = model.config, nemo_tree(model), model.checkpoint
    if checkpoint.format != NEMO:
        return
    head = config.transducer
    sections = ["preprocessor", "encoder", "decoder", *(["joint"] if head else [])]
    keys = ["target", "tokenizer.dir", *(f"{name}._target_" for name in sections), *(["labels"] if head else [])]
    missing = [key for key in keys if value_at(tree, key) is None]
    missing += [name for name in (WINDOW, FILTERS) if name not in checkpoint]
    if not any(name.endswith("vocab.txt") for name in model.enclosed_files):
        missing.append("the tokenizer's vocab.txt")
    if missing:
        yield _unloadable("NeMo", f"It lacks {some(missing)}.")
    widths = {"enc_hidden": config.encoder.width, "pred_hidden": head.width} if head else {}
    for key, width in widths.items():
        if (stated := value_at(tree, f"model_defaults.{key}")) != width:
            yield _unloadable("NeMo", f"It builds the joint by model_defaults.{key}, which is {stated}, not {width}.")


def of_mlx(model: Model) -> Iterator[Divergence]:
    head, tree = model.config.transducer, nemo_tree(model)
    if head is None:
        return
    if not starts_from_zeros(model.config, dict(model.checkpoint)):
        evidence = "The blank's embedding is not zero, and parakeet-mlx starts every text from zeros."
        yield Divergence(EMBEDDING, "another start", "Use a runtime that starts from the blank.", (evidence,))
    durations = list(head.durations)
    for key in ("model_defaults.tdt_durations", "decoding.durations") if durations else ():
        if (stated := value_at(tree, key)) is None or (key.startswith("decoding") and stated != durations):
            evidence = f"parakeet-mlx needs {durations} in {key}, or it decodes the model as an RNN-T, or fails."
            yield _of_decoding(evidence, f"Set that key in {CONFIG}.")
