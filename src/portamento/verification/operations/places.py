"""The line at which each model's first unequal operation is shown."""

from dataclasses import replace

from portamento.model.findings import Operation, Operations
from portamento.model.tape import Step
from portamento.verification.operations.branch import MOVES, TapeBranch
from portamento.verification.operations.parting import Parting
from portamento.verification.recording import is_within


def operations_of(parting: Parting, culprit: tuple[str, str]) -> Operations | None:
    """`culprit` is the layer at fault, as each model names it."""
    reference, port = parting.first_steps()
    if reference and port and reference.operation.name == port.operation.name:
        return _told_apart(reference, port)
    if reference is None and port is None:
        return None
    return Operations(_as_called(parting.reference, culprit[0]), _as_called(parting.port, culprit[1]))


def _as_called(branch: TapeBranch | None, culprit: str) -> Operation | None:
    """The first step of a layer that shouldn't have been called there is shown at the line that calls that layer."""
    if branch is None or branch.first is None:
        return None
    step = branch.steps[branch.first]
    earlier = (index for index in range(branch.first) if branch.varies(index) and branch.name(index) not in MOVES)
    computed = [branch.steps[index].layer for index in earlier]
    for layer, place in branch.tape.calls.items():
        inside_the_culprit = layer != culprit and is_within(layer, culprit)
        if inside_the_culprit and is_within(step.layer, layer) and not any(is_within(one, layer) for one in computed):
            return _moved(step.operation, *place)
    return step.operation


def _told_apart(reference: Step, port: Step) -> Operations:
    """In a function that both models call, it is the calls that differ."""
    stacks = ([(step.operation.file, step.operation.line), *step.callers] for step in (reference, port))
    differing = [pair for pair in zip(*stacks, strict=False) if pair[0] != pair[1]]
    places = next((pair for pair in differing if pair[0][0] != pair[1][0]), next(iter(differing), None))
    if places is None:
        return Operations(reference.operation, port.operation)
    reference_place, port_place = places
    return Operations(_moved(reference.operation, *reference_place), _moved(port.operation, *port_place))


def _moved(operation: Operation, file: str, line: int | None) -> Operation:
    return replace(operation, file=file, line=line)
