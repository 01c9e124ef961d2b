"""An embedding layer's weight, and the bare parameter that another model may keep in its place."""

from difflib import SequenceMatcher

from portamento.model import Runner
from portamento.tensors import Shape
from portamento.tensors.dtypes import is_float
from portamento.verification.matching.links import Link, Mapped
from portamento.verification.pairing import kind_of


def _tables(runner: Runner) -> dict[str, bool]:
    """Each weight that may be a table, and whether it is an embedding layer's."""
    found = {}
    for name, tensor in runner.weights().items():
        path = name.rpartition(".")[0]
        kind = kind_of(runner.layer(path).kind)
        if not is_float(tensor.dtype) or len(tensor.shape) < 2:
            continue
        if kind == "embedding" and runner.layer(path).leaf and name.rpartition(".")[2] in ("weight", "embedding"):
            found[name] = True
        elif kind not in ("linear", "conv", "transposed conv", "recurrent"):
            found[name] = False
    return found


def embeddings(runner: Runner) -> list[str]:
    return [name for name, embedded in _tables(runner).items() if embedded]


def bare_tables(runner: Runner) -> list[str]:
    return [name for name, embedded in _tables(runner).items() if not embedded]


def match_tables(a: Runner, b: Runner, found: Mapped) -> None:
    """Link the tables that are still free, whichever side has them as layers."""
    in_a, in_b = a.weights(), b.weights()
    used, filled = found.sources, found.targets
    free = [name for name in _tables(b) if name not in filled]
    for source in (name for name in _tables(a) if name not in used):
        have = in_a[source].shape
        options = [name for name in free if _core(in_b[name].shape) == _core(have)]
        if not options:
            continue
        target = max(options, key=lambda name: SequenceMatcher(None, source, name).ratio())
        if len(options) > 1:
            found.ambiguous.append(f"{source} has several twins of its size, and was paired by name with {target}.")
        want = in_b[target].shape
        found.links.append(Link((source,), (target,), {"reshape": want} if have != want else {}))
        free.remove(target)


def _core(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
