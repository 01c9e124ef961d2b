"""A stored trace, as something to verify."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from portamento.errors import DamagedFile, PortamentoError, first_line
from portamento.model import (
    Arrays,
    Artifact,
    Assumption,
    Case,
    FrontEnd,
    Layer,
    LoadedModel,
    Rounding,
    Setting,
    Vocabulary,
)
from portamento.tasks import TASKS
from portamento.tensors import Checkpoint, Computed, Tensor, Tensors
from portamento.tensors.dtypes import as_real, is_half
from portamento.tensors.size import Size
from portamento.verification.recording import is_output
from portamento.verification.runs import Replay, Run
from portamento.verification.trace import schema


def is_trace(checkpoint: Checkpoint) -> bool:
    return checkpoint.format == "safetensors" and schema.KEY in checkpoint.settings


class TraceArtifact(Artifact):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.files = (checkpoint.path, *checkpoint.files)
        try:
            stored = TypeAdapter(dict[str, Any]).validate_json(checkpoint.settings[schema.KEY])
            if stored["version"] not in range(1, schema.VERSION + 1):
                raise PortamentoError(
                    f"{checkpoint.path} is a trace of version {stored['version']}, "
                    f"and this Portamento reads up to {schema.VERSION}",
                    "Upgrade Portamento.",
                )
            self._header = header = schema.upgraded(stored)
            in_order = sorted(enumerate(header.cases), key=lambda numbered: numbered[1].place)
            self.runs = [self._run(schema.case_prefix(number), case) for number, case in in_order]
            self._task = TASKS[header.task]
        except (KeyError, IndexError, ValidationError) as error:
            raise DamagedFile(checkpoint.path, f"is not a whole trace ({first_line(error)})") from error
        self.assumptions = tuple(Assumption(**one.model_dump()) for one in header.assumptions)
        self.arguments = header.constants
        """Those of the traced call that weren't arrays."""

    def _run(self, prefix: str, stored: schema.CaseV2) -> Run:
        def inputs(below: str) -> Arrays:
            return {name: self._checkpoint[prefix + below + name].read() for name in stored.inputs}

        def values(names: list[str]) -> Tensors:
            return {name: _real(self._checkpoint[prefix + name]) for name in names}

        case = Case(
            stored.name,
            inputs(schema.INPUT),
            stored.items,
            stored.variation,
            earlier=tuple(inputs(f"{schema.EARLIER}{call}/") for call in range(stored.earlier)),
            extreme=stored.extreme,
            reference_only=stored.reference_only,
            length=stored.length,
        )
        noise, rounding = ({n: Size(*size) for n, size in sizes.items()} for sizes in (stored.noise, stored.rounding))
        return Run(case, values(stored.values), noise, stored.error, values(stored.gradients), rounding)

    def _under(self, prefix: str) -> Tensors:
        return {name.removeprefix(prefix): t for name, t in self._checkpoint.items() if name.startswith(prefix)}

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        header = self._header
        layers = {name: Layer(**layer.model_dump()) for name, layer in header.layers.items()}
        runner = Replay(f"a trace of {header.implementation}", layers, self.runs)
        runner.framework, runner.stand_in = header.framework, header.stand_in
        runner.padding_caveat, runner.log_probabilities = header.padding_caveat, header.log_probabilities
        runner.auxiliary, runner.listed = frozenset(header.auxiliary), frozenset(header.listed)
        runner.stored_weights, runner.stored_constants = self.weights(), self._under(schema.CONSTANT)
        runner.stored_owners = header.owners
        runner.stored_settings = {layer: {"eps": eps} for layer, eps in header.epsilons.items()}
        return LoadedModel(
            runner,
            self._task,
            FrontEnd(**header.front_end.model_dump()) if header.front_end else None,
            vocabulary=Vocabulary(**header.vocabulary.model_dump()) if header.vocabulary else None,
            assumptions=self.assumptions,
            normalises=header.normalises,
        )

    def native(self) -> Any:
        raise PortamentoError(f"{self.files[0]} is a trace, which can't be run", "Give the model that it came from.")

    def weights(self) -> Tensors:
        return self._under(schema.WEIGHT)

    def settings(self) -> Mapping[str, Setting]:
        return {name: Setting(**setting.model_dump()) for name, setting in self._header.settings.items()}

    def rounding(self) -> Rounding | None:
        # Version 1 doesn't say, but its outputs may show it.
        halves = (t.dtype.name for name, t in self.runs[0].values.items() if is_output(name) and is_half(t.dtype))
        scheme = self._header.rounding or next(halves, "")
        return Rounding(scheme, None, obstacle=f"a trace of a {scheme} model can't be run again") if scheme else None


def _real(tensor: Tensor) -> Tensor:
    if tensor.dtype.kind != "c":
        return tensor
    return Computed((*tensor.shape, 2), tensor.read().real.dtype, lambda: as_real(tensor.read()))
