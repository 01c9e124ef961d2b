"""Say in a line what stopped a route, and at which layer and line of the model."""

import linecache
import re
from collections.abc import Sequence
from pathlib import Path

from portamento.backends.export import Exportable, FreeAxis, Route, Stopped
from portamento.backends.torch.export.places import Place, Places
from portamento.conversion.exported import Stop
from portamento.errors import PortamentoError
from portamento.verification.verdict import Verdict

_LONGEST = 200  # characters of a problem or of a source line
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_ONNX_NODE = re.compile(r"(?:Name:|[Nn]ode ?\(?)'?/((?:[\w.]+/)+)")
_IN_PLAIN_WORDS = {
    r"GuardOnDataDependent|data-dependent": "the model's code depends on a tensor's values",
    r"inferred a static shape|specialized it to be a constant": "the model's code fixes a length that was to be free",
}


def stop_at(route: Route, exportable: Exportable, problem: str, place: Place) -> Stop:
    return stop_of(route.name, exportable.axes, problem, place)


def stop_of(route: str, axes: Sequence[FreeAxis], problem: str, place: Place) -> Stop:
    code = ""
    if place.line is not None:
        linecache.checkcache(place.file)
        code = linecache.getline(place.file, place.line).strip()[:_LONGEST]
    free = [axis.name for axis in axes]
    return Stop(route, free, problem, place.layer, _shown(place.file), place.line, code)


def raised(route: Route, exportable: Exportable, error: Exception) -> Stop:
    """The exporter raised this."""
    places = Places(exportable)
    if not isinstance(error, Stopped):
        return stop_at(route, exportable, _problem(error), places.of_error(error))
    place = Place(error.layer, error.file, error.line)
    if not place.file:
        place = places.of_layer(place.layer) if place.layer else places.of_error(error)
    return stop_at(route, exportable, error.problem[:_LONGEST], place)


def unusable(route: Route, exportable: Exportable, error: Exception) -> Stop:
    """Its runtime raised this, on the exported file."""
    problem = error.problem if isinstance(error, PortamentoError) else str(error)
    scope = _ONNX_NODE.search(str(error.__cause__ or "") + problem)
    place = Places(exportable).of_layer(scope[1].strip("/").replace("/", ".")) if scope else Place()
    problem = re.sub(r"(?<![\w'])/\S*/(\S+\.(onnx|tflite))", r"\1", problem)  # the place where it was staged
    return stop_at(route, exportable, f"it exports, and {problem[: 2 * _LONGEST]}", place)


def diverged(route: Route, exportable: Exportable, verdict: Verdict) -> Stop:
    fault = verdict.first_divergence
    if fault is None:
        return stop_at(route, exportable, "it exports, and its outputs can't be checked", Place())
    place = Places(exportable).of_layer(fault.layer)
    if fault.operation and (operation := fault.operation.reference) and operation.line:
        place = Place(place.layer, operation.file, operation.line)
    problem = f"it exports, and diverges at {fault.layer}"
    if fault.cause != "unknown":
        problem += f" ({fault.cause})"
    if fault.evidence:
        problem += f": {fault.evidence[0][:_LONGEST]}"
    return stop_at(route, exportable, problem, place)


def _problem(error: BaseException) -> str:
    """Exporters wrap the error that matters in their own, which say only which of their steps failed."""
    while error.__cause__:
        error = error.__cause__
    text = _COLOURS.sub("", f"{type(error).__name__}: {str(error).strip()}")
    for pattern, words in _IN_PLAIN_WORDS.items():
        if re.search(pattern, text):
            return words
    return text.splitlines()[0].partition(" Please ")[0].removesuffix(": ")[:_LONGEST]


def _shown(file: str) -> str:
    """A result is kept in the port's record, which holds no path of this machine."""
    path = Path(file)
    if "site-packages" in path.parts:
        return Path(*path.parts[path.parts.index("site-packages") + 1 :]).as_posix()
    if path.is_relative_to(Path.cwd()):
        return path.relative_to(Path.cwd()).as_posix()
    return path.name
