"""What a tensor's name says about it, in any framework."""

import re
from difflib import SequenceMatcher

_PARTS = {
    "weight": ("weight", "kernel", "scale", "embedding", "gamma", "w"),
    "bias": ("bias", "beta", "b"),
    "mean": ("running_mean", "_mean", "mean"),
    "variance": ("running_var", "_variance", "var"),
}
WEIGHT_NORM = (("weight_g", "weight_v"), ("parametrizations.weight.original0", "parametrizations.weight.original1"))
SAME_NUMBERS = 1.5
"""What the same layer numbers add to a resemblance. Names with other numbers reach this at most."""


def part_of(name: str) -> str:
    """The tensor's job in its layer."""
    leaf = name.rpartition(".")[2]
    return next((part for part, spellings in _PARTS.items() if leaf in spellings), leaf)


def numbers_in(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"(?<![a-z])\d+", name))


def layer_end(name: str) -> str:
    """The last word of the path of the tensor's layer."""
    return name.rpartition(".")[0].rpartition(".")[2]


def resemblance(a: str, b: str) -> float:
    """From 0 to 4: the same layer numbers, the same job, and like words."""
    same_numbers = numbers_in(a) == numbers_in(b)
    words = SequenceMatcher(None, a.rpartition(".")[0], b.rpartition(".")[0]).ratio() if same_numbers else 0.0
    return SAME_NUMBERS * same_numbers + (part_of(a) == part_of(b)) + words + 0.5 * (layer_end(a) == layer_end(b))


def packing_place(name: str) -> int:
    """0, 1 or 2 for a query, key or value projection, and 3 for anything else."""
    found = re.search(r"(?:^|[._])(?:w_?)?(q|k|v)(?:uery|ey|alue)?(?:[._]|$)", name.lower())
    return "qkv".index(found[1]) if found else 3
