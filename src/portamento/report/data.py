"""Results as plain data, for --json and portamento.json."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any


def as_data(value: Any) -> Any:
    """Fields that start with an underscore, or are marked `hidden`, are left out. NaN and infinity become null."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        shown = (field for field in dataclasses.fields(value) if not field.metadata.get("hidden"))
        names = [field.name for field in shown if not field.name.startswith("_")]
        return {name: as_data(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {str(key): as_data(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_data(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, PurePath) else value
