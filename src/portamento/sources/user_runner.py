"""A live model's runner, with something around each call of the model's own code."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import cast

from portamento.backends.modules import ModuleRunner
from portamento.model import PLAIN, Arrays, Overrides, Runner, Tap
from portamento.model.altered import Altered
from portamento.model.tape import Tape
from portamento.tensors import Tensors


class UserRunner(Altered):
    def __init__(self, inner: Runner, running: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__(inner)
        self._running = running

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        with self._running():
            return super().run(inputs, tap, overrides)

    def tape(self, inputs: Arrays, agreed: Collection[str], overrides: Overrides = PLAIN) -> Tape:
        with self._running():
            return super().tape(inputs, agreed, overrides)

    def gradients(self, inputs: Arrays, overrides: Overrides = PLAIN) -> tuple[Arrays, Arrays]:
        with self._running():
            return super().gradients(inputs, overrides)

    def constants(self, inputs: Arrays) -> Tensors:
        with self._running():
            return super().constants(inputs)

    def load(self, weights: Arrays) -> None:
        cast(ModuleRunner, self._inner).load(weights)
