"""The account of every tensor, and of every other part of a source: where it went, or why it didn't."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from portamento.errors import PortamentoError
from portamento.tensors import Tensor, Tensors


@dataclass(frozen=True)
class Entry:
    action: Literal["kept", "renamed", "changed", "dropped", "made"]
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    reason: str = ""
    """For `changed`, the operations; for `dropped` and `made`, why."""


Fate = tuple[Literal["kept", "changed", "dropped"], str]
"""A part's action and reason."""


@dataclass(frozen=True)
class SourcePart:
    kind: Literal["file", "metadata", "setting"]
    name: str
    """A path inside the source's folder, a key of the checkpoint, or `file:key`."""
    action: Literal["kept", "changed", "dropped"]
    """`kept`: the port has it as it was. `changed`: the port has what it says, in another form."""
    reason: str = ""


@dataclass
class Plan:
    """Lazy tensors, and how each came from the source. Nothing has been read."""

    tensors: Tensors = field(default_factory=dict)
    ledger: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _origin: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def put(self, sources: tuple[str, ...], targets: Tensors, operations: str = "") -> None:
        for name, tensor in targets.items():
            if name in self.tensors:
                raise PortamentoError(
                    f"{name} would be filled twice: from {', '.join(self._origin[name])} and from {', '.join(sources)}",
                    "Drop one of them, or give them different names.",
                )
            self.tensors[name], self._origin[name] = tensor, sources
        names = tuple(targets)
        action: Literal["kept", "renamed", "changed"] = "kept" if sources == names else "renamed"
        self.ledger.append(Entry("changed" if operations else action, sources, names, operations))

    def drop(self, source: str, reason: str) -> None:
        self.ledger.append(Entry("dropped", (source,), (), reason))

    def make(self, name: str, tensor: Tensor, reason: str) -> None:
        self.tensors[name], self._origin[name] = tensor, ()
        self.ledger.append(Entry("made", (), (name,), reason))

    def without(self, names: Collection[str], reason: str) -> "Plan":
        later = Plan()
        for other, tensor in self.tensors.items():
            if other in names:
                later.drop(other, reason)
            else:
                later.put((other,), {other: tensor})
        return self.then(later)

    def origin(self, name: str) -> tuple[str, ...]:
        return self._origin.get(name, ())

    def then(self, later: "Plan") -> "Plan":
        """One plan, from this one's sources to the targets of `later`, which starts from this one's tensors."""
        makers = {name: entry for entry in self.ledger for name in entry.targets}
        chained = Plan(later.tensors, [entry for entry in self.ledger if not entry.targets], self.notes + later.notes)
        for entry in later.ledger:
            earlier = [makers[name] for name in entry.sources]
            sources = tuple(dict.fromkeys(source for step in earlier for source in step.sources))
            if not sources and not entry.targets:
                continue
            reasons = [step.reason for step in earlier if entry.targets] + [entry.reason]
            reason = ", ".join(dict.fromkeys(filter(None, reasons)))
            action = entry.action
            if entry.targets:
                moved = "kept" if sources == entry.targets else "renamed"
                action = "made" if not sources else "changed" if reason else moved  # type: ignore[assignment]
            chained.ledger.append(Entry(action, sources, entry.targets, reason))
            chained._origin.update(dict.fromkeys(entry.targets, sources))
        return chained


def unchanged(tensors: Tensors) -> Plan:
    plan = Plan()
    for name, tensor in tensors.items():
        plan.put((name,), {name: tensor})
    return plan
