"""Any ML program in float16, or with int8 weights. Each layer's precision is chosen by what it is measured to cost."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from portamento.backends.coreml.halving import LARGEST, halved, unfit_for_float16
from portamento.backends.coreml.int8_weights import channel_axes, codes_and_scales, with_int8
from portamento.backends.coreml.quantise import SCHEMES
from portamento.backends.coreml.runner import MilRunner
from portamento.backends.coreml.trials import Trials
from portamento.backends.export import Lowered, Lowering
from portamento.errors import PortamentoError
from portamento.formats.coreml.bundle import write_package
from portamento.formats.coreml.program import COMPUTED, ROUTE, CoreMLCheckpoint, Program
from portamento.formats.reading import open_checkpoint
from portamento.measure.outputs import Outputs, damage_of_outputs
from portamento.measure.sensitivity import Choice, Damage, Scheme, choose
from portamento.model import Overrides
from portamento.tensors.dtypes import FLOAT32

_HALF_SCHEMES = (Scheme("float16", 0.5), Scheme("float32", 1.0))
_HEADROOM = 4  # times the largest value that was seen, for louder speech than was measured on


def _refuse_what_cannot_be_lowered(checkpoint: CoreMLCheckpoint, scheme: str) -> None:
    program, name = checkpoint.program, checkpoint.path.name
    operations = list(program.body.walk())
    types = {output.dtype for one in operations for output in one.outputs}
    original = "Give the program that it was made from, or its source model."
    if any(one.kind.startswith("constexpr_") or one.kind == "quantize" for one in operations):
        raise PortamentoError(f"{name} is already compressed", original)
    if scheme == "float16" and "fp16" in types:
        raise PortamentoError(f"{name} already computes in float16", original)
    if program.functions or "list" in types:
        has = "several functions" if program.functions else "lists of tensors"
        raise PortamentoError(f"{name} has {has}, which can't be written again", "Use coremltools.optimize for it.")
    if scheme == "int8" and program.ios < 16:
        raise PortamentoError(
            f"{name} is for iOS 15, and int8 weights came with iOS 16", "Export it with deployment_target=ios16."
        )


def _tables(checkpoint: CoreMLCheckpoint) -> set[str]:
    """They stay exact: the source model doesn't hold them, so their rounding couldn't be told from a fault."""
    exported = ROUTE in checkpoint.program.metadata
    return {name for name, tensor in checkpoint.tensors.items() if exported and COMPUTED in name and tensor.size > 1}


def _chosen(
    lowering: Lowering,
    exact: Outputs,
    sizes: Mapping[str, float],
    schemes: Sequence[Scheme],
    run: Callable[[Collection[str]], Outputs],
) -> tuple[Choice, list[str]]:
    """`run` gives the outputs with the named layers lowered. Also returns the layers that are to be."""
    measure, budget = damage_of_outputs(exact, lowering.task, lowering.budget)

    def damage(levels: Mapping[str, int]) -> Damage:
        return measure(run([layer for layer, level in levels.items() if not level]))

    choice = replace(choose(sizes, schemes, damage, budget), of="weights")
    return choice, [layer for layer, scheme in choice.schemes.items() if scheme == schemes[0].name]


def _in_int8(lowering: Lowering, runner: MilRunner) -> tuple[Program, Lowered]:
    program, constants = runner.program, runner.checkpoint.constants
    tables = _tables(runner.checkpoint)
    axes = {name: axis for name, axis in channel_axes(program, constants).items() if name not in tables}
    if not axes:
        raise PortamentoError("the program has no weights that can be int8", "Leave out --quantize.")
    rounded = {name: codes_and_scales(name, constants[name], axis) for name, axis in axes.items()}
    steps = list(enumerate(runner.machine.steps))
    starts = {name: index for index, step in reversed(steps) for name in step.reads() if name in axes}
    trials = Trials(runner, lowering.feeds, starts.values())

    def run(names: Collection[str]) -> Outputs:
        weights = {name: rounded[name][0] * rounded[name][1].astype(FLOAT32) for name in names}
        return trials.run(min((starts[name] for name in names), default=0), overrides=Overrides(weights=weights))

    choice, names = _chosen(lowering, trials.exact, {name: constants[name].size for name in axes}, SCHEMES, run)
    return with_int8(program, constants, names), Lowered(choice)


def _layers(runner: MilRunner) -> dict[str, list[int]]:
    """Each operation that has a matrix, with those that follow it up to the next. They are given by their places."""
    weights = runner.checkpoint.tensors
    layers: dict[str, list[int]] = {}
    for index, step in enumerate(runner.machine.steps):
        if not layers or any(name in weights and len(weights[name].shape) > 1 for name in step.reads()):
            places = layers.setdefault(step.name, [])
        places.append(index)
    return layers


def _in_float16(lowering: Lowering, runner: MilRunner) -> tuple[Program, Lowered]:
    program, steps, weights = runner.program, runner.machine.steps, runner.checkpoint.tensors
    layers = _layers(runner)
    trials = Trials(runner, lowering.feeds, (places[0] for places in layers.values()))
    exact = _tables(runner.checkpoint) | {name for name, peak in trials.peaks.items() if peak * _HEADROOM > LARGEST}
    wide = unfit_for_float16(program, runner.checkpoint.constants)
    wide |= {step.name for step in steps if not exact.isdisjoint((step.name, *step.reads()))}

    def lowered(names: Collection[str]) -> Program:
        return halved(program, {steps[index].name for name in names for index in layers[name]} - wide)

    while ruining := trials.ruining_quiet_inputs(lowered(layers), wide):
        wide |= ruining

    def size(places: Sequence[int]) -> int:
        read = {name for index in places for name in steps[index].reads() if name in weights}
        return max(sum(weights[name].size for name in read), 1)

    def run(names: Collection[str]) -> Outputs:
        return trials.run(min((layers[name][0] for name in names), default=0), lowered(names))

    layers = {name: places for name, places in layers.items() if any(steps[one].name not in wide for one in places)}
    if not layers:
        raise PortamentoError("none of the program's operations can be in float16", "Leave out --dtype.")
    sizes = {
        name: size([index for index in places if steps[index].name not in wide]) for name, places in layers.items()
    }
    choice, names = _chosen(lowering, trials.exact, sizes, _HALF_SCHEMES, run)
    carried = program.carried(*program.inputs)
    kept = sum(step.name in wide and step.name in carried and step.outputs[0].dtype == "fp32" for step in steps)
    notes = (f"Operations that stay in float32 for their range or their constants: {kept}.",) if kept else ()
    return lowered(names), Lowered(choice, notes)


def lower(lowering: Lowering) -> Lowered:
    checkpoint = open_checkpoint(lowering.source)
    assert isinstance(checkpoint, CoreMLCheckpoint)
    _refuse_what_cannot_be_lowered(checkpoint, lowering.scheme)
    program, lowered = (_in_int8 if lowering.scheme == "int8" else _in_float16)(lowering, MilRunner(checkpoint))
    if lowered.choice and lowered.choice.met:
        write_package(program, lowering.output, checkpoint)
    return lowered
