"""A model's values and noise on one case, whether it is run now or was traced before."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from portamento.model import PLAIN, Arrays, CannotRun, Case, Layer, Overrides, Runner, Tap
from portamento.tensors import Array, Computed, Tensors
from portamento.tensors.dtypes import is_float
from portamento.tensors.size import Size, gap, size_of
from portamento.verification.noise import Noise, further_noise, gradient_noise, layer_noise
from portamento.verification.recording import OUTPUT, Layers, is_output, outputs_of, record, record_gradients
from portamento.verification.spool import Spool
from portamento.verification.timing import valid_part

NO_TENSOR = "it returned no tensor"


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
    rounding: Noise = field(default_factory=dict)
    """For a lossy model: how far the rounding that is still in it moves each value."""
    layers: Layers = None
    """Those that were listened to."""
    until: str | None = None
    """The layer at which it stopped. Its outputs are then those of another run."""
    landmarks: Tensors = field(default_factory=dict)
    """A few layers of a case that is too large to keep them all."""
    measured_further: bool = False

    @property
    def overrides(self) -> Overrides:
        """What it takes to make this run again."""
        return Overrides(earlier=self.case.earlier, until=self.until)


def same_inputs(a: Arrays, b: Arrays) -> bool:
    """To within the last bit or two: features may have been computed on another machine."""
    return len(a) == len(b) and all(
        x.shape == y.shape and (np.array_equal(x, y) or gap(x, y).peak <= 2e-7 * size_of(x).peak * is_float(x.dtype))
        for x, y in zip(a.values(), b.values(), strict=True)
    )


class Replay(Runner):
    """A stored trace, as a model that knows only the inputs it was traced on."""

    def __init__(self, description: str, layers: Mapping[str, Layer], runs: list[Run]) -> None:
        self.description, self.layers, self.runs = description, layers, runs
        self.stored_weights: Tensors = {}
        self.stored_constants: Tensors = {}
        self.stored_owners: Mapping[str, list[str]] = {}
        self.stored_settings: Mapping[str, dict[str, float]] = {}

    def find(self, inputs: Arrays, earlier: tuple[Arrays, ...] = ()) -> Run | None:
        alike = (run for run in self.runs if len(run.case.earlier) == len(earlier))
        return next((run for run in alike if same_inputs(run.case.inputs, inputs)), None)

    def declines(self, inputs: Arrays) -> str:
        traced = any(same_inputs(run.case.inputs, inputs) for run in self.runs)
        return "" if traced else "its trace was not made on these inputs"

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        run = self.find(inputs, overrides.earlier)
        if run is None or run.error or overrides.alters or overrides.watch:
            raise CannotRun(run.error if run and run.error else "a trace can't be run again")
        for name, tensor in run.values.items():
            if tap and not is_output(name):
                tap(name, tensor.read())
        return {name.removeprefix(OUTPUT): run.values[name].read() for name in outputs_of(run.values)}

    def weights(self) -> Tensors:
        return dict(self.stored_weights)

    def constants(self, inputs: Arrays) -> Tensors:
        return dict(self.stored_constants)

    def weights_of(self, layer: str) -> list[str]:
        return self.stored_owners.get(layer.partition("#")[0], [])

    def settings(self, layer: str) -> dict[str, float]:
        return self.stored_settings.get(layer.partition("#")[0], {})


def refusal(runner: Runner, case: Case) -> str:
    """Why a model doesn't take a case, as far as that is known without running it."""
    if isinstance(runner, Replay):
        return "" if runner.find(case.inputs, case.earlier) else "its trace was not made on these inputs"
    return next(filter(None, map(runner.declines, (case.inputs, *case.earlier))), "")


def run_case(runner: Runner, case: Case, spool: Spool, layers: Layers = None) -> Run:
    if isinstance(runner, Replay) and (stored := runner.find(case.inputs, case.earlier)):
        return Run(case, stored.values, dict(stored.noise), stored.error, stored.gradients, stored.rounding)
    run = Run(case, layers=layers)
    try:
        record(runner, case.inputs, spool, run.values, run.overrides, layers)
    except CannotRun as error:
        return Run(case, run.values, error=str(error))
    return run if outputs_of(run.values) else Run(case, error=NO_TENSOR)


def forget_layers(runner: Runner, run: Run, spool: Spool) -> None:
    """Free a run's layers. They keep their shapes, and reading one makes the run again."""
    case, layers = run.case, run.layers
    again = cache(lambda: run_case(runner, case, spool, layers).values)

    def recall(name: str) -> Array:
        return again()[name].read()

    for name, tensor in run.values.items():
        if not is_output(name) and not isinstance(runner, Replay):
            run.values[name] = Computed(tensor.shape, tensor.dtype, partial(recall, name))


def run_with_noise(runner: Runner, case: Case, spool: Spool, earlier: Mapping[str, Run]) -> Run:
    """For a trace, whose noise can't be measured further when a port needs it."""
    run = run_case(runner, case, spool)
    measure_noise(runner, run, earlier)
    measure_further(runner, run)
    return run


def measure_noise(runner: Runner, run: Run, earlier: Mapping[str, Run]) -> None:
    """Of a reference's run. `earlier` are its runs so far, by the name of their case."""
    if run.error or isinstance(runner, Replay):
        return
    alone = [earlier[name] for name in run.case.items]
    if alone and all(has_items(name, run, alone) for name in outputs_of(run.values)):
        # The items were measured alone already, and padding adds no rounding of its own.
        for item in alone:
            run.noise = {name: run.noise.get(name, Size()) | item.noise.get(name, Size()) for name in run.values}
    elif same := next((other for other in earlier.values() if _same_result(run, other)), None):
        run.noise = dict(same.noise)
    else:
        run.noise = run.noise | layer_noise(runner, run.case, run.values, run.overrides, run.layers)


def measure_further(runner: Runner, run: Run) -> bool:
    """Add more runs to a reference's noise. False if there are none to add."""
    if run.error or run.measured_further or isinstance(runner, Replay):
        return False
    further = further_noise(runner, run.case.inputs, run.values, run.overrides, run.layers)
    run.noise = run.noise | {name: moved | run.noise.get(name, Size()) for name, moved in further.items()}
    run.measured_further = True
    return True


def _same_result(run: Run, other: Run) -> bool:
    if other.error or not same_inputs(run.case.inputs, other.case.inputs) or list(run.values) != list(other.values):
        return False
    return all(np.array_equal(run.values[name].read(), other.values[name].read()) for name in outputs_of(run.values))


def has_items(name: str, padded: Run, alone: list[Run]) -> bool:
    shape = padded.values[name].shape
    return all(name in item.values and valid_part(shape, item.values[name].shape, 0, len(alone)) for item in alone)


def add_gradients(runner: Runner, run: Run, spool: Spool, with_noise: bool) -> None:
    if isinstance(runner, Replay):
        if not run.gradients:
            raise CannotRun("its trace was made without --gradients")
        return
    run.gradients = record_gradients(runner, run.case.inputs, spool)
    if with_noise:
        run.noise |= gradient_noise(runner, run.case.inputs, run.gradients)
