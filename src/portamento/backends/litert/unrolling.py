"""A loop that a model writes in Python is unrolled. One plain run tells whether that would take too long."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from portamento.backends.export import Exportable, Stopped
from portamento.backends.torch.export.program import example_of

MOST_OPERATIONS = 10_000
"""The converter takes minutes for these. The largest encoders have half as many."""


class _Counting(TorchFunctionMode):
    """Stops inside the model, so that the error has the line of its loop."""

    operations = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.operations += isinstance(result, torch.Tensor)
        if self.operations > MOST_OPERATIONS:
            raise Stopped(
                f"it unrolls to over {MOST_OPERATIONS:,} operations. "
                "Give a shorter fixed_length, or use nn.GRU or nn.LSTM, or export one step with --state"
            )
        return result


def refuse_long_loops(exportable: Exportable) -> None:
    with torch.no_grad(), torch.random.fork_rng([]), _Counting():
        exportable.module(*example_of(exportable))
