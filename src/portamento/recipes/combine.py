"""Make one set of tensors from several sources: side by side under prefixes, or averaged."""

from collections.abc import Sequence
from dataclasses import replace

from portamento.errors import PortamentoError, some
from portamento.recipes.ledger import Plan
from portamento.tensors import ops
from portamento.tensors.dtypes import is_float


def _side_by_side(plans: Sequence[Plan]) -> Plan:
    """Every name gets its source's number, so that the ledger can tell them apart."""
    merged = Plan(notes=list(dict.fromkeys(note for plan in plans for note in plan.notes)))
    for number, plan in enumerate(plans, 1):
        merged.tensors |= {f"{number}:{name}": tensor for name, tensor in plan.tensors.items()}
        merged.ledger += [
            replace(
                entry,
                sources=tuple(f"{number}:{name}" for name in entry.sources),
                targets=tuple(f"{number}:{name}" for name in entry.targets),
            )
            for entry in plan.ledger
        ]
    return merged


def compose(plans: Sequence[Plan], prefixes: Sequence[str]) -> Plan:
    composed = Plan()
    for number, (plan, prefix) in enumerate(zip(plans, prefixes, strict=True), 1):
        for name, tensor in plan.tensors.items():
            composed.put((f"{number}:{name}",), {f"{prefix}.{name}" if prefix else name: tensor})
    return _side_by_side(plans).then(composed)


def average(plans: Sequence[Plan]) -> Plan:
    """Floats are averaged. Counters and masks have no mean, and come from the last source."""
    first = plans[0].tensors
    for number, plan in enumerate(plans[1:], 2):
        if odd := set(first) ^ set(plan.tensors):
            raise PortamentoError(
                f"sources 1 and {number} can't be averaged: only one of them has {some(sorted(odd))}",
                "To see how they differ: portamento diff A B",
            )
        for name, tensor in plan.tensors.items():
            if tensor.shape != first[name].shape or is_float(tensor.dtype) != is_float(first[name].dtype):
                raise PortamentoError(
                    f"sources 1 and {number} can't be averaged: {name} is {first[name].dtype} {first[name].shape} "
                    f"in one and {tensor.dtype} {tensor.shape} in the other",
                    "Average checkpoints of one model.",
                )
    averaged, integers = Plan(), []
    for name, tensor in first.items():
        sources = tuple(f"{number}:{name}" for number in range(1, len(plans) + 1))
        if is_float(tensor.dtype) or tensor.dtype.kind == "c":
            averaged.put(sources, {name: ops.mean([plan.tensors[name] for plan in plans])}, "averaged")
        else:
            averaged.put(sources, {name: plans[-1].tensors[name]}, "taken from the last source")
            integers.append(name)
    if integers:
        averaged.notes.append(f"Integer tensors come from the last source, not averaged: {some(integers)}.")
    return _side_by_side(plans).then(averaged)
