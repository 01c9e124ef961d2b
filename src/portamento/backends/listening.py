"""Hear a model's calls into a framework whose functions are written in Python.

Python's profiling hook sees a call whatever name the function was imported or stored under, and replaces nothing.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

from portamento.backends.recorder import Recorder

Describe = Callable[[str, dict[str, Any]], tuple[str, dict[str, Any]] | None]
"""From a function's name and arguments to its step's. None if the calls inside it are to be the steps."""


def _arguments(frame: FrameType) -> dict[str, Any]:
    """Of a function that is about to start. Those that are None are left out."""
    names, rest, keywords, values = inspect.getargvalues(frame)
    found = {name: values[name] for name in names}
    if rest and values[rest]:
        found[rest] = values[rest]
    if keywords:
        found |= values[keywords]
    return {name: value for name, value in found.items() if value is not None}


class _Listener:
    def __init__(self, recorder: Recorder, is_operation: Callable[[str, str], bool], describe: Describe) -> None:
        self._recorder, self._is_operation, self._describe = recorder, is_operation, describe
        self._operations: dict[CodeType, bool] = {}
        self._frame: FrameType | None = None
        """That of the operation in hand."""
        self._call: tuple[str, dict[str, Any]] = "", {}
        self._pause = ExitStack()

    def __call__(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and frame is self._frame:
            self._frame = None
            self._pause.close()
            self._recorder.note(*self._call, result)
        elif event == "call" and self._recorder.listening and self._starts_one(frame):
            call = self._describe(frame.f_code.co_name, _arguments(frame))
            if call:
                self._frame, self._call = frame, call
                self._pause.enter_context(self._recorder.paused())

    def _starts_one(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code not in self._operations:
            is_function = not (code.co_flags & inspect.CO_GENERATOR or code.co_name.startswith("<"))
            module = frame.f_globals.get("__name__", "")
            self._operations[code] = is_function and self._is_operation(module, code.co_qualname)
        return self._operations[code]


@contextmanager
def listening(recorder: Recorder, is_operation: Callable[[str, str], bool], describe: Describe) -> Iterator[None]:
    """For this thread. `is_operation` takes a function's module and qualified name. The outermost call is the step."""
    before = sys.getprofile()
    sys.setprofile(_Listener(recorder, is_operation, describe))
    try:
        yield
    finally:
        sys.setprofile(before)
