"""`torch.export`, with which most routes begin."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config

from portamento.backends.export import BATCH, Exportable
from portamento.backends.torch.export.guards import shape_env_of
from portamento.backends.torch.export.recurrences import RECURRENCES, recurrences_kept
from portamento.backends.torch.export.rewriting import Rewrites
from portamento.backends.torch.export.tracing import lengths_followed, plain_layers
from portamento.backends.torch.runner import to_torch

aten = torch.ops.aten

_CHECKS = (aten._assert_async.default, aten._assert_async.msg, aten._assert_tensor_metadata.default)


def example_of(exportable: Exportable) -> tuple[torch.Tensor, ...]:
    """With two items if the batch is free, since an axis of 1 is taken to broadcast."""
    inputs = dict(exportable.inputs)
    for axis in exportable.axes:
        for name, at in axis.places.items():
            if axis.name == BATCH and inputs[name].shape[at] == 1:
                inputs[name] = np.repeat(inputs[name], 2, at)
    return tuple(to_torch(values.copy()) for values in inputs.values())


@contextmanager
def retracing() -> Iterator[None]:
    """Around anything that traces a program. A free axis may be 1, and `RECURRENCES` stay whole."""
    with ExitStack() as undo:
        if hasattr(shape_config, "backed_size_oblivious"):  # from torch 2.7
            undo.enter_context(shape_config.patch(backed_size_oblivious=True))
        undo.enter_context(recurrences_kept())
        yield


def program_of(exportable: Exportable, rewrites: Rewrites | None = None) -> ExportedProgram:
    """Raises if the model's code fixes an axis that is to be free. It may narrow one: see `bounds.bounded_program`.

    A GRU, LSTM or RNN is one of `RECURRENCES` in it. Decompose it with `decomposed`, which doesn't unroll those.
    """
    free = tuple(
        {axis.places[name]: torch.export.Dim.DYNAMIC for axis in exportable.axes if name in axis.places}
        for name in exportable.inputs
    )
    shapes = (free,) if exportable.axes else None
    with plain_layers(), retracing(), lengths_followed(exportable.module, rewrites or {}):
        program = torch.export.export(exportable.module, example_of(exportable), dynamic_shapes=shapes, strict=False)
    for node in list(program.graph.nodes):
        if node.target in _CHECKS:
            program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    if exportable.axes:
        shape_env_of(program).frozen = False  # or what a later decomposition assumes would go unrecorded
    return program


def decomposed(program: ExportedProgram, table: Mapping[Any, Callable[..., Any]]) -> ExportedProgram:
    """`run_decompositions`, but for `RECURRENCES`, which stay whole whatever the table says."""
    others = {operator: rule for operator, rule in table.items() if operator not in RECURRENCES}
    with retracing():
        return program.run_decompositions(others)
