"""One model has a norm before a block, and the other has the same norm after it."""

from collections.abc import Iterator
from dataclasses import dataclass

from portamento.model import Overrides, Runner
from portamento.tensors import Array, Tensors
from portamento.verification.layout import aligned
from portamento.verification.operations.equals import close
from portamento.verification.pairing import kind_of
from portamento.verification.recording import is_output, tapped
from portamento.verification.suspect import Finding, Suspect

NORM_ORDER = "norm order"
PRE_OR_POST = f"{NORM_ORDER} (pre-norm or post-norm)"

_NEARBY = 3  # layers on each side of the victim
_FOLLOWING = 6  # an attention finishes after its projections
_MOST_NORMS = 4
_EQUAL = 1e-4


@dataclass(frozen=True)
class _Model:
    name: str
    runner: Runner
    values: Tensors
    victim: str
    twins: dict[str, str]
    """The other model's layer for each of its own."""

    @property
    def order(self) -> list[str]:
        return [name for name in self.values if not is_output(name)]

    def is_norm(self, layer: str) -> bool:
        return self.runner.layer(layer).leaf and "norm" in kind_of(self.runner.layer(layer).kind)

    @property
    def norms(self) -> list[str]:
        return list(filter(self.is_norm, self.order))

    def input_of(self, layer: str, suspect: Suspect) -> Array | None:
        overrides = Overrides(watch=frozenset([layer]), until=layer)
        return tapped(self.runner, suspect.inputs, {f"{layer}<"}, overrides).get(f"{layer}<")


def _equal(a: Array | None, b: Array | None) -> bool:
    found = None if a is None or b is None else aligned(b, a)
    return a is not None and found is not None and close(a, found, _EQUAL)


def _norms_first(early: _Model, late: _Model, suspect: Suspect) -> Iterator[tuple[str, str, Array]]:
    """A norm, the other model's layer that gets what the norm was given, and that value."""
    order = early.order
    place = order.index(early.victim) if early.victim in order else len(order)
    for at in range(max(place - _NEARBY, 0), min(place + 1, len(order))):
        following = [layer for layer in order[at + 1 : at + 1 + _FOLLOWING] if layer in early.twins]
        if not early.is_norm(order[at]) or (given := early.input_of(order[at], suspect)) is None:
            continue
        for layer in following:
            normalised = _equal(early.values[order[at]].read(), early.input_of(layer, suspect))
            twin = early.twins.get(order[at])
            runs_later = twin in late.order and late.order.index(twin) > late.order.index(early.twins[layer])
            if normalised and (runs_later or _equal(given, late.input_of(early.twins[layer], suspect))):
                yield order[at], early.twins[layer], given


def norm_order(suspect: Suspect) -> Finding | None:
    failure, pairs = suspect.failure, suspect.pairs
    if failure.after_passes:
        return None  # it would have shown on the first case
    twins = {pair.reference: pair.port for pair in pairs if pair.port in failure.port.values}
    reference = _Model("reference", suspect.reference, failure.reference.values, suspect.victim.reference, twins)
    port = _Model("port", suspect.port, failure.port.values, suspect.victim.port, {b: a for a, b in twins.items()})
    if len(reference.norms) != len(port.norms) and reference.runner.framework == port.runner.framework:
        return None  # untrained norms are all alike, so a later one would pass for one that is left out
    for early, late in ((reference, port), (port, reference)):
        for norm, layer, given in _norms_first(early, late, suspect):
            later = [
                one
                for one in late.order[late.order.index(layer) + 1 :]
                if late.is_norm(one) or late.twins.get(one) == norm
            ]
            later.sort(key=lambda one: one not in (norm, early.twins.get(norm)))
            for other in later[:_MOST_NORMS]:
                fed = Overrides(feed={other: given}, until=other)
                if _equal(early.values[norm].read(), tapped(late.runner, suspect.inputs, {other}, fed).get(other)):
                    where = "before" if early is reference else "after"
                    return Finding(
                        PRE_OR_POST,
                        f"Apply {other if early is reference else norm} {where} the block, as the reference does.",
                        f"The {early.name} applies {norm} first. The {late.name} has the same norm after {layer}.",
                        holds=lambda other_case: True,  # the order of a model's layers is the same on every case
                    )
    return None


def folded_across_an_activation(suspect: Suspect) -> Finding | None:
    """The reference activates and then normalises. A port that normalises first has that norm folded into its conv."""
    run, victim = suspect.failure.reference, suspect.victim
    order = list(run.values)
    conv = victim.entrance
    for norm in order[order.index(conv) + 1 :][:2]:
        if (
            kind_of(suspect.reference.layer(norm).kind) != "batch norm"
            or run.values[norm].shape != run.values[conv].shape
        ):
            continue
        made = run.values[conv].read()
        normalised = tapped(suspect.reference, suspect.inputs, {norm}, Overrides(feed={norm: made}, until=norm)).get(
            norm
        )
        straight = _equal(run.values[norm].read(), normalised)
        if not straight and _equal(normalised, suspect.failure.port.values[victim.port].read()):
            around = next((pair for pair in suspect.pairs if pair.reference == conv.rpartition(".")[0]), None)
            return Finding(
                f"{NORM_ORDER} (before the activation)",
                f"Apply {norm} after the activation, as the reference does.",
                f"The port gives what {norm} does when it is fed the output of {conv} as it is.",
                around,
                holds=lambda other_case: True,
                last=True,
            )
    return None
