"""A node's attributes and the names of its inputs, with what its operator's schema adds to them."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, helper

Opsets = Mapping[str, int]

_NUMBERS = (AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.FLOATS, AttributeProto.INTS)
_PLAIN = (*_NUMBERS, AttributeProto.STRING, AttributeProto.STRINGS)
_ABOUT_TYPES = ("to", "dtype", "stash_type", "saturate", "round_mode")


def _schema(node: Any, opsets: Opsets) -> Any:
    """None for an operator that is not the standard's."""
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
    except onnx.defs.SchemaError:
        return None


def _declared(node: Any, opsets: Opsets) -> Mapping[str, Any]:
    schema = _schema(node, opsets)
    return schema.attributes if schema else {}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def attributes_of(node: Any, opsets: Opsets) -> dict[str, Any]:
    """Its numbers and texts, and the defaults of those that it leaves out."""
    found = {name: one.default_value for name, one in _declared(node, opsets).items()}
    found |= {one.name: one for one in node.attribute}
    return {name: _decoded(helper.get_attribute_value(one)) for name, one in found.items() if one.type in _PLAIN}


def input_names(node: Any, opsets: Opsets) -> list[str]:
    """Positions stand in for names that the schema doesn't have."""
    schema = _schema(node, opsets)
    names = [one.name for one in schema.inputs] if schema else []
    return [names[place] if place < len(names) else str(place) for place in range(len(node.input))]


def settings_of(nodes: Sequence[Any], opsets: Opsets) -> dict[str, Any]:
    """A layer's. One on which its nodes differ is left out, since a new value would go to all of them."""
    each = [attributes_of(node, opsets) for node in nodes]
    merged = {name: value for own in each for name, value in own.items() if name not in _ABOUT_TYPES}
    return {name: value for name, value in merged.items() if all(own.get(name, value) == value for own in each)}


def shared_out(nodes: Sequence[Any], changes: Mapping[str, Any], opsets: Opsets) -> list[dict[str, Any]]:
    """Each node's part of a layer's new settings. One that no node has goes to those that could have it."""
    each = [attributes_of(node, opsets) for node in nodes]
    absent = {name for name in changes if not any(name in own for own in each)}
    return [
        {name: value for name, value in changes.items() if name in own or name in absent & set(_declared(node, opsets))}
        for node, own in zip(nodes, each, strict=True)
    ]


def set_attributes(node: Any, changes: Mapping[str, Any], opsets: Opsets) -> None:
    kinds = {name: int(one.type) for name, one in _declared(node, opsets).items()}
    kinds |= {one.name: one.type for one in node.attribute}
    kept = [one for one in node.attribute if one.name not in changes]
    for name, value in changes.items():
        typed = float(value) if kinds[name] == AttributeProto.FLOAT else value
        kept.append(helper.make_attribute(name, typed, attr_type=kinds[name]))
    node.ClearField("attribute")
    node.attribute.extend(kept)
