"""Make a torch model compute in a wider dtype, even where its code names a narrow one."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from portamento.backends.patches import float32_limits, patched
from portamento.backends.torch.noise import name_of
from portamento.backends.torch.state import written_by
from portamento.model import CannotRun

_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16, "cfloat": torch.complex64}
_TYPES = {"FloatTensor": torch.float32, "HalfTensor": torch.float16, "BFloat16Tensor": torch.bfloat16}
_ABOUT_THE_TENSOR_ITSELF = ("__get__", "__set__", "numpy", "__array__", "data_ptr", "untyped_storage")


class _Widening(TorchFunctionMode):
    def __init__(self, narrow: Collection[torch.dtype], wide: torch.dtype) -> None:
        super().__init__()
        self._precise = wide == torch.float64
        self._wider = dict.fromkeys(narrow, wide)
        if self._precise:
            self._wider[torch.complex64] = torch.complex128

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in _ABOUT_THE_TENSOR_ITSELF:
            return function(*args, **kwargs)
        if name == "view" and isinstance(args[-1], torch.dtype):
            return self._reinterpret(args[0], args[-1])
        if (dtype := _cast_by(name, args)) in self._wider:
            return args[0].to(self._wider[dtype])
        if name == "rms_norm" and self._precise and len(args) < 4 and kwargs.get("eps") is None:
            kwargs = {**kwargs, "eps": torch.finfo(torch.float32).eps}
        targets = written_by(name, args, kwargs)
        args = self._widen(args, targets)
        kwargs = {key: self._widen(value, targets) for key, value in kwargs.items()}
        with ExitStack() as scope:
            for device in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) in self._wider:
                    scope.enter_context(torch.autocast(device, enabled=False))
            return function(*args, **kwargs)

    def _widen(self, value: Any, targets: list[torch.Tensor]) -> Any:
        """Dtypes, and tensors that were made out of sight: by NumPy, in a cache, or when a file was imported."""
        if isinstance(value, torch.dtype):
            return self._wider.get(value, value)
        if type(value) in (tuple, list):
            return type(value)(self._widen(item, targets) for item in value)
        narrow = isinstance(value, torch.Tensor) and value.dtype in self._wider
        if narrow and not any(value is target for target in targets):
            return value.to(self._wider[value.dtype])
        return value

    def _reinterpret(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if tensor.dtype in self._wider.values() and tensor.dtype.itemsize != dtype.itemsize:
            raise CannotRun("it reads the bits of a float, so it can't compute in another precision")
        return tensor.view(dtype)


def _cast_by(name: str, args: tuple[Any, ...]) -> torch.dtype | None:
    """The dtype of a cast that is spelled without one: `x.float()`, `x.type(torch.FloatTensor)`."""
    if name == "type" and len(args) > 1:
        return _TYPES.get(str(getattr(args[1], "__name__", args[1])).rpartition(".")[2])
    return _CASTS.get(name)


@contextmanager
def widening(narrow: Collection[str], wide: str) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(getattr(torch, wide))
        if wide == "float64":
            undo.enter_context(patched(torch, {"finfo": float32_limits(torch.finfo, torch.float32)}))
        undo.enter_context(_Widening([getattr(torch, name) for name in narrow], getattr(torch, wide)))
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 keeps 10 bits of each factor, a thousand times the noise that we measure."""
    backends = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn]
    key, off = ("allow_tf32", False)
    if hasattr(backends.cudnn, "conv"):
        switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        key, off = ("fp32_precision", "ieee")  # type: ignore[assignment]
    with ExitStack() as undo:
        for switch in switches:
            undo.callback(setattr, switch, key, getattr(switch, key))
            setattr(switch, key, off)
        yield
