"""The runtimes that any torch module can be exported to. Importing this needs none of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from portamento import extras
from portamento.backends.coreml.options import OPTIONS as COREML_OPTIONS
from portamento.backends.export import Lowered, Lowering, Route
from portamento.targets.graphs import CPU_OPTION
from portamento.targets.usage import IN_COREML, IN_ONNXRUNTIME

FIXED_LENGTH = "fixed_length"
_LENGTH_OPTION: dict[str, Any] = {FIXED_LENGTH: PositiveInt | bool}
_IN_LITERT = "ai_edge_litert.interpreter.Interpreter({port})"


@dataclass(frozen=True)
class Runtime:
    name: str
    """The value of --to, and its package under `backends`, which has the modules `routes` and `lower`."""
    format: str
    """Of its files, as a Checkpoint has it."""
    packages: tuple[str, ...]
    """What reading and running its files needs."""
    options: Mapping[str, Any]
    usage: str
    file: str = ""
    """The graph's name inside the output folder. Empty if the output is the graph."""
    one_file: bool = False
    usually_fixed: bool = False
    """Its users expect one shape, so a fixed length is accepted unasked when no free one works."""

    def graph_in(self, output: Path) -> Path:
        return output / self.file if self.file else output

    def require(self) -> None:
        for package in self.packages:
            extras.require(package, f"--to {self.name}")

    def routes(self) -> Sequence[Route]:
        """In the order in which they are tried. Raises MissingExtra without the exporter."""
        extras.require("torch", f"exporting this model --to {self.name}")
        routes: Sequence[Route] = import_module(f"portamento.backends.{self.name}.routes").routes()
        return routes

    def lower(self, lowering: Lowering) -> Lowered:
        lowered: Lowered = import_module(f"portamento.backends.{self.name}.lower").lower(lowering)
        return lowered


_ONNX = Runtime(
    "onnx", "onnx", ("onnx", "onnx_ir", "onnxruntime"), _LENGTH_OPTION | CPU_OPTION, IN_ONNXRUNTIME, file="model.onnx"
)

_COREML = Runtime("coreml", "coreml", ("coremltools",), _LENGTH_OPTION | COREML_OPTIONS, IN_COREML, usually_fixed=True)

_LITERT = Runtime(
    "litert", "tflite", ("ai_edge_litert",), _LENGTH_OPTION, _IN_LITERT, one_file=True, usually_fixed=True
)

RUNTIMES = {runtime.name: runtime for runtime in (_ONNX, _COREML, _LITERT)}
