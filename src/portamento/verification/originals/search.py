"""The order in which a rounded tensor's original is looked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from portamento.tensors import Held, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT32, is_float
from portamento.tensors.tensor import leeway
from portamento.verification.originals.bounds import read_stored
from portamento.verification.originals.names import Namesakes


@dataclass(frozen=True)
class Originals:
    exact: Tensors
    lost: tuple[str, ...]
    sources: Mapping[str, tuple[str, ...]]


def find_originals(
    rounded: Tensors,
    reference: Tensors,
    *,
    wanted: Mapping[str, Tensor] = {},
    constants: Callable[[], Tensors] = dict,
    epsilons: Callable[[], Mapping[str, float]] = dict,
) -> Originals:
    exact: Tensors = {}
    lost, sources = [], {}
    namesakes = Namesakes(reference)
    for name, tensor in rounded.items():
        stored = read_stored(tensor)
        candidates = [((), wanted[name])] if name in wanted else []
        candidates += [((one,), reference[one]) for one in (*namesakes.of(name), *reference)]
        found = (
            (names, values.reshape(tensor.shape))
            for names, one in candidates
            if one.size == tensor.size and is_float(one.dtype)
            for values in (one.read().astype(FLOAT32), one.read().astype(FLOAT32).T)
            if stored.fits(values, leeway(one))
        )
        if first := next(found, None):
            sources[name], exact[name] = first[0], Held(first[1])
        elif (stored.values * 16 % 1).any():
            lost.append(name)
    return Originals(exact, tuple(lost), sources)
