"""Text files from users: configs, recipes, vocabularies, manifests."""

import gzip
import json
import re
import zlib
from pathlib import Path
from typing import Any

from portamento.errors import DamagedFile, PortamentoError, first_line
from portamento.formats import limits

LISTING_BYTES = 2**29


def read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise PortamentoError(f"{path} is not a file", "Check the path.")
    limits.check(path, "bytes in a text file", path.stat().st_size, limits.TEXT_BYTES)
    return path.read_bytes()


def _decoded(path: Path, data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PortamentoError(f"{path} is not UTF-8 text (byte {error.start})", "Save it as UTF-8.") from error
    if "\0" in text:  # UTF-16 in the Latin alphabet is valid UTF-8, with a zero after each letter
        raise PortamentoError(f"{path} is not UTF-8 text (byte {data.index(0)} is zero)", "Save it as UTF-8.")
    return text.replace("\n\ufeff", "\n")  # files that were joined keep their byte-order marks


def read_text(path: Path) -> str:
    return _decoded(path, read_bytes(path))


def read_listing(path: Path) -> str:
    """The text of a corpus's list, which may be far longer than a config, and may be gzipped."""
    if not path.is_file():
        raise PortamentoError(f"{path} is not a file", "Check the path.")
    with path.open("rb") as file:
        is_gzipped = file.peek(2).startswith(b"\x1f\x8b")
        try:
            data = (gzip.GzipFile(fileobj=file) if is_gzipped else file).read(LISTING_BYTES + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DamagedFile(path, f"is not a whole gzip file ({first_line(error)})") from error
    if len(data) > LISTING_BYTES:
        raise PortamentoError(f"{path} has more than {LISTING_BYTES // 2**20} MiB of text", "Give a part of it.")
    return _decoded(path, data)


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, not at the separators that a transcript may hold."""
    return re.split(r"\r+\n|\r|\n", text)


def read_json(path: Path) -> Any:
    try:
        return _bounded(path, json.loads(read_bytes(path)))
    except (ValueError, RecursionError) as error:
        raise PortamentoError(f"{path} is not valid JSON ({first_line(error)})", "Mend it and try again.") from error


def _text_loader() -> type:
    import yaml

    class TextLoader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            mapping = super().construct_mapping(node, deep)
            for key, value in node.value:
                if isinstance(value, yaml.ScalarNode) and mapping[key.value] != value.value:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            return mapping

    return TextLoader


def _safe_loader() -> type:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_tuple(self, node: Any) -> list[Any]:
            return self.construct_sequence(node)

    # yaml.dump writes this tag for any tuple, such as an optimiser's betas. It names no code.
    Loader.add_constructor("tag:yaml.org,2002:python/tuple", Loader.construct_tuple)
    return Loader


def read_yaml(path: Path, as_text: bool = False) -> Any:
    """With `as_text` every value stays as it was typed, so that the layer 1.10 isn't the number 1.1.

    A key with two values is then refused. In a library's config the last one wins, as it does in that library.
    """
    return parse_yaml(path, read_bytes(path), as_text)


def parse_yaml(path: object, data: bytes, as_text: bool = False) -> Any:
    """`path` is where the data is from, for a message."""
    import yaml

    try:
        return _bounded(path, yaml.load(data, _text_loader() if as_text else _safe_loader()))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f"line {mark.line + 1}: {problem}" if mark else first_line(error)
        raise PortamentoError(
            f"{path} is not valid YAML ({where})",
            "Indent with spaces, give each key once, and quote a value that starts with { or *.",
        ) from error


def read_settings(path: Path) -> dict[str, Any]:
    """A config: JSON, or YAML if it is named so."""
    data = read_yaml(path) if path.suffix.lower() in (".yaml", ".yml") else read_json(path)
    if not isinstance(data, dict):
        raise PortamentoError(f"{path} doesn't hold named settings", 'Expected an object, as in {"name": value}.')
    return data


def _bounded(path: object, data: Any) -> Any:
    limits.check_tree(path, data)
    return data


def json_text(data: Any) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False) + "\n"
