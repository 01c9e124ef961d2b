"""Find the layer and the source line of the model that an exporter's error is about.

An error in tracing has them in its traceback. A later one is about a node, which the exporter's frames still hold,
or at least names an operator, which one more run of the model finds.
"""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from traceback import walk_tb
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from portamento.backends.export import Exportable
from portamento.backends.torch.export.program import example_of
from portamento.backends.torch.noise import name_of

_NOT_THE_MODEL = (
    Path(torch.__file__).parent,
    Path(__file__).parents[3],
    Path(inspect.__file__).with_name("contextlib.py"),
)
# As Python and torch.export write a frame, and as TorchScript does.
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)|^(\S[^\n(]*\.py)\((\d+)\):', re.MULTILINE)
_OPERATOR = re.compile(r"(?:aten|prims?)(?:::|\.)(\w+)|(?:node|op|operator|function):? '?(\w+)", re.IGNORECASE)


@dataclass(frozen=True)
class Place:
    layer: str = ""
    file: str = ""
    line: int | None = None


@dataclass(frozen=True)
class _Call:
    function: str
    place: Place


@cache
def is_the_models(file: str) -> bool:
    return not file.startswith("<") and not any(Path(file).is_relative_to(folder) for folder in _NOT_THE_MODEL)


def chain(error: BaseException) -> list[BaseException]:
    """The error and those that led to it, the first cause last."""
    errors = [error]
    while (cause := errors[-1].__cause__ or errors[-1].__context__) and cause not in errors:
        errors.append(cause)
    return errors


class Places:
    def __init__(self, exportable: Exportable) -> None:
        self._exportable = exportable
        self._layers = {id(module): path for path, module in exportable.module.named_modules()}

    def of_error(self, error: BaseException) -> Place:
        errors = chain(error)[::-1]
        text = "\n".join(map(str, errors))
        found = (
            *(self._of_frames(list(walk_tb(one.__traceback__))[::-1]) for one in errors),
            *(place for one in errors for place in self._of_nodes(one)),
        )
        return next(filter(None, found), None) or self._of_text(text) or self._of_operator(text) or Place()

    def of_layer(self, name: str) -> Place:
        """The line that calls it, or its own first line. `name` is as a verdict has it."""
        path = name.rpartition("/")[2].partition("#")[0]
        inside = (call.place for call in self._calls if f"{call.place.layer}.".startswith(f"{path}."))
        place = next(inside, Place())
        return Place(path if place.layer else "", place.file, place.line)

    def _of_frames(self, frames: Iterable[tuple[FrameType, int]]) -> Place | None:
        """The innermost first. None unless they are inside the model."""
        layer, lines = None, []
        for frame, line in frames:
            if layer is None:
                layer = self._layers.get(id(frame.f_locals.get("self")))
            if is_the_models(frame.f_code.co_filename):
                lines.append((frame.f_code.co_filename, line))
            if frame.f_locals.get("self") is self._exportable.module and frame.f_code.co_name == "forward":
                return Place(layer or "", *lines[0]) if lines else Place(layer or "")
        return None

    def _of_nodes(self, error: BaseException) -> Iterator[Place | None]:
        for frame, _ in list(walk_tb(error.__traceback__))[::-1]:
            node = frame.f_locals.get("node", frame.f_locals.get("n"))
            if isinstance(node, torch.fx.Node) and (place := self._of_text(node.meta.get("stack_trace") or "")):
                paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
                known = [path for path in paths if path in self._layers.values()]
                yield Place(known[-1] if known else place.layer, place.file, place.line)
            elif isinstance(node, torch._C.Node):
                yield self._of_text(node.sourceRange())

    def _of_text(self, text: str) -> Place | None:
        """A line that it quotes, if the model runs through that."""
        frames = _FRAME.findall(text)
        # Python lists the innermost frame last, and TorchScript first.
        quoted = [(file, int(line)) for file, line, _, _ in frames[::-1] if file]
        quoted += [(file, int(line)) for _, _, file, line in frames if file]
        run = {(call.place.file, call.place.line): call.place for call in self._calls[::-1]} if quoted else {}
        return next((run[frame] for frame in quoted if frame in run), None)

    def _of_operator(self, text: str) -> Place | None:
        named = [(qualified or bare).strip("_").lower() for qualified, bare in _OPERATOR.findall(text)]
        calls = (call for name in named for call in self._calls if _is_called(call.function, name))
        return next((call.place for call in calls), None)

    @cached_property
    def _calls(self) -> list[_Call]:
        calls: list[_Call] = []
        locate = self._of_frames

        class Listening(TorchFunctionMode):
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if place := locate(_stack()):
                    calls.append(_Call(name_of(function), place))
                return function(*args, **(kwargs or {}))

        # An exporter may have left its copy unable to run, and then there is no line to give.
        with suppress(Exception), torch.no_grad(), torch.random.fork_rng([]), Listening():
            self._exportable.module(*example_of(self._exportable))
        return calls


def _is_called(function: str, operator: str) -> bool:
    """`fft_rfft` and `linalg_eigh` are called as they are named, and `max_pool2d_with_indices` as `max_pool2d`."""
    return f"{operator}_".startswith(f"{function.strip('_')}_")


def _stack() -> Iterator[tuple[FrameType, int]]:
    frame = inspect.currentframe()
    while frame:
        yield frame, frame.f_lineno
        frame = frame.f_back
