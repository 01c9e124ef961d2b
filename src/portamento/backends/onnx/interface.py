"""Hold a file to what its consumer expects of it: its versions, its inputs and outputs, and its metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx

from portamento.backends.onnx.wiring import Declared, Wiring
from portamento.errors import first_line
from portamento.model import Divergence

ANY = None
"""A length that must be free."""

_IR_VERSIONS = {11: 6, 17: 8, 18: 8, 20: 9}  # the oldest for each opset, since old runtimes refuse a later one
_MOST_SHOWN = 3


def floats(*shape: int | None) -> Declared:
    return Declared("float32", shape)


def integers(*shape: int | None) -> Declared:
    return Declared("int64", shape)


def flags(*shape: int | None) -> Declared:
    return Declared("bool", shape)


@dataclass(frozen=True)
class Interface:
    opset: int
    inputs: Mapping[str, Declared]
    """In order, since some consumers go by position."""
    outputs: Mapping[str, Declared]
    metadata: Mapping[str, Any] = field(default_factory=dict)


def differences(owner: str, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    return [
        f"{owner} has {key} {found.get(key)}, not {value}." for key, value in wanted.items() if found.get(key) != value
    ]


def another_interface(file: str, evidence: list[str]) -> list[Divergence]:
    """A fault, if there is any evidence of one."""
    if not evidence:
        return []
    return [Divergence(file, "another interface", "Export it again.", tuple(evidence[:_MOST_SHOWN]))]


def interface_faults(file: str, wiring: Wiring, wanted: Interface) -> list[Divergence]:
    checkpoint = wiring.checkpoint
    try:
        onnx.checker.check_model(checkpoint.path)
    except onnx.checker.ValidationError as error:
        return another_interface(file, [f"{file} is not valid ONNX: {first_line(error)}"])
    settings = checkpoint.settings
    found = {
        "opset": settings["opsets"].get("ai.onnx"),
        "IR version": settings["ir_version"],
        "the inputs": list(wiring.inputs),
        "the outputs": list(wiring.outputs),
    }
    expected = {
        "opset": wanted.opset,
        "IR version": _IR_VERSIONS[wanted.opset],
        "the inputs": list(wanted.inputs),
        "the outputs": list(wanted.outputs),
    }
    evidence = differences(file, found, expected)
    evidence += differences(file, wiring.inputs | wiring.outputs, {**wanted.inputs, **wanted.outputs})
    evidence += differences(file, settings, {key: str(value) for key, value in wanted.metadata.items()})
    return another_interface(file, evidence)
