"""Between the nested arguments and results of a live model, and flat named arrays."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from types import MemberDescriptorType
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


def replaced(value: Any, old: Any, new: Any) -> Any:
    """With `new` wherever `leaves` finds `old`. What holds it is copied, since the model may keep that."""
    if value is old:
        return new
    if not any(leaf is old for _, leaf in leaves(value)):
        return value
    if isinstance(value, (tuple, list)):
        items = [replaced(item, old, new) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    twin = copy.copy(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            twin[key] = replaced(item, old, new)
    else:
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, replaced(getattr(value, field.name), old, new))
    return twin


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds, in its dict and in its slots."""
    found = dict(getattr(value, "__dict__", {}))
    for name, slot in slots(type(value)).items():
        with suppress(AttributeError):  # it was never set
            found[name] = slot.__get__(value)
    return found


def slots(kind: type) -> dict[str, MemberDescriptorType]:
    declaring = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    members = (item for base in declaring for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


def library_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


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


def _by_name(signature_of: Callable[..., Any], arguments: Any) -> bool:
    try:
        inspect.signature(signature_of).bind(**arguments)
    except (TypeError, ValueError):
        return False
    return True


def call_with(function: Callable[..., Any], signature_of: Callable[..., Any], flat: Mapping[str, Any]) -> Any:
    """Pass by name where the model knows the names, and in order where it doesn't."""
    arguments = _nest(flat)
    if isinstance(arguments, tuple):
        return function(*arguments)
    if _by_name(signature_of, arguments):
        return function(**arguments)
    return function(*arguments.values())


def parameter_names(signature_of: Callable[..., Any], flat: Collection[str]) -> dict[str, str]:
    """For each flat name, the parameter that `call_with` passes it to, and then its path inside that."""
    heads = list(dict.fromkeys(name.partition(".")[0] for name in flat))
    parameters = []
    if all(head.isdigit() for head in heads):
        heads.sort(key=int)
    elif _by_name(signature_of, dict.fromkeys(heads)):
        heads = []
    with suppress(TypeError, ValueError):
        declared = inspect.signature(signature_of).parameters.values()
        parameters = [one.name for one in declared if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    renamed = dict(zip(heads, parameters, strict=False))
    parts = {name: name.partition(".") for name in flat}
    return {name: renamed.get(head, head) + dot + rest for name, (head, dot, rest) in parts.items()}
