"""The folder that a merged model would have: its base's files, with the adapter's and a new config over them."""

import atexit
import fnmatch
import tempfile
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from portamento.formats.scratch import Scratch
from portamento.formats.text import json_text

MODEL_CONFIG = "config.json"

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.spm", "*.tiktoken")
_WITH_A_VOCABULARY = (
    *("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json", "merges.txt", "normalizer.json"),
    "chat_template.*",
)
_PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_GENERATION = ("generation_config.json",)
_GROUPS = ((_VOCABULARIES, _WITH_A_VOCABULARY), (_PROCESSOR, ()), (_GENERATION, ()))
"""The files that mark each group, and those that go along. A group is taken whole, or two tokenizers would mix."""


def _named(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


def files_in(folder: Path) -> dict[str, Path]:
    return {path.name: path for path in sorted(folder.absolute().iterdir())}


def has_vocabulary(folder: Path) -> bool:
    return bool(_named(files_in(folder), _VOCABULARIES))


def groups_over(under: Mapping[str, Path], over: Mapping[str, Path]) -> dict[str, Path]:
    """`under`, with each group of files that `over` has in place of its own."""
    files = dict(under)
    for marks, others in _GROUPS:
        if _named(over, marks):
            for name in _named(files, (*marks, *others)):
                del files[name]
            files |= {name: over[name] for name in _named(over, (*marks, *others))}
    return files


@cache
def _scratch() -> Scratch:
    """It lasts as long as the process, since a runtime may read its tokenizer at any time."""
    scratch = Scratch()
    atexit.register(scratch.cleanup)
    return scratch


def linked_folder(name: str, files: Mapping[str, Path], settings: Mapping[str, Any] | None) -> Path:
    """Every family reads what lies beside the weights, so none has to know of adapters."""
    folder = Path(tempfile.mkdtemp(dir=_scratch().name), name)
    folder.mkdir()
    for file, path in files.items():
        if settings is None or file != MODEL_CONFIG:
            (folder / file).symlink_to(path)
    if settings is not None:
        (folder / MODEL_CONFIG).write_text(json_text(settings), encoding="utf-8")
    return folder
