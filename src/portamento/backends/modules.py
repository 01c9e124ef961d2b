"""What the runners of live PyTorch, Paddle and Flax models have in common."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from portamento.backends.harness import Harness
from portamento.backends.hooks import Hooks, Reached
from portamento.backends.outputs import Outputs
from portamento.backends.patches import other_noise, seeded_python
from portamento.backends.recorder import Recorder
from portamento.backends.structure import call_with, leaves, library_of, parameter_names
from portamento.backends.tree import ModuleTree
from portamento.model import PLAIN, Arrays, CannotRun, Overrides, Tap
from portamento.model.runner import model_errors
from portamento.model.tape import Tape
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import DTYPES, FLOAT32, FLOAT64, DType, is_float

__all__ = ["Harness", "Hooks", "ModuleRunner", "is_loss"]

# Generators and replaced functions belong to the whole process, so threads take turns with them.
_INTERCEPTING = threading.RLock()


class ModuleRunner(ModuleTree):
    auxiliary: set[str]
    listed: set[str]

    def __init__(self, model: Any, harness: Harness, version: str) -> None:
        super().__init__(model, harness, version)
        # Runs add to these in place, since whatever wraps this runner holds the same sets.
        self.auxiliary = set(harness.auxiliary)
        self.listed = set()
        self._halves = self.halves()  # during a run, the model has other tensors
        self._input_dtypes: dict[frozenset[DType], DType | None] = {}
        self._has_other_noise: Callable[[], bool] | None = None

    @abstractmethod
    def from_numpy(self, values: Array) -> Any:
        """A tensor that the model may write to without changing the array."""

    @abstractmethod
    def holding(self, tensor: Any, values: Array) -> Any:
        """A new tensor with these values, through which gradients flow to the old one."""

    @abstractmethod
    def is_module(self, value: Any) -> bool: ...

    @abstractmethod
    def session(self, hooks: Hooks, overrides: Overrides) -> AbstractContextManager[Any]:
        """The model as the overrides have it, with the hooks on. Afterwards the caller's model is as it was."""

    @abstractmethod
    def intercepted(self, overrides: Overrides) -> AbstractContextManager[Callable[[], bool]]:
        """Around one call: its noise comes from a fresh `Draws`, and its casts to a `widened` dtype don't round.

        It gives a way to ask whether the framework's own generator has been drawn from all the same.
        """

    @abstractmethod
    def differentiate(self, model: Any, losses: Callable[[Any], dict[str, Any]]) -> tuple[Arrays, Arrays]:
        """The losses' values, and the first one's gradients by parameter path."""

    def inference(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def unseen(self) -> AbstractContextManager[Any]:
        """Around our own work in the middle of a call, which is not to be intercepted."""
        return nullcontext()

    def recording(self, recorder: Recorder) -> AbstractContextManager[Any]:
        """Around one call: each of its operations goes through `recorder.call`."""
        raise CannotRun(f"the operations of {self.description} can't be recorded")

    def is_traced(self, value: Any) -> bool:
        """Whether it holds a tensor that only stands for values, which can't be read."""
        return False

    def sin(self, tensor: Any) -> Any:
        return tensor.sin()

    def as_tensor(self, value: Any) -> Any:
        """An output in a form that `to_numpy` takes, or None if it is no tensor."""
        return None if self.dtype_of(value) is None else value

    def signature_of(self, model: Any) -> Callable[..., Any]:
        return getattr(model, "forward", model)

    def deliver(self, hooks: Hooks, layer: str, tensor: Any) -> Any:
        """Have the hooks hear a tensor, and give the one that the model goes on with."""
        self._refuse_other_noise()
        moved = hooks.hear(layer, self.to_numpy(tensor))
        if moved is None:
            return tensor
        return self.holding(tensor, moved) if moved.shape == tuple(tensor.shape) else self.like(moved, tensor)

    def like(self, values: Array, tensor: Any) -> Any:
        return self.from_numpy(values.astype(self.dtype_of(tensor)))

    def first_float(self, value: Any) -> Any:
        """Real or complex."""
        typed = ((leaf, self.dtype_of(leaf)) for _, leaf in leaves(value))
        return next((leaf for leaf, dtype in typed if dtype and (is_float(dtype) or dtype.kind == "c")), None)

    def input_names(self, inputs: Arrays) -> dict[str, str]:
        if self.harness.forward:
            return super().input_names(inputs)
        names = parameter_names(self.signature_of(self.model), [*inputs, *self.harness.constants])
        return {name: names[name] for name in inputs}

    def constants(self, inputs: Arrays, overrides: Overrides = PLAIN) -> Tensors:
        return self.float_settings()

    def widened(self, overrides: Overrides) -> set[str]:
        """The dtypes that give way to the run's own. A half one that the model doesn't compute in stays."""
        if overrides.precise:
            return self._halves | {"float32"}
        return self._halves if overrides.dtype == FLOAT32 else set()

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        dtype = overrides.dtype or self._input_dtype(inputs)
        with suppress(Reached), self._prepared(Hooks(self, inputs, tap, overrides), overrides, dtype) as model:
            with self.inference():
                values = self._call(model, self._fed(inputs, dtype), overrides)
            return {name: one if isinstance(one, np.ndarray) else self.to_numpy(one) for name, one in values.items()}
        return {}

    def tape(self, inputs: Arrays, agreed: Collection[str], overrides: Overrides = PLAIN) -> Tape:
        dtype = overrides.dtype or self._input_dtype(inputs)
        last = overrides.until or ""
        sealed = {name for name in (*agreed, *overrides.substitute) if not last.startswith(f"{name}.")}
        recorder = Recorder(self, sealed)
        recording = self.recording(recorder)
        hooks = Hooks(self, inputs, lambda name, values: None, overrides, recorder)
        with suppress(Reached, CannotRun), self._prepared(hooks, overrides, dtype) as model, self.inference():
            fed = self._fed(inputs, dtype)
            recorder.tape.inputs = dict(zip(fed, recorder.read(fed), strict=True))
            self._call(model, fed, overrides, within=recording)
        return recorder.tape

    def gradients(self, inputs: Arrays, overrides: Overrides = PLAIN) -> tuple[Arrays, Arrays]:
        dtype = overrides.dtype or self._input_dtype(inputs)

        def losses(model: Any) -> dict[str, Any]:
            outputs = self._call(model, self._fed(inputs, dtype), overrides)
            floats = {
                name: abs(one) if "complex" in str(one.dtype) else one
                for name, one in outputs.items()
                if not isinstance(one, np.ndarray) and self.first_float(one) is not None
            }
            if not floats:
                raise CannotRun("it returns no float tensor, so it has no gradients")
            if own := [name for name, one in floats.items() if is_loss(name, tuple(one.shape))]:
                return {name: floats[name].sum() for name in sorted(own, key=lambda name: name != "loss")}
            # No layout changes this, and unlike a sum or a sum of squares, no final norm makes it constant.
            return {"loss": self.sin(next(iter(floats.values())) + 1).mean()}

        with self._prepared(Hooks(self, inputs, None, overrides), overrides, dtype, protect=True) as model:
            values, gradients = self.differentiate(model, losses)
        return values, {self.public_name(path): np.asarray(gradient) for path, gradient in gradients.items()}

    @contextmanager
    def _prepared(
        self, hooks: Hooks, overrides: Overrides, dtype: DType | None, protect: bool = False
    ) -> Iterator[Any]:
        """The model, ready for the call that counts."""
        protect = protect or hooks.active or overrides.alters or bool(overrides.earlier or self.harness.device)
        plain = self.harness.owned and not protect
        with model_errors(), nullcontext(self.model) if plain else self.session(hooks, overrides) as model:
            hooks.muted = True
            for inputs in overrides.earlier:
                with self.inference():
                    self._call(model, self._fed(inputs, dtype), overrides)
            hooks.muted = False
            yield model

    def _fed(self, inputs: Arrays, dtype: DType | None) -> dict[str, Any]:
        return {name: self.from_numpy(in_precision(values, dtype)) for name, values in inputs.items()}

    def _call(
        self, model: Any, fed: dict[str, Any], overrides: Overrides, within: AbstractContextManager[Any] | None = None
    ) -> dict[str, Any]:
        our_network = library_of(type(model)) == "portamento" or (self.harness.owned and self.harness.stand_in)
        draws_nothing = our_network and not self.training
        with ExitStack() as scope:
            if overrides.dtype or not draws_nothing:
                scope.enter_context(_INTERCEPTING)
                scope.enter_context(seeded_python())
                drew_for_itself = scope.enter_context(self.intercepted(overrides))
                if overrides.precise and within is None:  # asking draws a number, which a tape would show
                    scope.callback(setattr, self, "_has_other_noise", None)
                    self._has_other_noise = drew_for_itself
            scope.enter_context(within or nullcontext())
            if self.harness.forward:
                result = self.harness.forward(model, **fed)
            else:
                result = call_with(model, self.signature_of(model), {**fed, **self.harness.constants})
            # Still intercepted, since a generator does its work only now.
            outputs = Outputs(result, self.as_tensor, self.is_module)
            self._refuse_other_noise()
        inside = tuple(f"{name}." for name in self.harness.auxiliary)
        self.auxiliary |= outputs.auxiliary | {name for name in outputs.values if name.startswith(inside)}
        self.listed |= outputs.listed
        return outputs.values

    def _refuse_other_noise(self) -> None:
        """One seed gives other numbers in float64, and their distance would pass for rounding. No tap may hear them."""
        if self._has_other_noise and self._has_other_noise():
            raise other_noise()

    def _input_dtype(self, inputs: Arrays) -> DType | None:
        """What its users cast float inputs to. None if they don't."""
        given = frozenset(values.dtype for values in inputs.values() if is_float(values.dtype))
        if given in self._input_dtypes:
            return self._input_dtypes[given]
        own = self.float_dtypes()
        if not given or not own or len(given.union(own)) == 1:
            return self._input_dtypes.setdefault(given, None)
        # A half model may have a float32 front end, and cast for itself. Only a run can tell.
        cast_first = len(own) == 1 and own[0] != FLOAT32
        for dtype in [*own, None] if cast_first else [None, *own]:
            hooks = Hooks(self, inputs, None, PLAIN)
            with suppress(CannotRun), self._prepared(hooks, PLAIN, dtype, protect=True) as model, self.inference():
                self._call(model, self._fed(inputs, dtype), PLAIN)
                return self._input_dtypes.setdefault(given, dtype)
        return own[0]


def in_precision(values: Array, dtype: DType | None) -> Array:
    if dtype is None:
        return values
    if values.dtype.kind == "c":
        return values.astype(DTYPES["complex128" if dtype == FLOAT64 else "complex64"], copy=False)
    with np.errstate(over="ignore"):
        return values.astype(dtype, copy=False) if is_float(values.dtype) else values


def is_loss(name: str, shape: tuple[int, ...]) -> bool:
    return "acc" not in name and (not shape or (shape == (1,) and "loss" in name))
