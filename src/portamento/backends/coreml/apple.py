"""Apple's own runtime, which exists only on macOS."""

import sys
from pathlib import Path

import numpy as np

from portamento import extras
from portamento.errors import first_line
from portamento.formats.coreml.program import numpy_type
from portamento.model import Arrays, CannotRun
from portamento.backends.coreml.runner import MilRunner


def available() -> bool:
    return sys.platform == "darwin" and extras.optional("coremltools") is not None


def predictions(runner: MilRunner, cases: list[Arrays]) -> list[Arrays]:
    models, path = extras.require("coremltools", "Apple's runtime").models, Path(runner.checkpoint.path)
    types = {name: numpy_type(given.variable.dtype) for name, given in runner.program.inputs.items()}
    try:
        model = (models.CompiledMLModel if (path / "model.mil").is_file() else models.MLModel)(str(path))
        fed = [{name: values.astype(types[name]) for name, values in runner.bind(case).items()} for case in cases]
        return [{name: np.asarray(found[name]) for name in runner.outputs} for found in map(model.predict, fed)]
    except Exception as error:  # coremltools raises the base class too
        raise CannotRun(first_line(error)) from error
