"""The names that an exported file gives its inputs and outputs."""

import re
from collections.abc import Iterable, Mapping


def _identifier(name: str, prefix: str) -> str:
    spelled = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"{prefix}_{spelled}" if spelled[:1].isdigit() else spelled


def input_names(own_names: Mapping[str, str]) -> dict[str, str]:
    """As `forward` names them. An item of a tuple `state` is `state_0`."""
    return {name: _identifier(own, "input") for name, own in own_names.items()}


def output_names(outputs: Iterable[str], inputs: Iterable[str]) -> dict[str, str]:
    taken, names = set(inputs), {}
    for output in outputs:
        name = _identifier(output, "output")
        while name in taken:
            name += "_out"
        taken.add(name)
        names[output] = name
    return names
