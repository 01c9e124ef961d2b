"""Apple's own runtime, which exists only on macOS."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from portamento import extras
from portamento.backends.coreml.runner import MilRunner
from portamento.formats.coreml.program import numpy_type
from portamento.model import Arrays, CannotRun, Case, Divergence, Outcome, Task
from portamento.model.findings import failed
from portamento.model.runner import model_errors
from portamento.tasks import SIGNAL
from portamento.tensors.dtypes import is_float

NOT_APPLE = "Apple's runtime was not run, since it exists only on macOS: the program ran in Portamento's interpreter."


def available() -> bool:
    return sys.platform == "darwin" and extras.optional("coremltools") is not None


def predictions(runner: MilRunner, cases: list[Arrays]) -> list[Arrays]:
    models, path = extras.require("coremltools", "Apple's runtime").models, Path(runner.checkpoint.path)
    types = {name: numpy_type(given.variable.dtype) for name, given in runner.program.inputs.items()}
    fed = [{name: values.astype(types[name]) for name, values in runner.bind(case).items()} for case in cases]
    with model_errors():
        model = (models.CompiledMLModel if (path / "model.mil").is_file() else models.MLModel)(str(path))
        return [
            {name: np.asarray(found[own]) for name, own in runner.outputs.items()} for found in map(model.predict, fed)
        ]


def _differs(output: str, evidence: str) -> Outcome:
    return failed(Divergence(output, "differs in Apple's runtime", evidence=(evidence,)))


def _compare(interpreted: list[Arrays], predicted: list[Arrays], task: Task, budget: float | None) -> Outcome:
    notes = []
    for index, name in enumerate(interpreted[0]):
        wanted, found = [run[name] for run in interpreted], [run[name] for run in predicted]
        for expected, given in zip(wanted, found, strict=True):
            if expected.squeeze().shape != given.squeeze().shape:  # it gives a scalar one axis
                return _differs(name, f"Apple's runtime was run too: {name} is {given.shape}, not {expected.shape}.")
        found = [given.reshape(expected.shape) for expected, given in zip(wanted, found, strict=True)]
        holds_scores = index == 0 and is_float(wanted[0].dtype)
        cost = (task if holds_scores else SIGNAL).cost(wanted, found, budget)
        said = f"Apple's runtime was run too: {cost.fraction:.2%} of the {cost.measure} of {name} differs from ours."
        if not cost.passed:
            return _differs(name, said)
        notes.append(said)
    return Outcome("passed", notes=tuple(notes))


def check(load: Callable[[], MilRunner], cases: Sequence[Case], task: Task, budget: float | None) -> Outcome:
    """Hold every output of Apple's runtime to the interpreter's."""
    if not available():
        return Outcome(notes=(NOT_APPLE,))
    runner = load()
    if runner.program.drawn():
        return Outcome(notes=("Apple's runtime was not run, since it would draw other noise.",))
    inputs = [case.inputs for case in cases if not case.extreme and not runner.declines(case.inputs)]
    if not inputs:
        return Outcome(notes=("Apple's runtime was not run: the program takes none of the ordinary inputs.",))
    try:
        predicted = predictions(runner, inputs)
    except CannotRun as error:
        evidence = f"It is right in Portamento's interpreter, and Apple's runtime raises {error}"
        return failed(Divergence("output", "refused by Apple's runtime", evidence=(evidence,)))
    return _compare([runner.run(one) for one in inputs], predicted, task, budget)
