"""Compile small programs without optimising them.

A check runs each program a few times at most, and JAX compiles one for every operation on every shape.
Optimising takes three quarters of that time, and pays only on large arrays. The arithmetic is the same.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import jax
from jax._src import compiler  # eager operations take no compiler options by any public way

from portamento.backends.patches import patched

_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
_SMALL_VALUES = 2**16  # for the average operation; at four times this, one slower run costs more than is saved
_SHAPE = re.compile(r"tensor<((?:\d+x)*)")

# JAX caches by this too, so the caller's own calls never get unoptimised code.
_QUICK = jax.make_user_context(False)
_compile = compiler.compile_or_get_cached


@cache
def _knows_the_options() -> bool:
    """XLA's options come and go between releases, and an unknown one must not pass for a fault of the model."""
    with suppress(jax.errors.JaxRuntimeError):
        jax.jit(lambda: 0).lower().compile(_UNOPTIMISED)
        return True
    return False


def _is_small(program: Any) -> bool:
    lines = program.operation.get_asm(large_elements_limit=1).splitlines()
    shapes = [_SHAPE.findall(line) for line in lines if " = stablehlo." in line]
    largest = [max(math.prod(map(int, shape.split("x")[:-1])) for shape in line) for line in shapes if line]
    return sum(largest) <= _SMALL_VALUES * len(largest)


def _compile_quickly(backend: Any, program: Any, devices: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
    if _QUICK.value and backend.platform == "cpu" and _is_small(program):
        options.env_option_overrides = list((_UNOPTIMISED | dict(options.env_option_overrides)).items())
    return _compile(backend, program, devices, options, *args, **kwargs)


@contextmanager
def compiling_quickly() -> Iterator[None]:
    """For this thread."""
    with _QUICK(_knows_the_options()), patched(compiler, {"compile_or_get_cached": _compile_quickly}):
        yield
