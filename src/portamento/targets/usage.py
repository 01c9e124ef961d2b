"""The line of code that loads a port, for the verdict.

In a template, `{port}` is the output and `{port/NAME}` a file in it. `{parent}` and `{name}` are its two parts, and
`{class}` is the one that its config names.
"""

import re
from pathlib import Path

from portamento.formats.text import read_settings

IN_PORTAMENTO = "portamento.load_model({port})"
PRETRAINED = "{class}.from_pretrained({port})"
IN_ONNXRUNTIME = "onnxruntime.InferenceSession({port/model.onnx})"
IN_COREML = "coremltools.models.MLModel({port})"


def usage_of(template: str, port: Path) -> str:
    def filled(field: re.Match[str]) -> str:
        if field[1] == "class":
            return _class_of(port)
        if field[1] == "name":
            return repr(port.resolve().name)
        return repr(_as_a_path(port.resolve().parent if field[1] == "parent" else port / field[2]))

    return re.sub(r"\{(port|parent|name|class)/?([^}]*)\}", filled, template)


def _as_a_path(path: Path) -> str:
    """Libraries take a bare `turbo` or `me/model` for the name of a model to download."""
    return str(path) if path.is_absolute() else f"./{path}"


def _class_of(port: Path) -> str:
    config = read_settings(port / "config.json")
    name = config.get("_class_name") or next(iter(config.get("architectures") or ()), "")
    return name if str(name).isidentifier() else "AutoModel"
