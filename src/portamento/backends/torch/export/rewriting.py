"""Replace torch functions while a model is traced, and those among them that would fix a free length."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Rewrites = Mapping[str, Callable[..., Any]]
"""By the name of a torch function or method, what to call in its place. That may return NotImplemented."""


class Rewriting(TorchFunctionMode):
    def __init__(self, rewrites: Rewrites) -> None:
        super().__init__()
        self._rewrites = rewrites

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rewrite = self._rewrites.get(getattr(function, "__name__", ""))
        result = rewrite(*args, **kwargs) if rewrite else NotImplemented
        return function(*args, **kwargs) if result is NotImplemented else result


def _max_pool1d(
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """torch's own fixes the length, and the one for images doesn't."""
    if not any(isinstance(size, torch.SymInt) for size in input.shape):
        return NotImplemented

    def pair(across: int, along: Any) -> tuple[int, int]:
        return across, along if isinstance(along, int) else along[0]

    sizes = pair(1, kernel_size), pair(1, stride or kernel_size), pair(0, padding), pair(1, dilation)
    return torch.nn.functional.max_pool2d(input.unsqueeze(-2), *sizes, *args, **kwargs).squeeze(-2)


def _linspace(start: Any, end: Any, steps: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    """torch's own fixes the count."""
    if not isinstance(steps, torch.SymInt):
        return NotImplemented
    shares = torch.arange(steps, dtype=torch.float64) / torch.sym_max(steps - 1, 1)
    return (start + shares * (end - start)).to(dtype or torch.float32)


def _refuse_packing(*args: Any) -> Any:
    raise NotImplementedError("torch.export can't trace a packed sequence, whose size depends on the lengths' values")


FOR_FREE_LENGTHS: Rewrites = {
    "max_pool1d": _max_pool1d,
    "linspace": _linspace,
    "_pack_padded_sequence": _refuse_packing,
}
