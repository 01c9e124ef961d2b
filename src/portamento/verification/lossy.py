"""A port in half precision answers two questions apart: is it right, and what does it cost?"""

from dataclasses import dataclass

from portamento.model import CannotRun, Runner, LoadedModel, Overrides
from portamento.verification import task
from portamento.verification.causes.precision import FLOAT16_MAX, OVERFLOW_FIX
from portamento.verification.layers import Comparison
from portamento.verification.layout import aligned
from portamento.verification.recording import OUTPUT, record
from portamento.tensors.size import gap, size_of
from portamento.model import Divergence
from portamento.verification.verdict import Compared, Verdict

_RUINED = 0.25  # of a layer's size; float16's rounding stays far below this, and an overflow doesn't


@dataclass(frozen=True)
class Lossy:
    exact: Runner
    """The reference with its weights unrounded."""
    budget: float | None = None
    float16: tuple[Runner, Overrides] | None = None
    """How to run the port as its users will, if that is in float16, which can overflow."""
    port: Runner | None = None
    """The port as it is, if what was compared had its rounding taken out."""
    ranges: bool = False
    """It will run in float16 on other hardware than this, so its activations have to fit."""


def check_overflow(verdict: Verdict, comparison: Comparison, port: Runner, overrides: Overrides, main: Compared) -> None:
    take = next(iter(comparison.theirs.values()))
    try:
        narrow = record(port, take.case.inputs, comparison.spool, {}, overrides)
    except CannotRun as error:
        if "overflow" in str(error):  # as when a mask's -1e9 is put into a float16 tensor
            evidence = f"It is right in float32, and in float16 it raises {error}"
            verdict.fail("outputs", Divergence(main.name, "float16 overflow", OVERFLOW_FIX, (evidence,)))
        else:
            verdict.notes.append(f"Overflow was not checked: the port can't compute in float16 here ({error}).")
        return

    def ruined(name: str) -> bool:
        if name not in narrow or narrow[name].shape != take.values[name].shape:
            return False
        wide = take.values[name].read()
        error, size = gap(wide, narrow[name].read()), size_of(wide)
        return size.finite and not error.rms <= _RUINED * size.rms

    if ruined(main.port_name):
        name = next(filter(ruined, take.values))
        ours = next((pair.reference for pair in comparison.pairs if pair.port == name), name)
        evidence = f"It is right in float32, where its output reaches {size_of(take.values[name].read()).peak:.4g}."
        verdict.fail("outputs", Divergence(ours, "float16 overflow", OVERFLOW_FIX, (evidence,), name, take.case.name))


def check_ranges(verdict: Verdict, comparison: Comparison) -> None:
    takes = (take for take in comparison.theirs.values() if not take.case.items)
    peak, layer = max((size_of(tensor.read()).peak, name) for take in takes for name, tensor in take.values.items())
    said = f"The largest activation is {peak:.5g}, in {layer}, and float16 ends at 65,504."
    if peak > FLOAT16_MAX:
        verdict.fail("outputs", Divergence(layer, "float16 overflow", "Leave --dtype float16 out.", (said,)))
    else:
        verdict.notes.append(said)


def check_cost(verdict: Verdict, lossy: Lossy, comparison: Comparison, main: Compared, reference: LoadedModel) -> None:
    ours, theirs = [], []
    for take in (take for take in comparison.theirs.values() if not take.case.items):
        inputs = take.case.inputs
        ours.append(lossy.exact.run(inputs)[main.name.removeprefix(OUTPUT)])
        scores = (
            lossy.port.run(inputs)[main.port_name.removeprefix(OUTPUT)]
            if lossy.port
            else take.values[main.port_name].read()
        )
        found = aligned(scores, ours[-1])
        assert found is not None
        theirs.append(found)
        for place, said in enumerate(verdict.transcripts):
            if said.audio == take.case.name and (words := reference.vocabulary):  # show what its users will get
                verdict.transcripts[place] = task.transcript(said.audio, ours[-1][0], found[0], (words, words), 0)
    task.settle_cost(verdict, task.cost(ours, theirs, reference.labelled, lossy.budget), main.name)
