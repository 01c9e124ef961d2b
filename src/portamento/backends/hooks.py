"""What happens on the way into and out of each layer of a live model."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from portamento.backends.recorder import Recorder
from portamento.backends.structure import replaced
from portamento.model import Arrays, Overrides, Tap
from portamento.model.randomness import nudged, one_ulp_away
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float
from portamento.tensors.size import numeric

if TYPE_CHECKING:
    from portamento.backends.modules import ModuleRunner


class Reached(BaseException):
    """Ends a run at the layer that was asked for. Not an Exception, so that no model catches it."""


class Hooks:
    """One run's taps, feeds, substitutes, nudges and jitter."""

    def __init__(
        self,
        runner: "ModuleRunner",
        inputs: Arrays,
        tap: Tap | None,
        overrides: Overrides,
        recorder: Recorder | None = None,
    ) -> None:
        self.recorder = recorder
        self._runner, self._inputs, self._tap, self._overrides = runner, inputs, tap, overrides
        self._entered: Counter[str] = Counter()
        self._heard: Counter[str] = Counter()
        self._random = None if overrides.jitter is None else np.random.default_rng(overrides.jitter)
        self._jittered: Array | None = None
        self.moves = bool(overrides.nudge or overrides.substitute) or overrides.jitter is not None
        self.active = tap is not None or bool(overrides.feed) or self.moves
        self.muted = False
        self._reached = False
        self._only = None if overrides.only is None else {name.partition("#")[0] for name in overrides.only}

    def may_move(self, layer: str) -> bool:
        """Whether any call of a layer may go on with other values than it gave."""
        overrides = self._overrides
        substituted = any(name.partition("#")[0] == layer for name in overrides.substitute)
        return substituted or bool(overrides.nudge) or overrides.jitter is not None

    def before(self, layer: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if self.muted:
            return args, kwargs
        self._entered[layer] += 1
        name = _nth(layer, self._entered[layer])
        if self.recorder:
            with self._runner.unseen():
                self.recorder.enter(name, (args, kwargs))
        feed, watch = self._overrides.feed, self._overrides.watch
        if name not in feed and name not in watch:
            return args, kwargs
        with self._runner.unseen():
            first = self._runner.first_float((args, kwargs))
            if first is None:
                return args, kwargs
            fed = self._runner.like(feed[name], first) if name in feed else first
            if name in watch:
                self._runner.deliver(self, f"{name}<", fed)
        # Self-attention is handed one tensor three times.
        return replaced(args, first, fed), replaced(kwargs, first, fed)

    def after(self, layer: str, result: Any) -> Any:
        """What the model goes on with."""
        result = self._delivered(layer, result)
        if self.recorder and not self.muted:
            with self._runner.unseen():
                self.recorder.leave(result)
            if self._reached:
                raise Reached
        return result

    def _delivered(self, layer: str, result: Any) -> Any:
        wanted = self._tap and (self._only is None or layer in self._only)
        if self.muted or not (wanted or self.moves):
            return result
        with self._runner.unseen():
            first = self._runner.first_float(result)
            if first is None:
                return result
            moved = self._runner.deliver(self, layer, first)
        return result if moved is first else replaced(result, first, moved)

    def hear(self, layer: str, values: Array, may_stop: bool = True) -> Array | None:
        """The values that take these ones' place, if any do."""
        self._heard[layer] += 1
        name = _nth(layer, self._heard[layer])
        moved = None if layer.endswith("<") else self._moved(name, values)
        if self._tap:
            values = values if moved is None else moved
            if crop := self._runner.harness.crop:
                values = crop(self._runner.layer(layer.removesuffix("<")).role or "", values, self._inputs)
            self._tap(name, values)
        if may_stop and name == self._overrides.until:
            self._reached = True
            if not self.recorder:  # which has yet to write the layer down
                raise Reached
        return moved

    def _moved(self, name: str, values: Array) -> Array | None:
        substitute = self._overrides.substitute.get(name)
        if substitute:
            values = np.asarray(substitute(values), values.dtype)
        if name in self._overrides.nudge:
            return nudged(values, self._overrides.nudge[name])
        if substitute:
            return values
        if self._random is None or not is_float(values.dtype):
            return None
        # A container or a dropout passes on what was just moved, and does no arithmetic of its own.
        if self._jittered is not None and np.array_equal(values, self._jittered):
            return None
        # Whole numbers are masks and counts: in `(1 - mask) * -1e9`, an ulp would become a hundred.
        whole = numeric(values) == np.rint(numeric(values))
        self._jittered = np.where(whole, values, one_ulp_away(values, self._random))
        return self._jittered


def _nth(layer: str, call: int) -> str:
    return layer if call == 1 else f"{layer}#{call}"
