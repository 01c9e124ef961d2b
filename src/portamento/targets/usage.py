"""The line of code that loads a port, for the verdict.

In a template, `{port}` is the output and `{port/NAME}` a file in it. `{class}` is the one that its config names.
"""

import re
from pathlib import Path

from portamento.formats.text import read_settings

IN_PORTAMENTO = "portamento.load_model({port})"
PRETRAINED = "{class}.from_pretrained({port})"
IN_ONNXRUNTIME = "onnxruntime.InferenceSession({port/model.onnx})"
IN_COREML = "coremltools.models.MLModel({port})"


def usage_of(template: str, port: Path) -> str:
    if "{class}" in template:
        template = template.replace("{class}", _class_of(port))
    return re.sub(r"\{port/?([^}]*)\}", lambda found: repr(str(port / found[1])), template)


def _class_of(port: Path) -> str:
    config = read_settings(port / "config.json")
    name = config.get("_class_name") or next(iter(config.get("architectures") or ()), "")
    return name if str(name).isidentifier() else "AutoModel"
