"""How large a model's layers are on an input, and so on how much of a long one they can be kept."""

from dataclasses import dataclass, replace

from portamento.model import Arrays, CannotRun, Case, Runner
from portamento.tensors import Array
from portamento.verification.pairing import kind_of
from portamento.verification.recording import listen

LARGE_BYTES = 256 * 2**20
"""Of one model's layers on one case. Past this they are compared on an excerpt, and only the outputs on all of it."""
EXCERPT_BYTES = 96 * 2**20


@dataclass(frozen=True)
class Extent:
    values: int
    """In all layers."""
    frames: int
    """The most that attention may have been run over."""
    nbytes: int
    calls: int
    """Of layers."""


def extent_of(runner: Runner, inputs: Arrays, batch: int = 1) -> Extent | None:
    """None if the model can't be run on them."""
    values, frames, nbytes = 1, 1, 1
    calls = 0

    def count(name: str, output: Array) -> None:
        nonlocal values, frames, nbytes, calls
        calls += 1
        values += output.size
        nbytes += output.nbytes
        # Attention, whose cost grows with the square of the frames, always has linear layers around it.
        if output.ndim > 1 and output.size and kind_of(runner.layer(name).kind) in ("linear", "attention"):
            frames = max(frames, output.size // output.shape[-1] // batch if output.ndim < 4 else output.shape[-2])

    try:
        listen(runner, inputs, count)
    except CannotRun:
        return None
    return Extent(values, frames, nbytes, calls)


def lengths_that_fit(extent: Extent, length: int) -> tuple[int, int]:
    """From its extent at one `length`: the longest input that is not large, and the length of an excerpt."""
    return length * LARGE_BYTES // extent.nbytes, length * EXCERPT_BYTES // extent.nbytes


def as_excerpt(case: Case, of: str) -> Case:
    return replace(case, name=f"{of}, an excerpt", variation="length", text=None, excerpt_of=of)
