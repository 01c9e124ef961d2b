"""Steps that are left out, and steps that are given another of the model's values."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from portamento.model.tape import Call, Step
from portamento.tensors import Array
from portamento.verification.operations.branch import MOVES, TapeBranch
from portamento.verification.pairing import kind_of
from portamento.verification.recording import is_within
from portamento.verification.rewrites.experiment import NOTHING, Experiment, Rewrite, calling, given_as

_MOST_BYPASSES = 96
_RECENT = 8
_ARITHMETIC = ("add", "sub", "mul", "div")


def _in_its_place(call: Call, values: Array) -> Array:
    return values


def _whole_layer(branch: TapeBranch, steps: list[int]) -> str:
    """The layer that these steps are all of, the outermost if there are several. Empty if they are no such thing."""
    computing = [index for index in steps if branch.name(index) not in MOVES] or steps
    parts = branch.steps[computing[0]].layer.split(".")
    known = {step.layer for step in branch.steps}
    needed = set(branch.upstream(branch.steps[steps[-1]].writes)) | {steps[-1]}
    for layer in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
        inside = {at for at, step in enumerate(branch.steps) if is_within(step.layer, layer)}
        own = {at for at in inside if branch.name(at) not in MOVES and branch.varies(at)}
        if layer in known and inside.issuperset(computing) and own <= needed and min(own, default=-1) >= steps[0]:
            return layer
    return ""


def _end_of_a_residual_branch(branch: TapeBranch, steps: list[int]) -> str:
    """It goes together with its sum, and with any norm that it starts with."""
    around = branch.steps[steps[-1]].layer
    inner = [branch.steps[index].layer for index in steps if branch.steps[index].layer != around]
    if not inner:
        return ""
    parts = inner[-1].split(".")
    called = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    return next((layer for layer in called if layer in branch.tape.calls and not is_within(around, layer)), "")


def _bypasses(experiment: Experiment) -> Iterator[tuple[int, int]]:
    """A value that both models have, and a later step that gives one of its shape."""
    branch = experiment.branch
    unequal = set(branch.unequal)
    reads = (key for index in branch.unequal for key in branch.steps[index].reads)
    for key in [key for key in dict.fromkeys(reads) if key in branch.varying and branch.has_equal(key)][:_RECENT]:
        values = branch.value(key)
        for index in (index for index in branch.downstream([key]) if index in unequal):
            made = branch.result(index)
            if made is not None and values is not None and (made.shape, made.dtype) == (values.shape, values.dtype):
                yield key, index


def layer_left_out(experiment: Experiment) -> Iterator[Rewrite]:
    return (rewrite for rewrite in _left_out(experiment) if rewrite.layer)


def step_left_out(experiment: Experiment) -> Iterator[Rewrite]:
    return (rewrite for rewrite in _left_out(experiment) if not rewrite.layer)


def _left_out(experiment: Experiment) -> Iterator[Rewrite]:
    branch = experiment.branch
    for key, index in list(_bypasses(experiment))[:_MOST_BYPASSES]:
        skipped = branch.between(key, branch.steps[index].writes[0])
        edits = experiment.using(index, key, _in_its_place)
        layer = _whole_layer(branch, skipped)
        if not layer and len(skipped) > 1 and branch.name(index) == "add":
            layer = _end_of_a_residual_branch(branch, skipped)
        names = list(dict.fromkeys(branch.name(at) for at in skipped if branch.name(at) not in MOVES))
        if layer and layer != experiment.victim:
            kind = kind_of(experiment.runner.layer(layer).kind)
            what = f"{kind} layer" if kind in ("norm", "batch norm", "activation") else "layer"
            cause = (
                "layers in another order" if _runs_later_in_the_other(experiment, layer) else _lacking(experiment, what)
            )
            yield Rewrite(cause, layer, NOTHING, index, edits, layer)
        elif names:
            one_function = len(names) == 1 and names[0] not in _ARITHMETIC
            cause = _lacking(experiment, names[0]) if one_function else "unknown"
            yield Rewrite(cause, " and ".join(names[:3]), NOTHING, index, edits)


def _runs_later_in_the_other(experiment: Experiment, layer: str) -> bool:
    suspect = experiment.suspect
    run, victim = (
        (suspect.failure.reference, suspect.victim.reference)
        if experiment.on_port
        else (suspect.failure.port, suspect.victim.port)
    )
    twins = [
        (pair.port, pair.reference) if experiment.on_port else (pair.reference, pair.port)
        for pair in suspect.pairs
        if pair.by == "name"
    ]
    order = list(run.values)
    return dict(twins).get(layer) in order[order.index(victim) + 1 :]


def _lacking(experiment: Experiment, what: str) -> str:
    """What the port has if taking a step out of this model is what makes the two agree."""
    return f"extra {what}" if experiment.on_port else f"{what} left out (skipped)"


def _only(kept: str, call: Call) -> Array:
    return np.broadcast_to(call.arguments[kept], np.shape(call())).copy()


def term_left_out(experiment: Experiment) -> Iterator[Rewrite]:
    branch = experiment.branch
    for index, step in experiment.steps(["add"]):
        if len(step.reads) != 2:
            continue
        for name, kept, dropped in (("input", *step.reads), ("other", *step.reads[::-1])):
            edits = experiment.at(index, partial(_only, name))
            if dropped not in branch.varying:
                cause = "extra term" if experiment.on_port else "added table left out (positions or a bias, skipped)"
                yield Rewrite(cause, "the table that is added", NOTHING, index, edits)
            elif any(dropped in branch.steps[at].reads for at in branch.upstream([kept])):
                cause = "extra residual" if experiment.on_port else "missing residual"
                yield Rewrite(cause, "the residual", NOTHING, index, edits)
            else:
                yield Rewrite("unknown", "the other term of the sum", NOTHING, index, edits)


def sign(experiment: Experiment) -> Iterator[Rewrite]:
    for index, step in experiment.steps(["add", "sub"]):
        own = step.operation.name
        other = "sub" if own == "add" else "add"
        yield Rewrite("opposite sign", own, other, index, experiment.at(index, partial(calling, other)))
        if own == "sub" and len(step.reads) == 2:
            edits = experiment.at(index, lambda call: -call())
            yield Rewrite("opposite sign (terms swapped)", "the difference", "its negative", index, edits)


def _step_between(experiment: Experiment, before: int, after: int) -> str:
    """`norm` or `activation`, if one such is all that makes the second value from the first."""
    branch = experiment.branch
    steps = [branch.steps[index] for index in branch.between(before, after)] if before < after else []
    if after in branch.makers and before in branch.steps[branch.makers[after]].reads:
        steps = steps or [branch.steps[branch.makers[after]]]  # a layer that agreed
    for kinds in ({kind_of(step.operation.name) for step in steps}, {_kind_around(experiment, step) for step in steps}):
        if kinds in ({"norm"}, {"batch norm"}, {"activation"}):
            return kinds.pop().removeprefix("batch ")
    return ""


def _kind_around(experiment: Experiment, step: Step) -> str:
    """A norm of the user's own may have any name, and is known by having only a gain and a bias."""
    runner = experiment.runner
    own = [runner.weights()[name] for name in runner.weights_of(step.layer)] if runner.layer(step.layer).leaf else []
    return "norm" if own and all(len(weight.shape) == 1 for weight in own) else kind_of(runner.layer(step.layer).kind)


