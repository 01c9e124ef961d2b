"""Hear each of a Flax model's operations.

With jit off, compiled functions, scans and conds run as plain Python, on values that can be read. Under `vmap` the
steps are JAX's primitives, on whole batches. What is traced all the same, such as a `remat`, is one step.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from flax import nnx

from portamento.backends.listening import listening
from portamento.backends.recorder import Recorder
from portamento.backends.structure import leaves

_PACKAGES = tuple(f"jax._src.{name}." for name in ("numpy", "nn", "lax", "scipy", "image", "random"))
_CALLING_BACK = ("jax._src.lax.control_flow.", "jax._src.numpy.vectorize.")
_PRIMITIVE = "Primitive.bind"
_AT = "_IndexUpdateRef."
"""The methods of `x.at[index]`."""
_AS_WRITTEN = {
    "rewriting_take": "getitem",
    "multiply": "mul",
    "subtract": "sub",
    "true_divide": "div",
    "negative": "neg",
    "power": "pow",
    "conv_general_dilated": "conv",
    "remat2": "remat",
}
_NOT_ARITHMETIC = ("precision", "out_sharding", "indices_are_sorted", "unique_indices", "normalize_indices")


def _is_operation(module: str, name: str) -> bool:
    if module == "jax._src.core":
        return name == _PRIMITIVE  # for what no public function accounts for
    if not f"{module}.".startswith(_PACKAGES) or f"{module}.".startswith(_CALLING_BACK):
        return False
    return name.removeprefix(_AT).isidentifier() and not name.removeprefix(_AT).startswith("_")


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return [_plain(item) for item in value]
    return value.get_value() if isinstance(value, nnx.Variable) else value


def _describe(name: str, given: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    owner = given.pop("self", None)
    arguments = {key: _plain(value) for key, value in given.items() if key not in _NOT_ARITHMETIC}
    if name == "bind":
        name = owner.name
        # Its other parameters are whole programs.
        arguments = {key: value for key, value in arguments.items() if isinstance(value, (list, int, float, str))}
    elif owner is not None:
        name, arguments = f"at.{name}", {"array": owner.array, "index": _plain(owner.index)} | arguments
    inside = [leaf for _, leaf in leaves(arguments)]
    if name.startswith("custom_") or any(isinstance(one, jax.core.Tracer) or inspect.isfunction(one) for one in inside):
        return None
    return _AS_WRITTEN.get(name, name), arguments


@contextmanager
def taping(recorder: Recorder) -> Iterator[None]:
    with jax.disable_jit(), listening(recorder, _is_operation, _describe):
        yield
