"""From the reference and an attempt to what a route is handed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from portamento.backends.export import Exportable
from portamento.backends.structure import call_with
from portamento.errors import PortamentoError
from portamento.exporting.attempts import Attempt
from portamento.exporting.naming import input_names, output_names
from portamento.exporting.source import ExportSource
from portamento.model import Overrides, Runner


def require_torch(reference: Runner) -> None:
    if reference.framework != "torch":
        raise PortamentoError(
            f"only a PyTorch model can be exported so, and this is {reference.description}",
            "Use its own framework's exporter, and then: portamento verify SOURCE PORT",
        )


def exportable_of(source: ExportSource, reference: Runner, attempt: Attempt, options: Mapping[str, Any]) -> Exportable:
    """With a new copy of the model, since an exporter may leave its marks on one."""
    from portamento.backends.torch.export.copying import inference_copy
    from portamento.backends.torch.export.flat import Flat

    constants = attempt.probe.constants

    def call(model: Any, tensors: Mapping[str, Any]) -> Any:
        return call_with(model, model.forward, {**tensors, **constants})

    results = reference.run(attempt.example, overrides=Overrides(evaluate=reference.training))
    inputs = input_names(reference.input_names(attempt.example))
    outputs = output_names((name for name in results if name not in reference.auxiliary), inputs.values())
    return Exportable(
        Flat(inference_copy(source.reference.native()), call, list(inputs), list(outputs)),
        {inputs[name]: values for name, values in attempt.example.items()},
        tuple(outputs.values()),
        tuple(replace(axis, places={inputs[name]: at for name, at in axis.places.items()}) for axis in attempt.axes),
        options,
        source.metadata,
    )
