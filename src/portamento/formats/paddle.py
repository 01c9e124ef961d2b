"""Paddle's `.pdparams`, and any other plain pickle of NumPy arrays."""

import pickle
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from portamento.formats import pickle_writer as emit
from portamento.formats import unpickle
from portamento.formats.revive import Reviver
from portamento.formats.storage import Span, write_values
from portamento.formats.tree import flatten
from portamento.tensors import Checkpoint, Streamed, Tensor, ops
from portamento.tensors.dtypes import DTYPES

# Paddle has no uint16, and stores bfloat16 as it.
WRITABLE = frozenset(
    [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "bfloat16",
        "float16",
        "float32",
        "float64",
        "complex64",
        "complex128",
    ]
)

_NAMES, _SLICES = "StructuredToParameterName@@", "UnpackBigParamInfor@@"


def _as_paddle_loads(tree: Any, done: dict[int, Any]) -> Any:
    if isinstance(tree, Tensor) and tree.dtype == DTYPES["uint16"]:
        return Streamed(
            tree.shape, DTYPES["bfloat16"], lambda: (block.view(DTYPES["bfloat16"]) for block in tree.blocks()), tree
        )
    if isinstance(tree, list) and len(tree) == 2 and isinstance(tree[0], str) and isinstance(tree[1], Tensor):
        return _as_paddle_loads(tree[1], done)  # a tensor in a nested dict is saved with its internal name
    if not isinstance(tree, dict):
        return tree
    if id(tree) not in done:
        loaded = {key: _as_paddle_loads(value, done) for key, value in tree.items() if key not in (_NAMES, _SLICES)}
        for name, sliced in tree.get(_SLICES, {}).items():
            parts = [loaded.pop(part) for part in sliced["slices"]]
            loaded[name] = ops.reshape(ops.join(parts, 0), sliced["OriginShape"])
        done[id(tree)] = loaded
    return done[id(tree)]


def read(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        records = unpickle.load(file, Span(path, 0, path.stat().st_size))
    return flatten(_as_paddle_loads(Reviver(path)(records), {}), "pdparams", path)


def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with path.open("wb") as file:
        file.write(pickle.PROTO + b"\x04" + pickle.EMPTY_DICT)
        for name, tensor in tensors.items():
            code = "<u2" if tensor.dtype.name == "bfloat16" else tensor.dtype.str
            dtype = emit.call("numpy", "dtype", *map(emit.plain, (code[1:], False, True)))
            dtype += emit.row(*map(emit.plain, (3, code[0], None, None, None, -1, -1, 0))) + pickle.BUILD
            # NumPy 1 and 2 both answer to the older module name.
            seed = emit.name("numpy", "ndarray"), emit.plain((0,)), pickle.SHORT_BINBYTES + b"\x01b"
            file.write(emit.plain(name) + emit.call("numpy.core.multiarray", "_reconstruct", *seed))
            file.write(pickle.MARK + emit.plain(1) + emit.plain(tensor.shape) + dtype + emit.plain(False))
            file.write(pickle.BINBYTES8 + struct.pack("<Q", tensor.nbytes))
            write_values(file, tensor)
            file.write(pickle.TUPLE + pickle.BUILD + pickle.SETITEM)
        file.write(pickle.STOP)
