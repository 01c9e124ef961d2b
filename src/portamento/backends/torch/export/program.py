"""`torch.export`, with which most routes begin."""

import torch

from portamento.backends.export import Exportable
from portamento.backends.torch.runner import to_torch


def example_of(exportable: Exportable) -> tuple[torch.Tensor, ...]:
    return tuple(to_torch(values.copy()) for values in exportable.inputs.values())


def program_of(exportable: Exportable) -> torch.export.ExportedProgram:
    """Raises if the model's code fixes an axis that is to be free."""
    free = tuple(
        {axis.places[name]: torch.export.Dim.DYNAMIC for axis in exportable.axes if name in axis.places}
        for name in exportable.inputs
    )
    shapes = (free,) if exportable.axes else None
    with torch.no_grad():
        return torch.export.export(exportable.module, example_of(exportable), dynamic_shapes=shapes, strict=False)
