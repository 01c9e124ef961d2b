"""The names that an exported file gives its inputs and outputs."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from portamento.model import Arrays, Runner


def _identifier(name: str, prefix: str) -> str:
    spelled = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"{prefix}_{spelled}" if spelled[:1].isdigit() else spelled


def input_names(own_names: Mapping[str, str]) -> dict[str, str]:
    """As `forward` names them. An item of a tuple `state` is `state_0`."""
    return {name: _identifier(own, "input") for name, own in own_names.items()}


def output_names(outputs: Iterable[str], inputs: Iterable[str], wanted: Mapping[str, str]) -> dict[str, str]:
    taken, names = set(inputs), {}
    for output in outputs:
        name = _identifier(wanted.get(output, output), "output")
        while name in taken:
            name += "_out"
        taken.add(name)
        names[output] = name
    return names


@dataclass(frozen=True)
class Names:
    """The file's name for each of the inputs and outputs that the reference's runner knows."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


def names_for(reference: Runner, example: Arrays, wanted: Mapping[str, str]) -> Names:
    """`wanted` are the names of some outputs. A library's auxiliary ones get none, and are left out."""
    results = reference.run(example)
    inputs = input_names(reference.input_names(example))
    outputs = [name for name in results if name not in reference.auxiliary]
    return Names(inputs, output_names(outputs, inputs.values(), wanted))
