"""`lint`."""

from typing import TYPE_CHECKING

from portamento import extras
from portamento.api.sources import Place
from portamento.errors import PortamentoError, first_line
from portamento.formats.reading import open_checkpoint

if TYPE_CHECKING:
    from portamento.targets.bpu.lint import Linted


def lint(source: Place) -> "Linted":
    checkpoint = open_checkpoint(source)
    if checkpoint.format != "onnx":
        raise PortamentoError(
            f"--for xj3 takes an ONNX file, and this is {checkpoint.format}", "Export it with --to bpu."
        )
    onnx = extras.require("onnx", "lint --for xj3")
    from portamento.targets.bpu import lint

    try:
        return lint.lint(checkpoint)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise PortamentoError(
            f"{checkpoint.path} is not a valid graph ({first_line(error)})", "Export it again."
        ) from error
