"""Look through the layers of a large case a section at a time, so that only one section is ever kept."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from portamento.model import CannotRun, Case, Runner
from portamento.tensors.dtypes import is_float
from portamento.verification.pairing import Pair
from portamento.verification.recording import outputs_of, record
from portamento.verification.runs import Run
from portamento.verification.spool import Spool

SECTION_BYTES = 384 * 2**20
"""Of one model's layers."""


def shows_each_frame(large: Run, small: Run) -> bool:
    """Whether a float output grows with the input. Labels, and a mean over time, can hide a fault in a few frames."""
    floats = (name for name in outputs_of(large.values) if is_float(large.values[name].dtype))
    return any(name not in small.values or large.values[name].size > small.values[name].size for name in floats)


def growth(small: Case, large: Case) -> float:
    """How many times larger its layers will be."""
    sizes = [max(values.size for values in case.inputs.values()) for case in (small, large)]
    return sizes[1] / sizes[0]


def sections(pairs: Sequence[Pair], small: Run, large: Run) -> Iterator[list[Pair]]:
    """Consecutive pairs. The reference's run on a `small` case says how large their values will be."""
    section: list[Pair] = []
    nbytes = 0.0
    for pair in pairs:
        own = small.values[pair.reference].nbytes * growth(small.case, large.case)
        if section and nbytes + own > SECTION_BYTES:
            yield section
            section, nbytes = [], 0.0
        section.append(pair)
        nbytes += own
    if section:
        yield section


def with_layers(runner: Runner, run: Run, names: Sequence[str], small: Run, spool: Spool) -> Run:
    """A run that has only its outputs, with these layers too. A `small` one gives the order in which they finish."""
    wanted = frozenset(names)
    last = next(name for name in reversed(small.values) if name in wanted)
    section = replace(run, values={}, noise=dict(run.noise), layers=wanted, until=last)
    with suppress(CannotRun):
        record(runner, run.case.inputs, spool, section.values, section.overrides, wanted)
    section.values |= run.values
    return section
