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


def part_of(name: str) -> str:
    """The tensor's job in its layer."""
    leaf = name.rpartition(".")[2]
    return next((part for part, spellings in _PARTS.items() if leaf in spellings), leaf)


def resemblance(a: str, b: str) -> float:
    """From 0 to 4: the same layer numbers, the same job, and like words."""
    numbers = [re.findall(r"(?<![a-z])\d+", name) for name in (a, b)]
    layers = [name.rpartition(".")[0] for name in (a, b)]
    words = SequenceMatcher(None, layers[0], layers[1]).ratio() if numbers[0] == numbers[1] else 0.0
    same_end = layers[0].rpartition(".")[2] == layers[1].rpartition(".")[2]
    return 1.5 * (numbers[0] == numbers[1]) + (part_of(a) == part_of(b)) + words + 0.5 * same_end


def packing_place(name: str) -> int:
    """0, 1 or 2 for a query, key or value projection, and 3 for anything else."""
    found = re.search(r"(?:^|[._])(?:w_?)?(q|k|v)(?:uery|ey|alue)?(?:[._]|$)", name.lower())
    return "qkv".index(found[1]) if found else 3
