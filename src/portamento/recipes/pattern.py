"""Patterns over whole tensor names.

`{n}` stands for one part between dots, `{path*}` for one or more, `{proj:q|k|v}` for one of those words,
and a bare `*` for any text that the rule doesn't need again.
"""

import re
from collections.abc import Mapping

_FIELD = re.compile(r"\{([A-Za-z_]\w*)(\*|:[^{}]+)?\}|\*|\{\{|\}\}")
_MOST_OPEN_ENDED = 4  # matching time grows as the name's length to this power


class Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        self.fields: dict[str, str] = {}
        """Each placeholder's name, and what follows the name inside its braces."""
        self.wild = False
        regex, start = "", 0
        for found in _FIELD.finditer(text):
            regex += self._literal(text[start : found.start()]) + self._field(found)
            start = found.end()
        if text.count("*") > _MOST_OPEN_ENDED:
            raise ValueError(f"{text} has more than {_MOST_OPEN_ENDED} stars")
        self._regex = re.compile(regex + self._literal(text[start:]), re.DOTALL)

    def _literal(self, part: str) -> str:
        if "{" in part or "}" in part:
            raise ValueError(f"{self.text} has a brace that is not a placeholder such as {{n}} or {{path*}}")
        return re.escape(part)

    def _field(self, found: re.Match[str]) -> str:
        name, kind = found[1], found[2] or ""
        if name is None:
            self.wild |= found[0] == "*"
            return ".*" if found[0] == "*" else re.escape(found[0][0])
        if name in self.fields:
            return f"(?P={name})"
        self.fields[name] = kind
        body = "|".join(map(re.escape, kind[1:].split("|"))) if kind.startswith(":") else ".+" if kind else "[^.]+"
        return f"(?P<{name}>{body})"

    def match(self, name: str) -> dict[str, str] | None:
        found = self._regex.fullmatch(name)
        return found.groupdict() if found else None

    def fill(self, values: Mapping[str, str]) -> str:
        return _FIELD.sub(lambda found: values[found[1]] if found[1] else found[0][0], self.text)

    def typed_like(self, other: "Pattern") -> str:
        """This pattern's text with each placeholder as `other` declares it, for reading a rule backwards."""
        return _FIELD.sub(lambda f: f"{{{f[1]}{other.fields[f[1]]}}}" if f[1] else f[0], self.text)


def escape(name: str) -> str:
    return name.replace("{", "{{").replace("}", "}}")
