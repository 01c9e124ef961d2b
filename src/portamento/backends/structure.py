"""Between the nested arguments and results of a live model, and flat named arrays."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Everything inside tuples, lists, dicts and dataclasses, named by its path."""
    if isinstance(value, Mapping):
        children: Any = value.items()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, (tuple, list)):
        children = zip(value._fields, value, strict=True) if hasattr(value, "_fields") else enumerate(value)
    else:
        yield name, value
        return
    for key, child in children:
        yield from leaves(child, f"{name}.{key}" if name else str(key))


def _nest(flat: Mapping[str, Any]) -> Any:
    if "" in flat:
        return flat[""]
    groups: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        head, _, rest = name.partition(".")
        groups.setdefault(head, {})[rest] = value
    if all(key.isdigit() for key in groups):
        return tuple(_nest(groups[key]) for key in sorted(groups, key=int))
    return {key: _nest(group) for key, group in groups.items()}


def call_with(function: Callable[..., Any], signature_of: Callable[..., Any], flat: Mapping[str, Any]) -> Any:
    """Pass by name where the model knows the names, and in order where it doesn't."""
    arguments = _nest(flat)
    if isinstance(arguments, tuple):
        return function(*arguments)
    try:
        inspect.signature(signature_of).bind(**arguments)
    except (TypeError, ValueError):
        return function(*arguments.values())
    return function(**arguments)
