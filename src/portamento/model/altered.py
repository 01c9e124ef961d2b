"""A runner with a change that holds for all its runs."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from portamento.model.declared import DeclaredInput
from portamento.model.runner import PLAIN, Arrays, Overrides, Runner, Tap
from portamento.model.tape import Tape
from portamento.tensors import Held, Tensors


class Altered(Runner):
    def __init__(self, inner: Runner, always: Overrides = PLAIN, inputs: Callable[[Arrays], Arrays] = dict) -> None:
        self._inner, self._always, self._inputs = inner, always, inputs
        self.description, self.layers, self.framework = inner.description, inner.layers, inner.framework
        self.stand_in, self.padding_caveat = inner.stand_in, inner.padding_caveat
        self.log_probabilities = inner.log_probabilities
        self.approximates = inner.approximates
        self.training = inner.training and not always.evaluate

    @property
    def inner(self) -> Runner:
        return self._inner

    # The inner runner learns these as it runs.
    @property
    def auxiliary(self) -> Collection[str]:  # type: ignore[override]
        return self._inner.auxiliary

    @property
    def listed(self) -> Collection[str]:  # type: ignore[override]
        return self._inner.listed

    def _with(self, overrides: Overrides) -> Overrides:
        always = self._always
        return replace(
            overrides,
            dtype=overrides.dtype or always.dtype,
            weights={**always.weights, **overrides.weights},
            settings={
                layer: {**always.settings.get(layer, {}), **overrides.settings.get(layer, {})}
                for layer in (*always.settings, *overrides.settings)
            },
            substitute={**always.substitute, **overrides.substitute},
            evaluate=overrides.evaluate or always.evaluate,
            earlier=tuple(map(self._inputs, overrides.earlier)),
        )

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        return self._inner.run(self._inputs(inputs), tap, self._with(overrides))

    def tape(self, inputs: Arrays, agreed: Collection[str], overrides: Overrides = PLAIN) -> Tape:
        return self._inner.tape(self._inputs(inputs), agreed, self._with(overrides))

    def gradients(self, inputs: Arrays, overrides: Overrides = PLAIN) -> tuple[Arrays, Arrays]:
        return self._inner.gradients(self._inputs(inputs), self._with(overrides))

    def declines(self, inputs: Arrays) -> str:
        return self._inner.declines(self._inputs(inputs))

    def declared_inputs(self) -> dict[str, DeclaredInput]:
        return self._inner.declared_inputs()

    def weights(self) -> Tensors:
        return self._inner.weights() | {name: Held(values) for name, values in self._always.weights.items()}

    def constants(self, inputs: Arrays) -> Tensors:
        return self._inner.constants(self._inputs(inputs))

    def input_names(self, inputs: Arrays) -> dict[str, str]:
        return self._inner.input_names(inputs)

    def weights_of(self, layer: str) -> list[str]:
        return self._inner.weights_of(layer)

    def scalars_of(self, layer: str) -> Arrays:
        return {name: self._always.weights.get(name, one) for name, one in self._inner.scalars_of(layer).items()}

    def settings(self, layer: str) -> dict[str, Any]:
        return self._inner.settings(layer) | dict(self._always.settings.get(layer, {}))
