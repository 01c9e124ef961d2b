"""The changes that can be made to a port's files. `file` is a path inside the port's folder."""

import json
from dataclasses import dataclass
from typing import Any

from portamento.errors import some
from portamento.tensors import Array
from portamento.verification.verdict import Change

ABSENT = object()
"""In place of a setting's value: the file doesn't have its key."""

_MOST_CHARACTERS = 60


class Unwritable(Exception):
    """Why the port's files have no place for a mend."""


@dataclass(frozen=True, eq=False)
class NewValues:
    file: str
    name: str
    """As the file has it."""
    values: Array
    """In the stored shape and dtype."""
    readers: tuple[str, ...] = ()
    """In a graph: the nodes that get these values, if the tensor's other readers keep theirs."""

    def described(self) -> Change:
        how = f"set to {self.values.item():.7g}" if self.values.size == 1 else "given other values"
        return Change(self.file, self.name, f"{how}, in a copy for {some(self.readers)}" if self.readers else how)


@dataclass(frozen=True, eq=False)
class NewAttribute:
    file: str
    output: str
    """The node's first."""
    name: str
    value: Any

    def described(self) -> Change:
        return Change(self.file, f"{self.name} of {self.output}", f"set to {_shown(self.value)}")


@dataclass(frozen=True, eq=False)
class NewSetting:
    file: str
    keys: tuple[str, ...]
    """From the outermost."""
    old: Any
    value: Any

    def described(self) -> Change:
        how = "removed" if self.value is ABSENT else f"set to {_shown(self.value)}"
        return Change(self.file, ".".join(self.keys), how if self.old is ABSENT else f"{how}, from {_shown(self.old)}")


@dataclass(frozen=True, eq=False)
class NewFile:
    file: str
    data: bytes

    def described(self) -> Change:
        return Change(self.file, "", "taken from the reference")


Edit = NewValues | NewAttribute | NewSetting | NewFile
Remedy = tuple[Edit, ...]
"""Edits that are kept or dropped together."""


def _shown(value: Any) -> str:
    text = f"{value:.7g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
