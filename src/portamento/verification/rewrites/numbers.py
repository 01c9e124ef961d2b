"""A number in the code: a log's base or floor, an epsilon, a factor, a power, a position's offset."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from portamento.model.tape import Call, Edits
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float
from portamento.verification.operations.branch import MOVES, TapeBranch
from portamento.verification.rewrites.experiment import Experiment, Rewrite, calling

_LOGS = {"log": "the natural log", "log10": "log10", "log2": "log2"}
_FLOORS = ("clamp", "clamp_min", "clip", "maximum", "max")
_FLOORED = {"plus": "x + {:g}", "at least": "max(x, {:g})"}
_ROOTS = ("sqrt", "rsqrt", "div", "rdiv", "pow", "reciprocal")
_WAVES = ("sin", "cos", "polar")
_SMALL = [10.0**-power for power in range(13)]
_NEAR = 6  # steps from a number to what gives it its meaning


def _number_in(arguments: Any) -> tuple[str, float] | None:
    """The one argument, apart from the first, that is a plain number."""
    found = [(key, value) for key, value in list(arguments.items())[1:] if type(value) in (int, float)]
    return found[0] if found else None


def _next_computed(branch: TapeBranch, index: int) -> list[str]:
    later = (branch.name(at) for at in branch.downstream(branch.steps[index].writes))
    return list(islice((name for name in later if name not in MOVES), _NEAR))


def _with_number(key: str, number: float, call: Call) -> Any:
    given = call.arguments[key]
    return call(**{key: np.full_like(given, number) if isinstance(given, np.ndarray) else number})


def _setting(experiment: Experiment, index: int, key: str) -> Callable[[float], Callable[[Experiment], Edits]]:
    return lambda number: experiment.at(index, partial(_with_number, key, number))


def log_base(experiment: Experiment) -> Iterator[Rewrite]:
    for index, step in experiment.steps(_LOGS):
        own = step.operation.name
        for other in (other for other in _LOGS if other != own):
            edits = experiment.at(index, partial(calling, other))
            yield Rewrite("log base", _LOGS[own], _LOGS[other], index, edits)


def _floored(how: str, floor: float, call: Call) -> Array:
    values = call.arguments["input"]
    return np.asarray(np.maximum(values, floor) if how == "at least" else values + floor, values.dtype)


def floors(experiment: Experiment) -> Iterator[Rewrite]:
    """What keeps a log or a division from zero, and the range that a log is then held to."""
    branch = experiment.branch
    starts = [*(number for number in experiment.numbers if 0 < number <= 1), *_SMALL]
    for index, step in experiment.steps([*_FLOORS, "add", "radd"]):
        found, then = _number_in(step.operation.arguments), _next_computed(branch, index)[:1]
        if found is None or not 0 < found[1] <= 1 or not then or then[0] not in (*_LOGS, *_ROOTS):
            continue
        cause = "log floor (its epsilon)" if then[0] in _LOGS else "norm epsilon"
        own = "plus" if step.operation.name.endswith("add") else "at least"
        for how in dict.fromkeys([own, "plus", "at least"]):

            def edits_for(floor: float, how: str = how, index: int = index) -> Callable[[Experiment], Edits]:
                return experiment.at(index, partial(_floored, how, floor))

            if (floor := experiment.fit(edits_for, [found[1], *starts, 0.0])) is not None:
                yield Rewrite(
                    cause, _FLOORED[own].format(found[1]), _FLOORED[how].format(floor), index, edits_for(floor)
                )
    for index, step in experiment.steps([*_FLOORS, "sub"]):
        logged = any(branch.name(at) in _LOGS for at in branch.upstream(step.reads)[-_NEAR:])
        held = step.operation.name != "sub" or set(_next_computed(branch, index)[:1]) & set(_FLOORS)
        if logged and held:
            yield from _refitted(experiment, index, "log floor (its dynamic range)")


def _refitted(
    experiment: Experiment, index: int, cause: str, *usual: float, exactly: bool = False
) -> Iterator[Rewrite]:
    """`exactly`: no other number may do. A factor that only has to be tiny is a term that shouldn't be there."""
    operation = experiment.branch.steps[index].operation
    found = _number_in(operation.arguments)
    if found is None or not found[1]:
        return
    key, own = found
    setting = _setting(experiment, index, key)
    starts = [*usual, own * 2, own / 2, *[one for one in experiment.numbers if one * own > 0][:6]]
    number = experiment.fit(setting, starts)
    if number is None:
        return
    if not (exactly and any(experiment.succeeds(setting(number * factor)) for factor in (0.5, 2))):
        yield Rewrite(cause, f"{own:g} in {operation.name}", f"{number:g}", index, setting(number))


