"""openai-whisper and mlx-whisper ship their tokenizer, mel filters and suppress lists, and read none from a model."""

from dataclasses import replace

from portamento.errors import PortamentoError, some
from portamento.families.whisper.config import Config
from portamento.families.whisper.ids import ENGLISH_ONLY
from portamento.families.whisper.openai.dims import POSITIONS
from portamento.families.whisper.openai_limits import refuse_what_openai_cannot_hold
from portamento.families.whisper.standard import default_generation, is_standard
from portamento.families.whisper.tokenizer_files import ids_in, read_tokenizer
from portamento.model import Divergence, LoadOptions
from portamento.targets.target import Job

_MELS = (80, 128)


def with_given_tokenizer(config: Config, load_options: LoadOptions) -> Config:
    """--vocab says what a source really is. A port has the package's tokenizer, whatever we are told."""
    if load_options.vocab is None or load_options.gaps_only:
        return replace(config, tokenizer_by_size=True)
    tokenizer = read_tokenizer(load_options.vocab)
    ids = ids_in(tokenizer) or config.ids
    if max(len(tokenizer.pieces), ids.no_timestamps if ids else 0) >= config.vocabulary:
        raise PortamentoError(
            f"{load_options.vocab} has more tokens than the model's {config.vocabulary:,}",
            "Give the model's own tokenizer.",
        )
    return replace(config, tokenizer=tokenizer, ids=ids)


def defects(config: Config, library: str) -> list[Divergence]:
    found = {}
    if config.features.mels not in _MELS:
        found["encoder.conv1"] = f"{library} has mel filters for 80 and 128 bins, and not for {config.features.mels}."
    if config.encoder.positions != POSITIONS:
        found["encoder.embed_positions"] = (
            f"{library} always feeds the encoder {POSITIONS:,} positions, and it has {config.encoder.positions:,}."
        )
    if config.vocabulary < ENGLISH_ONLY:
        found["vocabulary"] = f"{library}'s tokenizer has more tokens than the model's {config.vocabulary:,}."
    fix = "Use --to transformers, which takes its features and its tokenizer from the model's folder."
    return [Divergence(layer, "the runtime can't run it", fix, (evidence,)) for layer, evidence in found.items()]


def refuse_what_it_cannot_hold(job: Job, library: str) -> None:
    assert job.model is not None
    config: Config = job.model.config
    refuse_what_openai_cannot_hold(job, library)
    if config.tokenizer and not is_standard(config.tokenizer):
        raise PortamentoError(
            f"this model's tokenizer isn't OpenAI's, and {library} always uses that one",
            "It would spell the model's tokens as other text.",
            "These targets can hold it: transformers, ctranslate2, whisper-cpp, onnx and sherpa-onnx.",
        )
    for defect in defects(config, library):
        raise PortamentoError(defect.evidence[0].removesuffix("."), defect.fix)


def decoding_notes(config: Config, library: str) -> list[str]:
    """The arguments that stand for the source's decoding settings, where those aren't the package's defaults."""
    assert config.ids is not None
    own, default = config.generation, default_generation(config.ids)
    text_in = config.ids.text_among
    notes = []
    arguments = []
    if own.language and config.ids.languages:
        arguments.append(f"language={own.language!r}")
    if own.translate:
        arguments.append("task='translate'")
    if own.suppressed is not None and text_in(own.suppressed) != text_in(default.suppressed):
        arguments.append(f"suppress_tokens={text_in(own.suppressed)}")
    if own.suppressed_first is not None and text_in(own.suppressed_first) != text_in(default.suppressed_first):
        if first := text_in(own.suppressed_first):
            notes.append(f"The source suppresses tokens {some(first)} at first, and {library} a space and the end.")
        else:
            arguments.append("suppress_blank=False")
    if arguments:
        given = ", ".join(arguments)
        notes.append(f"{library} reads no decoding settings from a model. For the source's, transcribe with {given}.")
    return notes
