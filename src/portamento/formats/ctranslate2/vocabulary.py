"""The list of tokens beside model.bin: JSON, or in older conversions one token a line."""

from pathlib import Path

from portamento.errors import PortamentoError
from portamento.formats.text import read_json, read_text

NAMES = ("vocabulary.json", "vocabulary.txt")
"""In the order in which CTranslate2 looks for them."""


def find(folder: Path) -> Path | None:
    return next((folder / name for name in NAMES if (folder / name).is_file()), None)


def read(path: Path) -> list[str]:
    """By id."""
    if path.suffix == ".txt":
        lines = read_text(path).removesuffix("\n").split("\n")
        # A token may itself end in a carriage return.
        from_windows = all(line.endswith("\r") for line in lines)
        return [line[:-1] for line in lines] if from_windows else lines
    tokens = read_json(path)
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        raise PortamentoError(f"{path} is not a list of tokens", "Download or copy it again.")
    return tokens
