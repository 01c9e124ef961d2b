"""From a torch module to a Core ML package, in float32."""

from portamento import extras
from portamento.backends.export import Route


def routes() -> list[Route]:
    extras.require("coremltools", "exporting to Core ML")
    from portamento.backends.coreml import from_program, from_trace

    return [Route(route.NAME, route.write) for route in (from_program, from_trace)]
