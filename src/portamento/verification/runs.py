"""A model's values and noise on one case, whether it is run now or was traced before."""

from dataclasses import dataclass, field

from portamento.model import PLAIN, Arrays, CannotRun, Layer, Runner, Tap, Overrides
from portamento.model import Case
from portamento.verification.cases import valid_part
from portamento.verification.noise import Noise, gradient_noise, layer_noise
from portamento.verification.recording import OUTPUT, Spool, outputs_of, record, record_gradients
from portamento.tensors.size import Size, gap, size_of
from portamento.tensors import Tensors
from portamento.tensors.dtypes import is_float


@dataclass
class Run:
    """One model's run on one case."""

    case: Case
    values: Tensors = field(default_factory=dict)
    noise: Noise = field(default_factory=dict)
    error: str = ""
    """What the model raised, if it didn't get through."""
    gradients: Tensors = field(default_factory=dict)
    """Losses and gradients."""


def same_inputs(a: Arrays, b: Arrays) -> bool:
    """To within the last bit or two: features may have been computed on another machine."""
    return len(a) == len(b) and all(
        x.shape == y.shape and gap(x, y).peak <= 2e-7 * size_of(x).peak * is_float(x.dtype)
        for x, y in zip(a.values(), b.values(), strict=True)
    )


class Replay(Runner):
    """A stored trace, as a model that knows only the inputs it was traced on."""

    def __init__(self, description: str, layers: dict[str, Layer], takes: list[Run]) -> None:
        self.description, self.layers, self.takes = description, layers, takes

    def find(self, inputs: Arrays) -> Run | None:
        return next((take for take in self.takes if same_inputs(take.case.inputs, inputs)), None)

    def declines(self, inputs: Arrays) -> str:
        return "" if self.find(inputs) else "its trace was not made on these inputs"

    def _take(self, inputs: Arrays, overrides: Overrides) -> Run:
        take = self.find(inputs)
        if take is None or take.error or overrides.alters or overrides.watch:
            raise CannotRun(take.error if take and take.error else "a trace can't be run again")
        return take

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        values = self._take(inputs, overrides).values
        for name, tensor in values.items():
            if tap and not name.startswith(OUTPUT):
                tap(name, tensor.read())
        return {name.removeprefix(OUTPUT): values[name].read() for name in outputs_of(values)}


def run_case(runner: Runner, case: Case, spool: Spool, earlier: dict[str, Run] | None) -> Run:
    """Run one case. With the `earlier` takes it is the reference's, and its noise is measured too."""
    if isinstance(runner, Replay) and (stored := runner.find(case.inputs)):
        return stored
    take = Run(case)
    try:
        record(runner, case.inputs, spool, take.values)
    except CannotRun as error:
        return Run(case, take.values, error=str(error))
    if not outputs_of(take.values):
        return Run(case, error="it returned no tensor")
    if earlier is None:
        return take
    alone = [earlier[name] for name in case.items]
    if alone and all(has_items(name, take, alone) for name in outputs_of(take.values)):
        # The items were measured alone already, and padding adds no rounding of its own.
        for item in alone:
            take.noise = {name: take.noise.get(name, Size()) | item.noise.get(name, Size()) for name in take.values}
    else:
        take.noise = layer_noise(runner, case.inputs, take.values)
    return take


def has_items(name: str, padded: Run, alone: list[Run]) -> bool:
    shape = padded.values[name].shape
    return all(name in item.values and valid_part(shape, item.values[name].shape, 0, len(alone)) for item in alone)


def add_gradients(runner: Runner, take: Run, spool: Spool, with_noise: bool) -> None:
    if isinstance(runner, Replay):
        if not take.gradients:
            raise CannotRun("its trace was made without --gradients")
        return
    take.gradients = record_gradients(runner, take.case.inputs, spool)
    if with_noise:
        take.noise |= gradient_noise(runner, take.case.inputs, take.gradients)
