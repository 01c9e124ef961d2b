"""Turn a pickle's inert records into lazy tensors and plain data, by what we know of the names."""

import math
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from portamento.errors import PortamentoError
from portamento.formats import limits
from portamento.formats.storage import Span, Stored, strided, valid_shape
from portamento.formats.unpickle import Record
from portamento.tensors import Held, Tensor, ops
from portamento.tensors.dtypes import DTYPES, DType

_UNREADABLE = {
    "torch._utils._rebuild_qtensor": ("quantised", "tensor.dequantize()"),
    "torch._utils._rebuild_sparse_tensor": ("sparse", "tensor.to_dense()"),
    "torch._utils._rebuild_meta_tensor_no_storage": ("meta (valueless)", "real weights loaded into them"),
    "torch._utils._rebuild_nested_tensor": ("nested", "tensor.unbind()"),
    "torch._utils._rebuild_wrapper_subclass": (
        "wrapped (such as DTensor, or one rank's share of an FSDP run)",
        "tensor.full_tensor(), or as FSDP's full state dict",
    ),
}
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


@dataclass
class Storage:
    """A torch storage. In the legacy format its place is known only after the pickle has been read."""

    span: Span
    dtype: DType | None


class Reviver:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._done: dict[int, Any] = {}
        self._depth = 0

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, (Record, dict, list, tuple, set, frozenset)):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = (value, None)  # a cycle, such as a node's parent, ends in None
            self._depth += 1
            limits.check(self._path, "nesting", self._depth, limits.NESTING)
            self._done[id(value)] = (value, self._container(value))
            self._depth -= 1
        return self._done[id(value)][1]

    def _container(self, value: Any) -> Any:
        if isinstance(value, Record):
            return value.name if value.args is None else self._call(value, value.args)
        if isinstance(value, dict):
            return {self._key(key): self(item) for key, item in value.items()}
        return [self(item) for item in value]

    def _key(self, key: Any) -> Any:
        plain = self(key)
        return ".".join(map(str, plain)) if isinstance(plain, list) else plain if plain.__hash__ else str(plain)

    def _call(self, record: Record, args: tuple[Any, ...]) -> Any:
        module, _, name = record.name.rpartition(".")
        if record.name in _UNREADABLE:
            kind, remedy = _UNREADABLE[record.name]
            raise PortamentoError(
                f"{self._path} holds {kind} tensors, which can't be read", f"Save them again with {remedy}."
            )
        if module in ("torch._utils", "torch._tensor"):
            return self._torch(name, args)
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "scalar", "_frombuffer"):
            return self._numpy(name, args, record.state)
        if module == "torch.jit._pickle" or record.name in ("torch.Size", "builtins.set", "__builtin__.set"):
            return self(args[0]) if args else []
        if record.name == "jax._src.array._reconstruct_array":
            return self._numpy("_reconstruct", (), args[2])
        if record.name == "_codecs.encode":
            return args[0].encode("latin1")
        if name == "bytes" and not args:
            return b""
        if module.startswith("pathlib"):
            return str(PurePosixPath(*args))
        if name == "OrderedDict":
            pairs = {self._key(key): self(item) for key, item in (args[0] if args else ())}
            return pairs | self(record.entries)
        return self._object(record, args)

    def _object(self, record: Record, args: tuple[Any, ...]) -> Any:
        """An instance of any other class, as its contents."""
        state = record.state
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
            state = {**(state[0] if isinstance(state[0], dict) else {}), **state[1]}  # a class with slots
        if record.entries or record.items:
            return self(record.entries or record.items)
        if isinstance(state, dict):
            if record.name.startswith("omegaconf."):
                return self(state.get("_val", state.get("_content")))
            if all(part in state for part in _MODULE_PARTS):
                return self._module(state)
        if state is not None:
            return self(state)
        if record.name.endswith("defaultdict"):
            return {}
        return self(args[0]) if len(args) == 1 else self(args) or record.name

    def _module(self, state: dict[str, Any]) -> dict[str, Any]:
        """A whole pickled `torch.nn.Module`, as its `state_dict()` would be."""
        hidden = self(state.get("_non_persistent_buffers_set", []))
        parts: dict[str, Any] = {}
        for part in (state[name] for name in _MODULE_PARTS):
            entries = part.entries if isinstance(part, Record) else part
            for name in hidden:  # before they are revived, since such a buffer may be sparse
                entries.pop(name, None)
            parts |= self(part)
        return {name: item for name, item in parts.items() if item is not None and name not in hidden}

    def _torch(self, name: str, args: tuple[Any, ...]) -> Any:
        if name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            storage, offset, shape, strides = args[:4]
            dtype = DTYPES.get(args[6].name.removeprefix("torch.")) if name.endswith("3") else storage.dtype
            if dtype is None:
                raise PortamentoError(
                    f"{self._path} holds a tensor of a packed or quantised dtype, which can't be read",
                    "Save it again with its tensors in a plain dtype.",
                )
            flags = args[-1] if isinstance(args[-1], dict) else {}
            if flags.get("conj") or flags.get("neg"):
                raise PortamentoError(
                    f"{self._path} holds a lazily conjugated or negated tensor, which can't be read",
                    "Save it again after tensor.resolve_conj().resolve_neg().",
                )
            return strided(storage.span, self(shape), self(strides), offset, dtype)
        if name.startswith("_rebuild_from_type"):
            return self(Record(args[0].name, tuple(args[2])))
        if name.startswith(("_rebuild_parameter", "_rebuild_device_tensor")):
            return self(args[0])
        raise PortamentoError(
            f"{self._path} holds a tensor made by torch's {name}, which can't be read",
            "Save it again as a state dict of plain tensors.",
        )

    def _numpy(self, name: str, args: tuple[Any, ...], state: Any) -> Any:
        if name == "scalar":
            shape, described, fortran, data = (), args[0], False, args[1]
        elif name == "_frombuffer":
            shape, described, fortran, data = args[2], args[1], args[3] == "F", args[0]
        else:
            shape, described, fortran, data = state[-4:]
        dtype, data = _numpy_dtype(described), self(data)
        if dtype.hasobject:
            return data[0] if name != "scalar" and not shape else data
        data = data.encode("latin1") if isinstance(data, str) else data
        if dtype.name not in DTYPES:
            texts = dtype.kind in "US" and isinstance(data, bytes) and data
            return np.frombuffer(data, dtype).reshape(shape).tolist() if texts else None
        tensor = numpy_array(data, shape, dtype, fortran)
        return tensor.read().item() if name == "scalar" else tensor


def _numpy_dtype(record: Record) -> DType:
    code = (record.args or ())[0]
    if isinstance(code, Record):  # an extension type, such as ml_dtypes.bfloat16
        return DTYPES[code.name.rpartition(".")[2]]
    dtype = np.dtype(str(code))
    return dtype.newbyteorder(">") if record.state[1] == ">" else dtype


def numpy_array(data: Span | bytes, shape: Any, dtype: DType, fortran: bool, start: int = 0) -> Tensor:
    stored = valid_shape(shape)[:: -1 if fortran else 1]
    tensor: Tensor
    if isinstance(data, Span):
        tensor = Stored(data, stored, dtype, start)
    else:
        values = np.frombuffer(data, np.uint8).view(dtype)[: math.prod(stored)].reshape(stored)
        tensor = Held(values.astype(dtype.newbyteorder("=")) if dtype.byteorder == ">" else values)
    return ops.transpose(tensor, range(len(stored))[::-1]) if fortran else tensor
