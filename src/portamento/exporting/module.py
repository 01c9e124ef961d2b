"""From the reference and an attempt to what a route is handed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from portamento.backends.export import Exportable
from portamento.backends.modules import in_precision
from portamento.backends.structure import call_with
from portamento.errors import PortamentoError
from portamento.exporting.attempts import Attempt
from portamento.exporting.naming import Names
from portamento.exporting.source import ExportSource
from portamento.model import LoadedModel, Overrides
from portamento.model.altered import Altered
from portamento.tensors.dtypes import FLOAT32, as_real


def load_reference(source: ExportSource, device: str | None) -> LoadedModel:
    """In evaluation mode, whatever mode the user's module is left in."""
    reference = source.reference.load(device)
    if reference.runner.framework != "torch":
        raise PortamentoError(
            f"only a PyTorch model can be exported so, and this is {reference.runner.description}",
            "Use its own framework's exporter, and then: portamento verify SOURCE PORT",
        )
    if reference.runner.training:
        return replace(reference, runner=Altered(reference.runner, Overrides(evaluate=True)))
    return reference


def exportable_of(source: ExportSource, names: Names, attempt: Attempt, options: Mapping[str, Any]) -> Exportable:
    """With a new copy of the model, since an exporter may leave its marks on one."""
    import torch

    from portamento.backends.torch.export.copying import inference_copy
    from portamento.backends.torch.export.flat import Flat

    constants = attempt.probe.constants
    paired = [name for name, values in attempt.example.items() if values.dtype.kind == "c"]

    def call(model: Any, tensors: Mapping[str, Any]) -> Any:
        if source.forward:
            return source.forward(model, **tensors)
        joined = {name: torch.view_as_complex(tensors[name]) for name in paired}
        return call_with(model, model.forward, {**tensors, **joined, **constants})

    inputs, outputs = names.inputs, names.outputs
    return Exportable(
        Flat(inference_copy(source.reference.native()), call, list(inputs), list(outputs)),
        {inputs[name]: as_real(in_precision(values, FLOAT32)) for name, values in attempt.example.items()},
        tuple(outputs.values()),
        tuple(replace(axis, places={inputs[name]: at for name, at in axis.places.items()}) for axis in attempt.axes),
        options,
        source.metadata,
    )


def tensors_read_by(source: ExportSource, names: Names, attempt: Attempt) -> dict[str, bool]:
    from portamento.backends.torch.export.usage import tensors_read

    return tensors_read(exportable_of(source, names, attempt, {}))


def state_kept_by(source: ExportSource, names: Names, attempt: Attempt) -> list[str]:
    """The names of what the model's `forward` changes in it on every call."""
    from portamento.backends.torch.export.keeping import kept_between_calls

    return kept_between_calls(exportable_of(source, names, attempt, {}))