def wave_base(experiment: Experiment) -> Iterator[Rewrite]:
    """The 10,000 of a table of sines, as a power's base or as the factor of an exponent."""
    branch = experiment.branch
    for index, step in experiment.steps(["rpow", "pow", "mul", "div"]):
        then = _next_computed(branch, index)
        in_an_exponent = step.operation.name == "rpow" or then[:1] in (["exp"], ["rpow"]) or then[1:2] == ["exp"]
        if in_an_exponent and set(then) & set(_WAVES) and step.writes[0] not in branch.varying:
            usual = (1e2, 1e3, 1e4, 1e5, 1e6) if step.operation.name == "rpow" else ()
            yield from _refitted(experiment, index, "base of RoPE's or the sinusoids' frequencies", *usual)


def factors(experiment: Experiment) -> Iterator[Rewrite]:
    branch = experiment.branch
    for index, step in experiment.steps(["mul", "rmul", "div", "truediv", "pow"]):
        made = branch.result(index)
        if made is None or not is_float(made.dtype):
            continue
        if step.operation.name == "pow":
            computed = [branch.name(at) for at in branch.upstream(step.reads) if branch.name(at) not in MOVES]
            of_a_spectrum = computed[-1:] in (["abs"], ["norm"], ["sqrt"])
            cause = "magnitude for power (another exponent)" if of_a_spectrum else "another exponent"
        else:
            in_attention = {"softmax", "scaled_dot_product_attention"} & set(_next_computed(branch, index))
            cause = "attention scale (a constant scale)" if in_attention else "constant scale"
        yield from _refitted(experiment, index, cause, 1.0, exactly=True)


def _from_zero(call: Call) -> Array:
    positions = np.asarray(call())
    return positions - positions.min()


def _moved(by: int, call: Call) -> Array:
    return np.asarray(call() + by)


def _slice_moved(axis: int, by: int | None, call: Call) -> Any:
    """By so many places, or else to the start."""
    values, given = call.arguments["input"], call.arguments["idx"]
    parts = list(given) if isinstance(given, tuple) else [given]
    if Ellipsis in parts[:axis]:
        length = values.shape[sum(part is not None for part in parts[axis:]) * -1]
    else:
        length = values.shape[sum(part is not None for part in parts[:axis])]
    start, stop, stride = parts[axis].indices(length)
    by = -start if by is None else length - stop if by == math.inf else by
    parts[axis] = slice(max(start + by, 0), stop + by, stride)
    return call(idx=tuple(parts))


def positions(experiment: Experiment) -> Iterator[Rewrite]:
    """Counted by `arange`, or taken as a slice of a table."""
    branch, cause = experiment.branch, "position offset (a cache's position, shifted)"
    for index, _ in experiment.steps(["arange", "add", "radd", "cumsum"]):
        made = branch.result(index)
        counts = made is not None and made.size and np.all(np.diff(np.atleast_1d(made.squeeze())) == 1)
        if made is None or not counts or made.dtype.kind not in "if" or np.any(made != np.rint(made)):
            continue
        was = f"positions from {made.min():.0f}"
        yield Rewrite(cause, was, "positions from 0 in every call", index, experiment.at(index, _from_zero))
        for by in (1, -1, 2, -2):
            edits = experiment.at(index, partial(_moved, by))
            yield Rewrite(cause, was, f"positions from {made.min() + by:.0f}", index, edits)
    for index, step in experiment.steps(["getitem"]):
        if step.reads[0] not in branch.varying:
            yield from slices(experiment, index, cause)


def slices(experiment: Experiment, index: int, cause: str) -> Iterator[Rewrite]:
    given = experiment.branch.steps[index].operation.arguments.get("idx")
    ways: dict[str, Any] = {"from the start": None, "up to the end": math.inf, "one later": 1, "one earlier": -1}
    for axis, part in enumerate(given if isinstance(given, list) else [given]):
        for becomes, by in ways.items() if isinstance(part, str) and ":" in part and part != ":" else ():
            edits = experiment.at(index, partial(_slice_moved, axis, by))
            yield Rewrite(cause, f"the slice {part}", f"a slice {becomes}", index, edits)


def trimming(experiment: Experiment) -> Iterator[Rewrite]:
    for index, step in experiment.steps(["getitem"]):
        if step.reads[0] in experiment.branch.varying:
            yield from slices(experiment, index, "a slice trimmed at another position (a shift in time)")
