"""An embedding layer's weight, and the bare parameter that another model may keep in its place."""

from portamento.model import Runner
from portamento.tensors.dtypes import is_float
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
