"""Settle each of a model's settings: from --set, from its files, or by an assumption that is written down."""

from collections.abc import Mapping
from typing import Any, get_origin

from pydantic import TypeAdapter, ValidationError

from portamento.errors import PortamentoError, suggest
from portamento.model.model import Assumption, LoadOptions


def typed(value: Any, kind: Any, source: str) -> Any:
    """`value`, which may be text as typed, as a `kind`. `source` names it in the message if it isn't one."""
    if isinstance(value, str):
        value = value.strip().lower()
        if get_origin(kind) is tuple:
            value = value.strip("[]()").replace(",", " ").split()
    elif isinstance(value, int) and (kind is str or get_origin(kind) is tuple):
        value = str(value) if kind is str else (value,)
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise PortamentoError(f"{source} can't be {value!r}", f"{error.errors()[0]['msg']}.") from error


def typed_choices(given: Mapping[str, Any], kinds: Mapping[str, Any], flag: str, owner: str) -> dict[str, Any]:
    """The KEY=VALUE pairs of --set or --option, checked against what `owner` takes."""
    chosen = {}
    for spelled, value in given.items():
        key = spelled.strip().lower().replace("-", "_")
        if key not in kinds:
            raise PortamentoError(
                f"{flag} {spelled} means nothing for {owner}",
                suggest(key, kinds),
                f"It takes: {', '.join(kinds)}." if kinds else f"It takes no {flag}.",
            )
        chosen[key] = typed(value, kinds[key], f"{flag} {key}")
    return chosen


class Facts:
    def __init__(
        self, kinds: Mapping[str, Any], recorded: Mapping[str, Any], load_options: LoadOptions, family: str
    ) -> None:
        self._kinds, self._recorded, self._gaps_only = kinds, recorded, load_options.gaps_only
        self._given = typed_choices(load_options.settings, kinds, "--set", f"a {family} model")
        self.assumptions: list[Assumption] = []
        self.overridden: list[str] = []

    def known(self, key: str) -> Any:
        """What the user or the files say, or None."""
        given, recorded = self._given.get(key), self._recorded.get(key)
        if recorded is not None:
            recorded = typed(recorded, self._kinds[key], f"the stored setting for {key}")
        if given is None or (recorded is not None and self._gaps_only):
            return recorded
        if recorded not in (None, given):
            self.overridden.append(f"--set {key}={show(given)} overrides the stored {show(recorded)}.")
        return given

    def settle(self, key: str, default: Any, reason: str) -> Any:
        if (value := self.known(key)) is not None:
            return value
        self.assumptions.append(Assumption(key, default, reason, f"--set {key}={show(default)}"))
        return default


def show(value: Any) -> str:
    """A value as --set takes it."""
    return ",".join(map(str, value)) if isinstance(value, (tuple, list)) else str(value).lower()
