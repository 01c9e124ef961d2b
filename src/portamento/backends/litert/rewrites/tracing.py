"""The program that the converter is given."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from portamento.backends.export import Exportable, Stopped
from portamento.backends.litert.rewrites.recurrences import CELLS, recurrent_layers
from portamento.backends.torch.export.program import example_of, program_of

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


class _Looping(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A packed sequence has its batch sizes where the state is, and the parameters after that.
        if function in CELLS and isinstance(args[3], bool):
            return recurrent_layers(CELLS[function], *args)
        return function(*args, **(kwargs or {}))


def traced(exportable: Exportable) -> torch.export.ExportedProgram:
    module = exportable.module
    with torch.no_grad(), torch.random.fork_rng([]), _Counting():
        module(*example_of(exportable))
    forward = module.forward

    def with_loops(*inputs: torch.Tensor) -> Any:
        with _Looping():  # entered last, so it is asked before the tracer is
            return forward(*inputs)

    module.forward = with_loops
    try:
        return program_of(exportable)
    finally:
        del module.forward
