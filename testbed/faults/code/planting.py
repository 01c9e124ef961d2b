"""Plant a fault: import a copy of a layer's source file with one line replaced, and give the layer the copy's class."""

import importlib.util
import inspect
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

Line = tuple[Path, int]


@dataclass(frozen=True)
class Fault:
    at: str
    """The layers that run the wrong line, by the reference's names, with spaces between. Empty for the model itself."""
    old: str
    new: str
    cause: str
    """A regex that every true cause matches."""
    layers: str = ""
    """The layers that may be blamed, where that is not just the first of `at`."""
    operators: str = ""
    """The types of the nodes that the wrong line becomes in a graph."""
    left_out: bool = False
    """The port lacks a step, so the reference's line may be the only one to show."""
    mirror: str = ""
    """The reference's line, where the port is written in another framework."""
    runs: str = ""
    """The line that uses what the wrong line made. It counts for a constructor, and where a graph folds constants."""
    in_constructor: bool = False


@dataclass(frozen=True)
class WrongWeight:
    at: str
    change: Any
    """Alters the torch layer in place."""
    cause: str


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="portamento-code-")


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=_scratch().name))


def _find(kind: type, text: str) -> tuple[Path, str, int]:
    """The class's file, its source, and the offset of the text: in the class, or else anywhere in the file."""
    path = Path(sys.modules[kind.__module__].__file__)
    source = path.read_text()
    start = source.index(f"\nclass {kind.__name__}(")
    end = source.find("\n\n\n", start)
    for offset, within in ((start, source[start:end]), (0, source)):
        if within.count(text) == 1:
            return path, source, offset + within.index(text)
    raise LookupError(f"{kind.__name__} in {path.name} no longer has exactly one {text!r}")


def line_of(kind: type, text: str) -> Line:
    path, source, offset = _find(kind, text)
    return path.resolve(), source.count("\n", 0, offset) + 1


def edited(kind: type, old: str, new: str) -> tuple[ModuleType, Line]:
    """A copy of the class's module with one line changed, and where that line is."""
    path, source, offset = _find(kind, old)
    copy = new_folder() / path.name
    copy.write_text(source[:offset] + new + source[offset + len(old) :])
    # A name in the same package keeps the file's relative imports working.
    name = f"{inspect.getmodule(kind).__name__}_{copy.parent.name}"
    spec = importlib.util.spec_from_file_location(name, copy)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module, (copy.resolve(), line_of(kind, old)[1])


def layer_at(model: Any, path: str) -> Any:
    for step in filter(None, path.split(".")):
        model = model[int(step)] if step.isdigit() else getattr(model, step)
    return model


def plant(model: Any, paths: list[str], fault: Fault) -> Line:
    """Make these layers run the wrong line. After a fault in a constructor, their weights must be loaded again."""
    kind = type(layer_at(model, paths[0]))
    module, line = edited(kind, fault.old, fault.new)
    for path in paths:
        layer = layer_at(model, path)
        object.__setattr__(layer, "__class__", getattr(module, kind.__name__))
        if fault.in_constructor:
            rebuilt = getattr(module, type(model).__name__)()
            vars(layer).update(vars(layer_at(rebuilt, path)))
    return line