def residual_source(experiment: Experiment) -> Iterator[Rewrite]:
    """The residual is taken from the other side of a norm, or of an activation."""
    branch = experiment.branch
    causes = {
        "norm": "norm order (the residual is taken across it)",
        "activation": "residual taken across an activation (as one in place does)",
    }
    for index, step in experiment.steps(["add"]):
        earlier = (branch.steps[at] for at in branch.upstream(step.reads)[::-1][:_MOST_BYPASSES])
        keys = dict.fromkeys(key for other in earlier for key in (*other.writes, *other.reads))
        for name, own in zip(("input", "other"), step.reads, strict=False):
            for key in (key for key in keys if key in branch.varying and key != own and branch.has_equal(key)):
                if kind := _step_between(experiment, *sorted((own, key))):
                    was, becomes = (
                        f"the residual from {'before' if one < max(own, key) else 'after'} the {kind}"
                        for one in (own, key)
                    )
                    yield Rewrite(
                        causes[kind], was, becomes, index, experiment.using(index, key, partial(given_as, name))
                    )


def _joined_backwards(call: Call) -> Any:
    return call(tensors=list(call.arguments["tensors"])[::-1])


def _read_in_order(call: Call) -> Array:
    return np.asarray(call.arguments["input"]).reshape(np.shape(call()))


def order(experiment: Experiment) -> Iterator[Rewrite]:
    for index, _ in experiment.steps(["transpose", "permute"]):
        cause = "reshape in place of a transpose (a permuted order)"
        yield Rewrite(cause, "the transpose", NOTHING, index, experiment.at(index, _read_in_order))
    for index, step in experiment.steps(["cat", "concat", "stack"]):
        if len(step.reads) == 2:
            cause = "parts concatenated in another order (swapped)"
            yield Rewrite(
                cause, f"{experiment.own} order", "the opposite one", index, experiment.at(index, _joined_backwards)
            )


def _tiled(call: Call) -> Array:
    values, shape = call.arguments["input"], np.shape(call())
    return np.tile(values, np.floor_divide(shape, values.shape))


def repeats(experiment: Experiment) -> Iterator[Rewrite]:
    """As grouped-query attention spreads its keys and values over the heads."""
    steps = [index for index, _ in experiment.steps(["repeat_interleave"])]
    for chosen in dict.fromkeys([tuple(steps), *((index,) for index in steps)]) if steps else ():
        edits = experiment.at_each(dict.fromkeys(chosen, _tiled))
        yield Rewrite("repeated in another order (permuted)", "repeat_interleave", "repeat", chosen[0], edits)
