"""One graph in onnxruntime, called with as little as possible in between."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from portamento.model import Arrays, CannotRun
from portamento.model.runner import model_errors
from portamento.tensors import Array

_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}
_NODE = re.compile(r"running (?P<operator>\w+) node\. Name:'(?P<name>[^']*)' Status Message: (?P<why>.*)")


def _told(error: CannotRun) -> str:
    """onnxruntime puts the cause last, after a C++ file and signature."""
    found = _NODE.search(str(error.__cause__))
    if found is None:
        return f"in onnxruntime: {error}"
    return f"at its {found['operator']} node {found['name']}: {found['why'].rpartition('was false.')[2].strip()[:200]}"


class Session:
    def __init__(self, file: str, start: Callable[[], Any]) -> None:
        """`start` gives onnxruntime's session, and keeps it for the next call."""
        self.file = file
        self._start = start

    def _started(self) -> Any:
        with model_errors():
            return self._start()

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The dtype of each."""
        declared = self._started().get_inputs()
        return {one.name: _DTYPES.get(one.type, one.type.removeprefix("tensor(").removesuffix(")")) for one in declared}

    @cached_property
    def outputs(self) -> list[str]:
        return [one.name for one in self._started().get_outputs()]

    def run(self, given: Arrays, wanted: Sequence[str]) -> list[Array]:
        """It takes those of the `given` that it has an input for."""
        if missing := [name for name in self.inputs if name not in given]:
            raise CannotRun(f"{self.file} needs the input {missing[0]}")
        try:
            with model_errors():
                fed = {name: np.asarray(given[name], dtype, order="C") for name, dtype in self.inputs.items()}
                return list(self._start().run(wanted, fed))
        except CannotRun as error:
            raise CannotRun(f"{self.file} fails {_told(error)}") from error
