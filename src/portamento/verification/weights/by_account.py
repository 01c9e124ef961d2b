"""For two models of one family: each of the port's weights is held to what the source says it must be."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from portamento.errors import some
from portamento.model import Account, Artifact, Canonical, Divergence, Expected, Outcome
from portamento.model.findings import PASSED, failed
from portamento.tensors import Rounded, Tensors
from portamento.tensors.distance import distance
from portamento.tensors.dtypes import FLOAT32, is_float
from portamento.tensors.parallel import for_each
from portamento.tensors.tensor import leeway, margin
from portamento.verification.healing import NEARLY
from portamento.verification.layers import Comparison
from portamento.verification.originals import rounds_to
from portamento.verification.pairing import kind_of

_REFOLDED = 1e-6  # float32's rounding, in a weight that was folded or unfolded


@dataclass(frozen=True)
class Accounted:
    outcome: Outcome
    wanted: Tensors = field(default_factory=dict)
    """What each of the port's weights should hold, by its own name."""
    differing: dict[str, float] = field(default_factory=dict)
    """If nothing is wrong but values: the canonical layers that have others, and by what share of their size."""
    known_causes: Sequence[Divergence] = ()
    wrong: frozenset[str] = frozenset()
    """The port's names of the weights that have other values."""

    def after(self, comparison: Comparison) -> Outcome:
        """Weights that differ are no fault if the layers show that their differences cancel."""
        if not self.differing or comparison.failure or not comparison.healing.witnesses:
            return self.outcome
        heard = {name.partition("#")[0] for run in comparison.reference_runs.values() for name in run.values}
        layers = (comparison.reference.layer(name) for name in heard)
        # Most of a table's rows are not read on any one input.
        reached = {layer.role for layer in layers if kind_of(layer.kind) != "embedding"}
        if any(layer not in reached or share < NEARLY for layer, share in self.differing.items()):
            return self.outcome
        return Outcome(notes=(f"The port has other weights in {some(self.differing)}, and their differences cancel.",))


def _difference(expected: Expected) -> float | None:
    """As a share of its size. None if the weight is right."""
    stored, wanted = expected.stored, expected.wanted
    if stored.size != wanted.size:
        return float("inf")
    lossy = isinstance(stored, Rounded) or (is_float(stored.dtype) and stored.dtype.itemsize < FLOAT32.itemsize)
    if lossy:
        exact = wanted.read().astype(FLOAT32, copy=False).reshape(stored.shape)
        if rounds_to(exact, stored, leeway(wanted), margin(wanted, stored)):
            return None
    share = distance(wanted, stored).relative
    return None if share <= _REFOLDED + max(leeway(wanted), leeway(stored)) else share


def check_account(reference: Artifact, port: Artifact) -> Accounted | None:
    """None unless the port knows where it keeps the weights of the reference's family. No framework is loaded."""
    source = reference.canonical()
    account = source and port.account(source)
    if not source or not account:
        return None
    return replace(_held(source, account), known_causes=account.known_causes)


def _held(source: Canonical, account: Account) -> Accounted:
    expected = {f"{place}": one for place, one in enumerate(account.expected)}
    stored = {place: one.stored for place, one in expected.items()}
    shares = for_each(stored, lambda place, _: _difference(expected[place]), "Comparing weights")
    wrong = [(one, share) for place, one in expected.items() if (share := shares[place]) is not None]
    wanted = {one.name: one.wanted for one in account.expected}
    placed = {name for one in account.expected for name in one.sources} | set(account.left_out)
    unplaced = [name for name in source.tensors if name not in placed]
    if wrong:
        first, share = wrong[0]
        name = first.sources[0] if first.sources else first.name
        how = f"differs by {share:.2g} of its size" if share < float("inf") else "has another shape, or is not finite"
        evidence = (
            f"{first.name} {how} from the reference's {name}.",
            f"{len(wrong)} of {len(expected)} tensors differ.",
        )
        fault = Divergence(_layer(name), "different weights", evidence=evidence)
        differing = {_layer(name): share for one, share in wrong for name in one.sources or [one.name]}
        names = frozenset(one.name for one, _ in wrong)
        return Accounted(failed(fault), wanted, {} if account.faults or unplaced else differing, wrong=names)
    if account.faults:
        return Accounted(failed(account.faults[0]), wanted)
    if unplaced:
        lost = f"The port has no place for {some(unplaced)}."
        return Accounted(failed(Divergence(_layer(unplaced[0]), "different weights", evidence=(lost,))), wanted)
    return Accounted(PASSED, wanted)


def _layer(weight: str) -> str:
    return weight.rpartition(".")[0] or weight
