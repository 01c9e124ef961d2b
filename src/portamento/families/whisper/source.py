"""What every target asks of the model that it is to write."""

from dataclasses import replace

from portamento.errors import PortamentoError
from portamento.families.whisper.config import Config, Generation
from portamento.families.whisper.ids import SpecialIds
from portamento.families.whisper.layouts import LAYOUTS
from portamento.families.whisper.standard import default_alignment_heads, default_generation
from portamento.recipes.ledger import Plan
from portamento.targets.target import Job


def canonical_of(job: Job) -> Plan:
    """From the job's tensors to the canonical ones. Refuses a model that only its own library can run rightly."""
    assert job.model is not None
    if job.model.config.obstacles:
        raise PortamentoError(*job.model.config.obstacles[0])
    layout = LAYOUTS[job.model.layout]
    return layout.canonical(job.model if job.dtype else layout.narrowed(job.model))


def require_ids(job: Job) -> SpecialIds:
    assert job.model is not None
    config: Config = job.model.config
    if config.obstacles:
        raise PortamentoError(*config.obstacles[0])
    if config.ids is None:
        raise PortamentoError(
            f"{job.model.checkpoint.path} has a missing tokenizer that can't be inferred",
            f"Nothing says which of its {config.vocabulary:,} tokens start a text, end it, and name its language.",
            "Give its tokenizer.json with --vocab.",
        )
    return config.ids


def generation_of(job: Job) -> tuple[Generation, list[str]]:
    """With OpenAI's defaults for what the source doesn't state, and with alignment heads that its decoder has."""
    assert job.model is not None
    config: Config = job.model.config
    stated, default = config.generation, default_generation(require_ids(job))
    notes = []
    if stated.suppressed is None:
        notes.append("The source doesn't say which tokens are suppressed, so openai-whisper's are.")
    suppressed = default.suppressed if stated.suppressed is None else stated.suppressed
    first = default.suppressed_first if stated.suppressed_first is None else stated.suppressed_first
    heads = stated.alignment_heads
    decoder = config.decoder
    if not heads:
        notes.append("The source has no alignment heads, so words are timed by the decoder's upper half.")
    elif not config.heads_fit:
        heads = None
        notes.append(
            f"The source's alignment heads are another model's: its decoder has only {decoder.layers} layers of "
            f"{decoder.heads} heads. Words are timed by the decoder's upper half instead."
        )
    complete = replace(
        stated,
        suppressed=_within(suppressed, config.vocabulary),
        suppressed_first=_within(first, config.vocabulary),
        alignment_heads=heads or default_alignment_heads(config),
    )
    return complete, notes


def _within(tokens: tuple[int, ...] | None, vocabulary: int) -> tuple[int, ...]:
    """transformers passes over an id that the model doesn't have, and native code may write out of bounds."""
    return tuple(token for token in tokens or () if 0 <= token < vocabulary)
