"""Right and wrong ports that a model wrote from the rules of a verdict, without seeing or running the verifier.

`PORTS` maps a name to a function that builds one. The names of the right ports begin with `right_`.
"""

from collections.abc import Callable

from . import folders, frameworks, graphs, lossy, outputs, probes, rewrites, sequences
from .port import Port

__all__ = ["PORTS", "Port"]

PORTS: dict[str, Callable[[], Port]] = {
    build.__name__: build
    for subject in (outputs, sequences, probes, rewrites, folders, graphs, frameworks, lossy)
    for build in subject.CASES
}
