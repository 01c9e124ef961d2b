"""Values that are worked out at export, and stored in the graph."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch


def untraced(compute: Callable[[], torch.Tensor]) -> np.ndarray:
    """Every tracer's state belongs to its thread, so in another one torch really computes, and nothing is recorded."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: compute().numpy(force=True)).result()


def constant(values: np.ndarray, dtype: torch.dtype | None = None) -> torch.Tensor:
    stored = values.dtype if dtype is None else np.dtype(str(dtype).removeprefix("torch."))
    return torch.from_numpy(np.array(values, dtype=stored, order="C"))


def roots_of_unity(rows: int, columns: int, size: int) -> np.ndarray:
    """exp(-2πi · row · column / size), with exact zeros: rounding there would decide the sign of a phase of π."""
    circle = np.exp(-2j * np.pi * np.arange(size) / size)
    for part in (circle.real, circle.imag):
        part[np.abs(part) < 1e-12] = 0.0
    return circle[np.outer(np.arange(rows), np.arange(columns)) % size]


def demote_complex_weights(model: torch.nn.Module) -> None:
    """Make them plain attributes. An exporter would make each a complex input of the graph, and hide its values."""
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, weight in list(table.items()):
                if weight is not None and weight.is_complex():
                    delattr(module, name)
                    setattr(module, name, weight.detach())
