"""Sort a library's settings by what they do to a result, so that one which we don't know is seen."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from portamento.errors import some
from portamento.model import Stated
from portamento.model.model import Use


@cache
def _inert(groups: tuple[str, ...]) -> re.Pattern[str]:
    listed = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text("utf-8"))
    return re.compile("|".join(word for group in groups for word in listed[group].split()))


def classify(
    file: str,
    settings: Mapping[str, Any],
    read: Collection[str],
    inert: tuple[str, ...],
    surrounding: Collection[str] = (),
    under: str = "",
) -> list[Stated]:
    """`inert` names groups of keys.yaml, and `under` is the path to `settings` inside the file, with its last dot."""

    def use(key: str) -> Use:
        if key in read:
            return "read"
        if key in surrounding:
            return "surrounding"
        return "inert" if _inert(inert).fullmatch(key) else "unknown"

    return [Stated(file, f"{under}{key}", value, use(str(key))) for key, value in settings.items() if value is not None]


def unknown_notes(stated: Iterable[Stated]) -> list[str]:
    by_file: dict[str, list[str]] = {}
    for one in stated:
        if one.use == "unknown":
            by_file.setdefault(one.file, []).append(one.key)
    return [
        f"{file} has settings that Portamento doesn't know: {some(keys, 20)}. If the model's own code acts on them, "
        "its results differ from those here."
        for file, keys in by_file.items()
    ]
