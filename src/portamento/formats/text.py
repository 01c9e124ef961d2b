"""Text files from users: configs, recipes, vocabularies."""

import json
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError, first_line
from portamento.formats import limits


def read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise PortamentoError(f"{path} is not a file", "Check the path.")
    limits.check(path, "bytes in a text file", path.stat().st_size, limits.TEXT_BYTES)
    return path.read_bytes()


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PortamentoError(f"{path} is not UTF-8 text (byte {error.start})", "Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    try:
        return _bounded(path, json.loads(read_bytes(path)))
    except (ValueError, RecursionError) as error:
        raise PortamentoError(f"{path} is not valid JSON ({first_line(error)})", "Mend it and try again.") from error


def read_yaml(path: Path, as_text: bool = False) -> Any:
    """With `as_text` every value stays as it was typed, so that the layer 1.10 isn't the number 1.1."""
    import yaml

    try:
        return _bounded(path, yaml.load(read_bytes(path), yaml.BaseLoader if as_text else yaml.SafeLoader))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f"line {mark.line + 1}: {problem}" if mark else first_line(error)
        raise PortamentoError(
            f"{path} is not valid YAML ({where})",
            "Indent with spaces, and quote a value that starts with { or *.",
        ) from error


def read_settings(path: Path) -> dict[str, Any]:
    """A config: JSON, or YAML if it is named so."""
    data = read_yaml(path) if path.suffix.lower() in (".yaml", ".yml") else read_json(path)
    if not isinstance(data, dict):
        raise PortamentoError(f"{path} doesn't hold named settings", 'Expected an object, as in {"name": value}.')
    return data


def _bounded(path: Path, data: Any) -> Any:
    limits.check_tree(path, data)
    return data


def json_text(data: Any) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False) + "\n"
