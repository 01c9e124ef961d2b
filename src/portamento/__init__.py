"""Port speech and audio models between frameworks, and show that the port is the same model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from portamento.errors import PortamentoError

if TYPE_CHECKING:
    from portamento.api.convert import convert
    from portamento.api.inspect import open
    from portamento.api.load import load_model
    from portamento.api.match import match
    from portamento.api.verify import assert_same, trace, verify

__all__ = ["PortamentoError", "assert_same", "convert", "load_model", "match", "open", "trace", "verify"]

# Imported on first use, so that `portamento --help` doesn't wait for NumPy.
_HOMES = {
    "assert_same": "verify",
    "match": "match",
    "convert": "convert",
    "load_model": "load",
    "open": "inspect",
    "trace": "verify",
    "verify": "verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'portamento' has no attribute {name!r}")
    return getattr(import_module(f"portamento.api.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
