"""What a module keeps in itself from one call to the next. An exported file keeps nothing."""

from typing import Any

import torch

from portamento.backends.export import Exportable
from portamento.backends.torch.export.program import example_of


def kept_between_calls(exportable: Exportable) -> list[str]:
    """The buffers and attributes that a second call changes. A cache is filled by the first, and is not among them."""
    module = exportable.module
    with torch.no_grad(), torch.random.fork_rng([]):
        module(*example_of(exportable))
        before = _held(module)
        module(*example_of(exportable))
        after = _held(module)
    return [name for name, value in after.items() if name not in before or not _same(before[name], value)]


def _held(flat: torch.nn.Module) -> dict[str, torch.Tensor]:
    held = {}
    for path, layer in vars(flat).get("_model", flat).named_modules():
        for name, value in (vars(layer) | dict(layer.named_buffers(recurse=False))).items():
            members = value if isinstance(value, (tuple, list)) else [value]
            if tensors := [torch.as_tensor(one).flatten() for one in members if _is_value(one)]:
                held[f"{path}.{name}".lstrip(".")] = torch.cat(tensors)
    return held


def _is_value(value: Any) -> bool:
    if torch.is_tensor(value):
        return value.device.type == "cpu" and value.layout == torch.strided and not value.is_quantized
    return isinstance(value, (int, float)) and abs(value) < 2**63


def _same(before: torch.Tensor, after: torch.Tensor) -> bool:
    if before.shape != after.shape:
        return False
    return bool(((before == after) | (before.isnan() & after.isnan())).all())
