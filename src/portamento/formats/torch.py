"""PyTorch files, without PyTorch: the zip format, TorchScript archives and the legacy format."""

import ast
import io
import math
import pickle
import re
import struct
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from portamento.errors import PortamentoError
from portamento.formats import limits, unpickle
from portamento.formats import pickle_writer as emit
from portamento.formats.revive import Reviver, Storage
from portamento.formats.storage import Member, Span, whole_file, write_values
from portamento.formats.tree import flatten
from portamento.tensors import Checkpoint, Tensor
from portamento.tensors.dtypes import DTYPES

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_ALIGNMENT = 64  # bytes; what torch.load(mmap=True) expects of a storage


def _storage(span: Span, kind: unpickle.Record) -> Storage:
    name = kind.name.rpartition(".")[2].removesuffix("Storage")
    return Storage(span, DTYPES.get(_STORAGES.get(name, "")))


def read_zip(path: Path, members: Mapping[str, Member]) -> Checkpoint:
    root = min((name for name in members if name.endswith("data.pkl")), key=len).removesuffix("data.pkl")
    if root + "byteorder" in members and members[root + "byteorder"].read() == b"big":
        raise PortamentoError(f"{path} was saved on a big-endian machine", "Load and save it with torch here.")
    header = members[root + "data.pkl"]
    limits.check(path, "header bytes", header.nbytes, limits.HEADER_BYTES)
    records = unpickle.load(
        io.BytesIO(header.read()), header, lambda key: _storage(members[f"{root}data/{key[2]}"], key[1])
    )
    if root + "constants.pkl" in members:
        code = {name[len(root) :]: member for name, member in members.items() if name.endswith(".py")}
        _keep_script_state(records, _script_classes(path, code))
        script = flatten(Reviver(path)(records), "torchscript", path)
        metadata = _extra_files(members, f"{root}extra/")
        binary = {name: "<bytes>" for name, text in metadata.items() if text is None}
        texts = {name: text for name, text in metadata.items() if text is not None}
        return replace(script, settings=script.settings | binary | texts, metadata=texts)
    checkpoint = flatten(Reviver(path)(records), "torch", path)
    return replace(checkpoint, format="lightning") if "pytorch-lightning_version" in checkpoint.settings else checkpoint


def _extra_files(members: Mapping[str, Member], folder: str) -> dict[str, str | None]:
    """What `torch.jit.save` was given as `_extra_files`: a config, say. None for one that isn't a short text."""
    found: dict[str, str | None] = {}
    room = limits.TEXT_BYTES
    for name, member in members.items():
        if name.startswith(folder):
            text = None
            if member.nbytes <= room:
                room -= member.nbytes
                with suppress(UnicodeDecodeError):
                    text = member.read().decode()
            found[name.removeprefix(folder)] = text
    return found


def _script_classes(path: Path, code: Mapping[str, Member]) -> dict[str, list[str]]:
    """Each scripted module's parameter and buffer names, from two lines at the head of its class."""
    limits.check(path, "header bytes", sum(member.nbytes for member in code.values()), limits.HEADER_BYTES)
    heads = re.compile(r"^class (\w+)\(Module\):\n  __parameters__ = (\[.*\])\n  __buffers__ = (\[.*\])", re.M)
    return {
        f"{name.removeprefix('code/').removesuffix('.py').replace('/', '.')}.{kind}": [
            *ast.literal_eval(parameters),
            *ast.literal_eval(buffers),
        ]
        for name, member in code.items()
        for kind, parameters, buffers in heads.findall(member.read().decode())
    }


def _keep_script_state(root: Any, classes: Mapping[str, list[str]]) -> None:
    """Leave in each module what `state_dict()` gives: other attributes are scratch state."""
    pending, seen = [root], set()
    while pending:
        module = pending.pop()
        if id(module) in seen or module.name not in classes or not isinstance(module.state, dict):
            continue
        seen.add(id(module))
        children = {
            name: child
            for name, child in module.state.items()
            if isinstance(child, unpickle.Record) and child.name.startswith("__torch__")
        }
        own = {name: module.state[name] for name in classes[module.name] if module.state.get(name) is not None}
        module.state = own | children
        pending.extend(children.values())


def read_legacy(path: Path, whole: Span | None = None) -> Checkpoint:
    """Three small pickles, the data, the list of storage keys, and then each storage after its length."""
    whole = whole or whole_file(path)
    storages: dict[str, Storage] = {}

    def persistent(key: Any) -> Any:
        if key[0] == "module":
            return key[1]
        if key[5] is not None:
            raise PortamentoError(f"{path} has storage views, from before torch 0.4", "Load and save it with torch.")
        return storages.setdefault(key[2], _storage(Span(path, 0, 0), key[1]))

    with io.BufferedReader(whole.open_file()) as file:
        *_, records, order = (unpickle.load(file, whole, persistent) for _ in range(5))
        for key in order:
            storage = storages[key]
            (count,) = struct.unpack("<Q", file.read(8))
            nbytes = count * (storage.dtype.itemsize if storage.dtype else 1)
            storage.span = Span(path, file.tell(), nbytes, whole.inner)
            if storage.span.offset + storage.span.nbytes > whole.nbytes:
                raise EOFError
            file.seek(storage.span.nbytes, 1)
    return flatten(Reviver(path)(records), "torch-legacy", path)


def _pickled(tensor: Tensor, key: str) -> bytes:
    typed = next((kind for kind, name in _STORAGES.items() if name == tensor.dtype.name), None)
    kind = emit.name("torch", f"{typed}Storage") if typed else emit.name("torch.storage", "UntypedStorage")
    count = tensor.size if typed else tensor.nbytes
    storage = emit.row(emit.plain("storage"), kind, *map(emit.plain, (key, "cpu", count))) + pickle.BINPERSID
    strides = tuple(math.prod(max(n, 1) for n in tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
    args = [
        storage,
        *map(emit.plain, (0, tensor.shape, strides, False)),
        emit.call("collections", "OrderedDict"),
    ]
    if typed:
        return emit.call("torch._utils", "_rebuild_tensor_v2", *args)
    return emit.call("torch._utils", "_rebuild_tensor_v3", *args, emit.name("torch", tensor.dtype.name))


def write(path: Path, tensors: Mapping[str, Tensor], under: str = "", beside: Mapping[str, Any] | None = None) -> None:
    """A state dict that `torch.load` takes with `weights_only=True` and with `mmap=True`.

    With `under`, it is that key's value in an outer dict, which also has the plain data of `beside`.
    """
    with path.open("wb") as file:
        write_into(file, tensors, under, beside)


def write_into(
    file: IO[bytes], tensors: Mapping[str, Tensor], under: str = "", beside: Mapping[str, Any] | None = None
) -> None:
    entries = (
        emit.plain(name) + _pickled(tensor, str(key)) + pickle.SETITEM
        for key, (name, tensor) in enumerate(tensors.items())
    )
    pickled = pickle.EMPTY_DICT + b"".join(entries)
    if under:
        pickled = emit.plain(dict(beside or {})) + emit.plain(under) + pickled + pickle.SETITEM
    header = pickle.PROTO + b"\x02" + pickled + pickle.STOP
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in (("data.pkl", header), ("byteorder", b"little"), ("version", b"3\n")):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for key, tensor in enumerate(tensors.values()):
            info = zipfile.ZipInfo(f"archive/data/{key}")
            # Before the data come 30 fixed bytes, the name, this padding's own 4, and 20 of zip64 sizes.
            padding = -(file.tell() + 30 + len(info.filename) + 4 + 20) % _ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                write_values(member, tensor)
