"""A table is an embedding layer in one model and a bare parameter in the other, so no pair of layers covers it."""

from itertools import islice, product

from portamento.model import Overrides, Runner
from portamento.tensors.size import numeric
from portamento.verification.causes.gates import alike
from portamento.verification.causes.replaced import describe_difference
from portamento.verification.causes.unpaired import blamed
from portamento.verification.layout import layouts
from portamento.verification.matching.tables import bare_tables, embeddings
from portamento.verification.suspect import Finding, Suspect

_MOST_EXPERIMENTS = 12


def _is_held(runner: Runner, name: str, other: Runner) -> bool:
    """Whether the other model has this table's values."""
    table = runner.weights()[name]
    like = [tensor for tensor in other.weights().values() if tensor.size == table.size]
    return any(alike(tensor.read().ravel(), table.read().ravel()) for tensor in like)


def bare_table(suspect: Suspect) -> Finding | None:
    reference, port = suspect.reference, suspect.port
    in_reference, in_port = reference.weights(), port.weights()
    pairs = [*product(embeddings(reference), bare_tables(port)), *product(bare_tables(reference), embeddings(port))]
    fitting = ((source, name) for source, name in pairs if layouts(in_reference[source].shape, in_port[name].shape))
    same_size = ((source, name) for source, name in fitting if not _is_held(reference, source, port))
    for source, name in islice(same_size, _MOST_EXPERIMENTS):
        has = in_port[name].read()
        right = layouts(in_reference[source].shape, has.shape)[0].apply(in_reference[source].read())
        if suspect.mends(Overrides(weights={name: right.astype(has.dtype)})):
            found = describe_difference(name, numeric(has), numeric(right))
            fix = f"{name} stands for the reference's {source}. {found.fix}"
            return Finding(found.cause, fix, found.evidence, blamed(suspect, source.rpartition(".")[0]))
    return None
