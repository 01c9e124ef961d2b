"""From a torch module to a Core ML package, in float32."""

import logging
from unittest.mock import patch

from portamento import extras
from portamento.backends.export import Route


def routes() -> list[Route]:
    # On import it warns of each part of Apple's runtime that is absent, and of every newer library.
    with patch.object(logging.getLogger("coremltools"), "disabled", True):
        extras.require("coremltools", "exporting to Core ML")
    from portamento.backends.coreml import from_program, from_trace

    return [Route(route.NAME, route.write) for route in (from_program, from_trace)]
