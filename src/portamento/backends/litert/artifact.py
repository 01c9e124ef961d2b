"""Anyone's `.tflite` file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from portamento.backends.litert.graph import LiteProgram, LiteSignature, read_program
from portamento.backends.litert.interface import LiteInterface
from portamento.backends.litert.runner import LiteRtRunner, is_opaque, open_interpreter
from portamento.backends.litert.unrounded import activation_types, rounded_weights, unrounded
from portamento.errors import PortamentoError, some
from portamento.formats.tflite.reader import TfliteCheckpoint
from portamento.model import PLAIN, Arrays, Artifact, LoadedModel, Rounding
from portamento.tasks import SIGNAL
from portamento.tensors import Rounded, Tensor, Tensors


def signature_for(program: LiteProgram, inputs: Arrays | None) -> LiteSignature:
    """The first that takes the user's inputs: by their names if any does, and else by their shapes."""

    def misfit(signature: LiteSignature) -> tuple[bool, bool]:
        declined = LiteInterface(program.graphs[signature.graph], signature).declines(inputs or {})
        return bool(declined), set(inputs or {}) != set(signature.inputs)

    return min(program.signatures, key=misfit) if inputs else program.signatures[0]


class LiteRtArtifact(Artifact):
    def __init__(self, path: Path, program: LiteProgram, signature: LiteSignature) -> None:
        self._path, self._program, self._signature = path, program, signature
        self.files = (path,)
        self.notes = tuple(self._remarks())

    @classmethod
    def of(cls, checkpoint: TfliteCheckpoint, inputs: Arrays | None) -> "LiteRtArtifact":
        program = read_program(checkpoint)
        return cls(checkpoint.path, program, signature_for(program, inputs))

    def _remarks(self) -> list[str]:
        name, signature, found = self._path.name, self._signature, []
        if others := [one.key for one in self._program.signatures if one is not signature]:
            found.append(f"Of {name}, the signature {signature.key} was run. Not checked: {some(others)}.")
        if is_opaque(self._program, signature):
            found.append(f"{name} has resource variables, lists or texts inside, so only its outputs were compared.")
        if any(tensor.isVariable for tensor in self._program.graphs[signature.graph].tensors):
            found.append(f"{name} keeps a state. It was reset for each call, as your reset_all_variables() has to.")
        return found

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        if device not in (None, "cpu"):
            raise PortamentoError(f"a .tflite file can't be run on --device {device}", "Use --device cpu.")
        return LoadedModel(LiteRtRunner(self._path, self._program, self._signature, threads), SIGNAL)

    def native(self) -> Any:
        return open_interpreter(self._path)

    def weights(self) -> Tensors:
        return dict(self._program.weights)

    def _without_rounding(self, exact: Mapping[str, Tensor]) -> Artifact:
        return LiteRtArtifact(self._path, unrounded(self._program, exact), self._signature)

    def rounding(self) -> Rounding | None:
        rounded, activations = rounded_weights(self._program), activation_types(self._program)
        schemes = activations | {one.scheme if isinstance(one, Rounded) else one.dtype.name for one in rounded.values()}
        if not schemes:
            return None
        scheme = " and ".join(sorted(schemes - {"int32", "int64"} or schemes))  # those are only its biases
        return Rounding(
            scheme,
            self._without_rounding,
            rounded,
            in_float16=PLAIN if "float16" in activations else None,
            calibrated=any("int" in kind for kind in activations),
        )
