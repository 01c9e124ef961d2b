"""Say in a line what stopped a route, and at which layer and line of the model."""

from portamento.backends.export import Exportable, Route
from portamento.conversion.exported import Stop
from portamento.errors import first_line
from portamento.verification.verdict import Verdict


def raised(route: Route, exportable: Exportable, error: Exception) -> Stop:
    return Stop(route.name, [axis.name for axis in exportable.axes], first_line(error))


def diverged(route: Route, exportable: Exportable, verdict: Verdict) -> Stop:
    fault = verdict.first_divergence
    problem = f"it exports, and is wrong: {fault.cause}" if fault else "it exports, and nothing could be checked"
    return Stop(route.name, [axis.name for axis in exportable.axes], problem, fault.layer if fault else "")
