"""One section of a config, every key of which is followed, known to change nothing, or refused by name."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from portamento.errors import PortamentoError
from portamento.model import Stated
from portamento.model.model import Use

_REQUIRED: Any = object()
_WEIGHTS_ALONE = "Its weights can still be inspected, and converted to a container such as safetensors."


class NotImplementedHere(PortamentoError):
    """A sound model, with a setting that the family's networks lack."""


class Section:
    def __init__(self, file: str, values: Any, path: str = "") -> None:
        self._file = file
        self._path = path
        if not isinstance(values, Mapping):
            raise PortamentoError(f"{file} has no section {path.rstrip('.')}", "Use the config of this model.")
        self._values = values
        self._uses: dict[str, Use] = {}
        self._sections: dict[str, Section] = {}

    def has(self, key: str) -> bool:
        return self._values.get(key) is not None

    def is_on(self, key: str) -> bool:
        return bool(self._values.get(key))

    def section(self, key: str, optional: bool = False) -> "Section":
        if key not in self._sections:
            values = {} if optional and not self.has(key) else self._values.get(key)
            self._sections[key] = Section(self._file, values, f"{self._path}{key}.")
        return self._sections[key]

    def read(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        self._uses[key] = "read"
        if key not in self._values:
            if default is _REQUIRED:
                raise PortamentoError(f"{self._file} lacks {self._path}{key}", "Use the config of this model.")
            return default
        try:
            return TypeAdapter(kind).validate_python(self._values[key])
        except ValidationError as error:
            raise self.wrong(key, error.errors()[0]["msg"]) from error

    def only(self, key: str, allowed: Collection[Any], what: str) -> Any:
        """The first of `allowed` is its default. `what` is what any other value would be."""
        self._uses[key] = "read"
        value = self._values.get(key, next(iter(allowed)))
        if value not in allowed:
            raise self.unimplemented(key, what)
        return next(one for one in allowed if one == value)

    def mark(self, use: Use, *keys: str) -> None:
        self._uses |= dict.fromkeys(keys, use)

    def refuse_the_rest(self) -> None:
        for key in self._values:
            if key not in self._uses and key not in self._sections:
                raise self.unimplemented(key, "that setting")

    def _is(self, key: str) -> str:
        return f"{self._path}{key} is {str(self._values.get(key))[:80]} in {self._file}"

    def unimplemented(self, key: str, what: str) -> PortamentoError:
        return NotImplementedHere(f"{self._is(key)}, and Portamento doesn't implement {what}", _WEIGHTS_ALONE)

    def wrong(self, key: str, why: str) -> PortamentoError:
        return PortamentoError(f"{self._is(key)}, which can't be", f"{why}.")

    def stated(self, file: str) -> Iterator[Stated]:
        for key, value in self._values.items():
            if key in self._sections:
                yield from self._sections[key].stated(file)
            else:
                yield Stated(file, f"{self._path}{key}", value, self._uses.get(key, "unknown"))
