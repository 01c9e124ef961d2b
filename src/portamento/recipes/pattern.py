"""Patterns over whole tensor names.

`{n}` stands for one part between dots, `{path*}` for one or more, `{proj:q|k|v}` for one of those words,
and a bare `*` for any text that the rule doesn't need again. `{{`, `}}` and `{*}` are a brace or a star itself.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property

_FIELD = re.compile(r"\{([A-Za-z_]\w*)(\*|:[^{}]+)?\}|\*|\{\{|\}\}|\{\*\}")
_ESCAPES = {"{": "{{", "}": "}}", "*": "{*}"}
_ESCAPED = {written: meant for meant, written in _ESCAPES.items()}
_MOST_OPEN_ENDED = 4  # matching time grows as the name's length to this power

Piece = tuple[str, ...] | None
"""The texts that a stretch of a pattern may be, or None if they can't be listed."""


class Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        self.fields: dict[str, str] = {}
        """Each placeholder's name, and what follows the name inside its braces."""
        self.wild = False
        self.pieces: list[Piece] = []
        self._source = "".join(self._parse())
        if sum(found[0] == "*" or found[2] == "*" for found in _FIELD.finditer(text)) > _MOST_OPEN_ENDED:
            raise ValueError(f"{text} has more than {_MOST_OPEN_ENDED} stars")

    def _parse(self) -> Iterator[str]:
        start = 0
        for found in _FIELD.finditer(self.text):
            yield self._plain(self.text[start : found.start()])
            yield self._field(found)
            start = found.end()
        yield self._plain(self.text[start:])

    def _plain(self, part: str) -> str:
        if "{" in part or "}" in part:
            raise ValueError(f"{self.text} has a brace that is not a placeholder such as {{n}} or {{path*}}")
        return self._one_of(part)

    def _one_of(self, *texts: str) -> str:
        self.pieces.append(texts)
        return "|".join(map(re.escape, texts))

    def _field(self, found: re.Match[str]) -> str:
        if found[0] in _ESCAPED:
            return self._one_of(_ESCAPED[found[0]])
        name, kind = found[1], found[2] or ""
        if name and not name.isidentifier():
            raise ValueError(f"{self.text} has a placeholder whose name is not a word")
        if kind.startswith(":") and name not in self.fields:
            self.fields[name] = kind
            return f"(?P<{name}>{self._one_of(*kind[1:].split('|'))})"
        self.pieces.append(None)
        if name is None:
            self.wild = True
            return ".*"
        if name in self.fields:
            return f"(?P={name})"
        self.fields[name] = kind
        return f"(?P<{name}>{'.+' if kind else '[^.]+'})"

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        """Compiling costs a thousand matches, and most patterns are only ever filled."""
        return re.compile(self._source, re.DOTALL)

    def match(self, name: str) -> dict[str, str] | None:
        if not self.fields and not self.wild:
            return {} if name == self.fill({}) else None
        found = self._regex.fullmatch(name)
        return found.groupdict() if found else None

    def fill(self, values: Mapping[str, str]) -> str:
        return _FIELD.sub(lambda found: values[found[1]] if found[1] else _ESCAPED.get(found[0], "*"), self.text)

    def typed_like(self, other: "Pattern") -> str:
        """This pattern's text with each placeholder as `other` declares it, for reading a rule backwards."""
        return _FIELD.sub(lambda f: f"{{{f[1]}{other.fields[f[1]]}}}" if f[1] else f[0], self.text)


def escape(name: str) -> str:
    """The pattern that matches this name and no other."""
    return name.translate(str.maketrans(_ESCAPES))
