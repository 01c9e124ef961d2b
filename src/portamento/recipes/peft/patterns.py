"""Which modules a config targets, and the rank and the alpha that it gives each, by PEFT's rules."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from portamento.errors import PortamentoError
from portamento.recipes.peft.config import AdapterConfig

T = TypeVar("T")

_MOST_SECONDS = 10
_MATCHER = """
import json, re, sys
names, lists = json.load(sys.stdin)
def first(patterns, name):
    return next(([n, hit.groupdict()] for n, one in enumerate(patterns) if (hit := one.match(name))), None)
lists = [list(map(re.compile, patterns)) for patterns in lists]
json.dump([[first(patterns, name) for patterns in lists] for name in names], sys.stdout)
"""

_Hit = tuple[int, dict[str, str]] | None
"""The place in its list of the first pattern that matches, and that one's named groups."""


@dataclass(frozen=True)
class LayerChoice:
    targeted: bool
    rank: int
    alpha: float


def _first_hits(names: Sequence[str], lists: Sequence[Sequence[str]], path: Path) -> list[list[_Hit]]:
    """By name, and then by list. A pattern can be made to run for ever, and only a process can be stopped."""
    advice = "Mend its target_modules, exclude_modules, layers_pattern, rank_pattern or alpha_pattern."
    try:
        run = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _MATCHER],
            input=json.dumps([names, lists]),
            capture_output=True,
            text=True,
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise PortamentoError(f"{path} has a pattern that takes over {_MOST_SECONDS} s to match", advice) from None
    if run.returncode:
        cause = run.stderr.strip().rpartition("\n")[2][:200]
        raise PortamentoError(f"{path} has a pattern that is not a regular expression ({cause})", advice)
    return list(json.loads(run.stdout))


def _whole(setting: str | list[str]) -> list[str]:
    """One text is a pattern for the whole name. Flags such as (?i) have to stay at its start."""
    if not isinstance(setting, str) or not setting:
        return []
    flags = re.match(r"(\(\?[a-zA-Z]+\))*", setting)[0]  # type: ignore[index]
    return [rf"{flags}(?:{setting.removeprefix(flags)})\Z"]


def _is_listed(name: str, setting: str | list[str]) -> bool:
    return isinstance(setting, list) and any(f".{name}".endswith(f".{ending}") for ending in setting)


def _as_list(setting: T | list[T]) -> list[T]:
    return setting if isinstance(setting, list) else [setting]


def choices(config: AdapterConfig, modules: Sequence[str], path: Path) -> dict[str, LayerChoice]:
    holders = _as_list(config.layers_pattern or r"[^.]*")
    lists = [
        _whole(config.target_modules),
        _whole(config.exclude_modules),
        [rf"(?:^|.*?\.){holder}\.(?P<layer>\d+)\." for holder in holders],
        [rf"(.*\.)?({key})$" for key in config.rank_pattern],
        [rf"(.*\.)?({key})$" for key in config.alpha_pattern],
    ]
    layers = _as_list(config.layers_to_transform)
    ranks, alphas = list(config.rank_pattern.values()), list(config.alpha_pattern.values())
    found = {}
    for name, (target, excluded, layer, rank, alpha) in zip(modules, _first_hits(modules, lists, path), strict=True):
        if isinstance(config.target_modules, str):
            targeted = target is not None
        else:
            in_its_layers = not layers or (layer is not None and int(layer[1]["layer"] or -1) in layers)
            targeted = name in config.target_modules or (_is_listed(name, config.target_modules) and in_its_layers)
        if excluded or _is_listed(name, config.exclude_modules) or config.saves(name):
            targeted = False
        # A key that isn't a pattern for its own name, as with brackets in it, still counts as that name.
        found[name] = LayerChoice(
            targeted,
            ranks[rank[0]] if rank else config.rank_pattern.get(name, config.r),
            alphas[alpha[0]] if alpha else config.alpha_pattern.get(name, config.lora_alpha),
        )
    return found
