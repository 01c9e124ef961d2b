"""Write down a live model's operations. Each framework's runner has its own way of hearing them."""

import importlib.util
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portamento.backends.structure import leaves
from portamento.model.findings import Operation
from portamento.model.tape import Place, Step, Tape, described

if TYPE_CHECKING:
    from portamento.backends.modules import ModuleRunner

_LIBRARIES = ("torch", "jax", "jaxlib", "flax", "paddle", "mlx", "numpy", "einops", "contextlib", "functools")
"""An operation is shown at the line that calls into these."""
_BACKENDS = str(Path(__file__).parent)
_DRIVER = str(Path(__file__).with_name("modules.py"))


class Recorder:
    def __init__(self, runner: "ModuleRunner", agreed: Collection[str]) -> None:
        self.tape = Tape()
        self._runner, self._agreed = runner, agreed
        self._known: dict[int, tuple[Any, int]] = {}
        """Each tensor and its latest value's key, by its id. Holding it keeps the id its own."""
        self._layers: list[str] = []
        self._sealed: tuple[str, tuple[int, ...]] | None = None
        """The agreed layer that is running, and what it was given."""
        self._paused = False

    @property
    def listening(self) -> bool:
        return not self._paused and self._sealed is None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around an operation that is written down, so that those which it is made of are not."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def enter(self, layer: str, arguments: Any) -> None:
        self._layers.append(layer)
        if self.listening:
            self.tape.calls[layer] = source_lines()[0]
        if self.listening and layer in self._agreed and not self._runner.is_traced(arguments):
            self._sealed = layer, self.read(arguments)

    def leave(self, result: Any) -> None:
        layer = self._layers.pop()
        if self._sealed and self._sealed[0] == layer:
            reads, self._sealed = self._sealed[1], None
            place, *callers = source_lines()
            operation = Operation(self._runner.layer(layer).kind, {}, *place)
            self.tape.steps.append(Step(operation, layer, reads, self.write(result), tuple(callers), sealed=True))

    def tensors_in(self, value: Any) -> list[Any]:
        return [
            leaf
            for _, leaf in leaves(value)
            if self._runner.dtype_of(leaf) is not None and not self._runner.is_traced(leaf)
        ]

    def read(self, value: Any) -> tuple[int, ...]:
        """The keys of the tensors in it. One that no step made, such as a weight, is kept from here on."""
        return tuple(self._key_of(tensor) or self._keep(tensor) for tensor in self.tensors_in(value))

    def write(self, value: Any) -> tuple[int, ...]:
        return tuple(map(self._keep, self.tensors_in(value)))

    def _key_of(self, tensor: Any) -> int | None:
        key = self._known.get(id(tensor), (None, None))[1]
        return key if key in self.tape.values else None

    def _keep(self, tensor: Any) -> int:
        with self.paused(), self._runner.unseen():
            key = self.tape.add(self._runner.to_numpy(tensor))
        self._known[id(tensor)] = tensor, key
        if len(self._known) > 2 * len(self.tape.values):
            self._known = {name: entry for name, entry in self._known.items() if entry[1] in self.tape.values}
        return key

    def call(self, name: str, arguments: Mapping[str, Any], compute: Callable[[], Any], written: Any = ()) -> Any:
        """Do an operation, and write it down. `written` are tensors that it changes and doesn't return."""
        if not self.listening:
            return compute()
        with self.paused():
            reads = self.read(arguments)
            shown = {key: self._described(value) for key, value in arguments.items()}
            result = compute()
            writes = self.write(result) or self.write(written)
        if writes:
            place, *callers = source_lines()
            layer = self._layers[-1] if self._layers else ""
            self.tape.steps.append(Step(Operation(name, shown, *place), layer, reads, writes, tuple(callers)))
        return result

    def note(self, name: str, arguments: Mapping[str, Any], result: Any) -> None:
        """Write down an operation that is over, and changed no argument. One that only hands them on is no step."""
        made = self.tensors_in(result)
        given = self.tensors_in(arguments) if made else []
        if new := [tensor for tensor in made if not self._key_of(tensor) and all(tensor is not one for one in given)]:
            self.call(name, arguments, lambda: new)

    def _described(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return [self._described(item) for item in value]
        key = self._key_of(value)
        return described(value if key is None else self.tape.values[key])


@cache
def _library_folders() -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
    return tuple(str(place) for spec in specs for place in spec.submodule_search_locations or [str(spec.origin)])


@cache
def _is_library(file: str) -> bool:
    return any(Path(file).is_relative_to(folder) for folder in (*_library_folders(), _BACKENDS))


def source_lines() -> list[Place]:
    """The model's own line that is running, and its callers within the layer. A library's, if it has no code."""
    own: list[Place] = []
    in_library: Place | None = None
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename != _DRIVER:
        place = frame.f_code.co_filename, frame.f_lineno
        name = frame.f_code.co_name
        # A class that has both only wraps the framework's way into `forward`.
        wraps = name == "__call__" and hasattr(frame.f_locals.get("self"), "forward")
        if not (_is_library(place[0]) or wraps):
            own.append(place)
            if name in ("forward", "__call__"):
                break
        elif own:
            break
        elif in_library is None and name in ("forward", "__call__") and not place[0].startswith(_BACKENDS):
            in_library = place
        frame = frame.f_back
    return own or [in_library or ("", 0)]
