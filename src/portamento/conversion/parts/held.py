"""For a family that doesn't say which files it read: find those whose contents the model has."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from portamento.conversion.parts.kinds import Kind, is_file, kind_of
from portamento.errors import PortamentoError
from portamento.formats.text import read_settings
from portamento.model import LoadOptions, Model
from portamento.speech.vocabularies import read_tokens
from portamento.targets.target import Bundle

_MOST_BYTES = 4 * 2**20
_MOST_DEPTH = 3


def files_held(model: Model, bundle: Bundle, load_options: LoadOptions) -> list[Path]:
    folder = model.checkpoint.path.parent
    settings = [value for value in vars(model.config).values() if isinstance(value, Mapping) and value]
    named = [path for one in settings for text in _texts(one) for path in _endings(folder, text)]
    candidates = [path for path in dict.fromkeys([*sorted(folder.glob("*")), *named]) if _is_small_file(path)]
    held = [path for path in (load_options.config, load_options.vocab) if path]
    if not load_options.config:
        held += _config_among(candidates, settings)
    held += [path for path in candidates if path.suffix == ".txt" and _has_the_labels(path, model)]
    if any("cmvn" in name for name in bundle.plan.tensors):
        statistics = [path for path in candidates if kind_of(path) is Kind.CMVN]
        held += [path for path in statistics if path in named or len(statistics) == 1]
    return held


def _is_small_file(path: Path) -> bool:
    return is_file(path) and path.stat().st_size <= _MOST_BYTES


def _texts(value: Any) -> list[str]:
    if isinstance(value, (Mapping, list)):
        return [text for item in (value.values() if isinstance(value, Mapping) else value) for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def _endings(folder: Path, text: str) -> list[Path]:
    """A path in a config is from the machine that trained the model, so only its ending can be here."""
    parts = [part for part in text.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return [folder.joinpath(*parts[-depth:]) for depth in range(1, min(len(parts), _MOST_DEPTH) + 1)]


def _config_among(candidates: list[Path], settings: list[Mapping[str, Any]]) -> list[Path]:
    """The one that agrees best, since a folder may hold the configs of several runs."""
    agreed: dict[Path, int] = {}
    for path in (path for path in candidates if path.suffix in (".yaml", ".yml")):
        with suppress(PortamentoError, OSError):
            stated = read_settings(path)
            same = max((sum(one.get(key) == value for key, value in stated.items()) for one in settings), default=0)
            if 2 * same > len(stated):
                agreed[path] = same
    return [path for path, same in agreed.items() if same == max(agreed.values())]


def _has_the_labels(path: Path, model: Model) -> bool:
    if model.vocabulary is None:
        return False
    try:
        return tuple(read_tokens(path, len(model.vocabulary.tokens))) == model.vocabulary.tokens
    except (PortamentoError, OSError):
        return False
