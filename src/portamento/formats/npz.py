"""NumPy archives, including ones that hold a pickled dict of arrays."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from portamento.formats import unpickle
from portamento.formats.revive import Reviver, numpy_array
from portamento.formats.storage import Member, Span, Stored, write_values
from portamento.formats.tree import flatten
from portamento.tensors import Checkpoint, Tensor
from portamento.tensors.dtypes import DTYPES, EXTENDED

_HEAD_BYTES = 12_000  # NumPy's own limit on a header is 10,000
_TEXT_BYTES = 2**20


def _array(span: Span) -> Any:
    with span.opened() as file:
        head = io.BytesIO(file.read(min(span.nbytes, _HEAD_BYTES)))
    read_header = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(head)
    if dtype.hasobject:
        data = io.BytesIO(span.read())
        data.seek(head.tell())
        return Reviver(span.path)(unpickle.load(data, span))
    if dtype.names and len(dtype.names) == 1 and dtype.names[0] in EXTENDED:
        dtype = DTYPES[dtype.names[0]]
    elif dtype == np.dtype("V2"):
        dtype = DTYPES["bfloat16"]  # NumPy saves it as two untyped bytes, and nothing else in use is saved so
    if dtype.name in DTYPES:
        return numpy_array(span, shape, dtype, fortran, head.tell())
    if dtype.kind in "US" and dtype.itemsize > 0 and span.nbytes < _TEXT_BYTES:
        data_bytes = Stored(span, (span.nbytes - head.tell(),), DTYPES["uint8"], head.tell()).read()
        return data_bytes.view(dtype).astype(str).reshape(shape).tolist()
    raise ValueError(f"an array has the dtype {dtype}, which is not a tensor's")


def read(path: Path, members: Mapping[str, Member]) -> Checkpoint:
    tree = {name.removesuffix(".npy"): _array(member) for name, member in members.items() if name.endswith(".npy")}
    return flatten(tree, "npz", path)


def read_single(path: Path) -> Checkpoint:
    return flatten(_array(Span(path, 0, path.stat().st_size)), "npy", path)


def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """NumPy has no bfloat16 or float8: they are written as one raw field that is named after the dtype."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, tensor in tensors.items():
            dtype = tensor.dtype
            described = [(dtype.name, f"|V{dtype.itemsize}")] if dtype.name in EXTENDED else dtype.str
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, {"descr": described, "fortran_order": False, "shape": tensor.shape})
                write_values(member, tensor)
