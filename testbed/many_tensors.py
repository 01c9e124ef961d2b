"""Checkpoints of thousands of like tensors, with the recipes between them."""

import random
import string
from pathlib import Path

PARTS = ("attention.weight", "attention.bias", "norm.weight", "norm.bias", "up.weight")


def word(seed: int) -> str:
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=9))


def regular(n: int, stem: str = "encoder.layers") -> str:
    return f"{stem}.{n // len(PARTS)}.{PARTS[n % len(PARTS)]}"


def irregular(n: int) -> str:
    return f"{word(2 * n)}.{word(2 * n + 1)}.weight"


RULES = {
    "recipe, literal rules": lambda n: {"from": f"net.{word(n)}.0.weight", "to": f"t{n}"},
    "recipe, placeholders": lambda n: {"from": f"{{top}}.{word(n)}.{{n}}.{{end:weight|bias}}", "to": f"t{n}.{{n}}"},
    "recipe, wildcards": lambda n: {"keep": f"*{word(n)}*"},
}
NAMES = {
    "regular names": (regular, lambda n: regular(n, "blocks")),
    "irregular names": (irregular, lambda n: irregular(n + 10**6)),
    "a prefix for each name": (irregular, lambda n: f"{word(n + 10**7)}.{irregular(n)}"),
}
MATCHES = {
    **{f"match, {names}": (names, "random") for names in NAMES},
    **{f"match, {names}, equal values": (names, "equal") for names in ("regular names", "irregular names")},
    **{f"match, {values}": ("regular names", values) for values in ("packed", "packed zeros", "weight norm")},
}


def make(case: str, count: str, folder: str) -> None:
    """Every tensor has one shape, so that no shape tells two apart."""
    import numpy as np
    import yaml
    from safetensors.numpy import save_file

    draws, a, b = np.random.default_rng(0), {}, {}
    for n in range(int(count)):
        values = draws.standard_normal((6, 4), np.float32)
        if case in RULES:
            a[f"net.{word(n)}.0.weight"] = values
            continue
        names, kind = MATCHES[case]
        source, target = (name(n) for name in NAMES[names])
        values = np.zeros_like(values) if kind in ("equal", "packed zeros") else values
        if kind == "weight norm":
            a |= {f"{source}.weight_g": np.linalg.norm(values, axis=1, keepdims=True), f"{source}.weight_v": values}
        else:
            a[source] = values
        if kind.startswith("packed"):
            b |= {f"{target}.{letter}": part for letter, part in zip("qkv", np.split(values, 3), strict=True)}
        else:
            b[target] = values.T.copy()
    save_file(a, f"{folder}/a.safetensors")
    save_file(b, f"{folder}/b.safetensors")
    if case in RULES:
        rules = list(map(RULES[case], range(int(count))))
        Path(folder, "recipe.yaml").write_text(yaml.safe_dump({"version": 1, "rules": rules}))
