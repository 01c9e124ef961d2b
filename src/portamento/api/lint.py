"""`lint`."""

from portamento import extras
from portamento.backends.findings import Linted
from portamento.errors import PortamentoError, first_line
from portamento.formats.coreml.program import CoreMLCheckpoint
from portamento.formats.reading import open_checkpoint
from portamento.sources.source import Place
from portamento.sources.user_code import class_named

_TAKES = {"xj3": ("onnx", "an ONNX file", "bpu"), "ane": ("coreml", "a Core ML program", "coreml")}


def lint(source: Place, device: str) -> Linted:
    wanted, what, target = _TAKES[device]
    if class_named(source):
        raise PortamentoError(f"--for {device} takes {what}, and {source} is a class", "Export it, and give that file.")
    checkpoint = open_checkpoint(source, weightless=True)
    if checkpoint.format != wanted:
        raise PortamentoError(
            f"--for {device} takes {what}, and this is {checkpoint.format}", f"Export it with --to {target}."
        )
    if isinstance(checkpoint, CoreMLCheckpoint):
        from portamento.backends.coreml.lint import lint as lint_program

        return lint_program(checkpoint)
    onnx = extras.require("onnx", "lint --for xj3")
    from portamento.backends.onnx import xj3

    try:
        return xj3.lint(checkpoint)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise PortamentoError(
            f"{checkpoint.path} is not a valid graph ({first_line(error)})", "Export it again."
        ) from error
