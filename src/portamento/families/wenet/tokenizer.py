"""A model's tokenizer: its class, its settings, its files and its units, in either library's words."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError, some
from portamento.families.wenet.config import Tokenizer
from portamento.families.wenet.experiment import RECORDED, find_file
from portamento.families.wenet.options import part, unsupported
from portamento.formats.folders import UNITS_NAMES
from portamento.formats.text import read_text
from portamento.model import LoadOptions, Setting, Vocabulary
from portamento.model.facts import typed
from portamento.speech.vocabularies import read_tokens

FILE_NAMES = {
    "bpe_path": "bpe.model",
    "model_path": "bpe.model",
    "non_lang_syms_path": "non_lang_syms.txt",
    "seg_dict_path": "seg_dict",
}
"""The keys of `tokenizer_conf` that name a file, and what a port calls each."""
PIECES_KEYS = {"bpe": "bpe_path", "sentencepiece": "model_path"}
"""The classes that have a sentencepiece model, and their key for it."""
UNSPELLED = ("whisper", "paraformer")
"""Classes whose text is more than their units in a row."""

_CLASSES = ("char", *PIECES_KEYS, *UNSPELLED)
_UNIT_TYPES = {"char": "char", "word": "char", "spm": "bpe"}


@dataclass(frozen=True)
class Units(Vocabulary):
    connect_symbol: str = ""
    """Goes between two units, as a space does between words or phones."""

    def text(self, indices: Iterable[int]) -> str:
        return " ".join(self.connect_symbol.join(filter(None, map(self.spelling, indices))).split())


def vocabulary_of(tokens: Sequence[str], blank: int, connect_symbol: str) -> Vocabulary:
    delimiter = "<space>" if "<space>" in tokens else None
    if connect_symbol:
        return Units(tuple(tokens), blank, delimiter, connect_symbol=connect_symbol)
    return Vocabulary(tuple(tokens), blank, delimiter)


def tokenizer_settings(kind: str, connect_symbol: str, stated: bool) -> dict[str, Setting]:
    """What decides the text, given the units. A config that names no class has characters."""
    settings = {"connect_symbol": Setting("vocabulary", connect_symbol, presumed=not stated)}
    if kind != "char":
        settings["tokenizer"] = Setting("vocabulary", "sentencepiece" if kind in PIECES_KEYS else kind)
    return settings


def _in_wenets_words(settings: dict[str, Any], layout: str) -> tuple[Any, dict[str, Any]]:
    """The class, which is None if the config doesn't name one, and `tokenizer_conf`."""
    if "unit_type" not in settings or (layout != "paddle" and "tokenizer" in settings):
        older = {key: value for key, value in part(settings, "dataset_conf").items() if key == "split_with_space"}
        return settings.get("tokenizer"), older | part(settings, "tokenizer_conf")
    unit_type, prefix = str(settings["unit_type"]), settings.get("spm_model_prefix")
    if unit_type not in _UNIT_TYPES:
        raise unsupported(f"unit_type: {unit_type}")
    values: dict[str, Any] = {"bpe_path": f"{prefix}.model"} if prefix else {}
    if unit_type == "word":
        values |= {"split_with_space": True, "connect_symbol": " "}
    recorded = part(settings, RECORDED, "tokenizer")
    if recorded.get("unit_type") == unit_type:  # a port of ours, whose source said more, and nobody has changed it
        return recorded.get("class"), part(recorded, "settings") | ({"bpe_path": values["bpe_path"]} if prefix else {})
    return _UNIT_TYPES[unit_type], values


def read_tokenizer(settings: dict[str, Any], layout: str, folders: Sequence[Path]) -> Tokenizer:
    named, values = _in_wenets_words(settings, layout)
    if named not in (*_CLASSES, None):
        raise unsupported(f"tokenizer: {named}")
    models = {file.name for folder in folders for file in folder.glob("*.model")}
    stated_pieces = values.get("model_path" if named == "sentencepiece" else "bpe_path") or values.get("bpe_path")
    guessed = models if len(models) == 1 and named in (*PIECES_KEYS, None) else ()
    pieces = find_file(stated_pieces, guessed, folders)
    kind = named or ("bpe" if pieces else "char")
    wanted = {key: values[key] for key in ("non_lang_syms_path", "seg_dict_path") if values.get(key)}
    files = {key: find_file(stated, (), folders) for key, stated in wanted.items()}
    if kind in PIECES_KEYS or pieces:
        files[PIECES_KEYS.get(kind, "bpe_path")] = pieces
    connect_symbol = values.get("connect_symbol") or ""
    if not isinstance(connect_symbol, str):
        raise PortamentoError(f"connect_symbol can't be {connect_symbol!r}", "Put it in quotes.")
    return Tokenizer(
        kind,
        stated=named is not None,
        split_with_space=typed(values.get("split_with_space") or False, bool, "split_with_space"),
        connect_symbol=connect_symbol if kind == "char" else "",  # WeNet hands it to no other class
        settings=values,
        files=files,
        units=find_file(settings.get("vocab_filepath") or values.get("symbol_table_path"), UNITS_NAMES, folders),
    )


def read_units(
    settings: Mapping[str, Any], tokenizer: Tokenizer, size: int, load_options: LoadOptions
) -> tuple[Sequence[str], Path | None]:
    """The units, if they are known, and the file that they came from."""
    listed = settings.get("vocab_filepath")
    has_own = tokenizer.units or isinstance(listed, list)
    if load_options.vocab and not (has_own and load_options.gaps_only):
        return units_in(load_options.vocab, size, "unit_type" in settings), load_options.vocab
    if isinstance(listed, list):  # as in the models that PaddleSpeech releases
        if odd := [token for token in listed if not isinstance(token, str)]:
            raise PortamentoError(f"vocab_filepath lists {some(odd)}, which YAML doesn't read as text", "Quote it.")
        if len(listed) != size:
            raise PortamentoError(
                f"vocab_filepath lists {len(listed)} labels, but the model's head has {size} outputs",
                "Give the vocabulary that the model was trained with, with --vocab FILE.",
            )
        return listed, None
    if tokenizer.units is None:
        return (), None
    return units_in(tokenizer.units, size, "unit_type" in settings), tokenizer.units


def _as_paddlespeech_reads(path: Path, size: int) -> list[str]:
    """It takes each row's first word, and adds the blank and the end where a file has none. Empty if it adds none."""
    tokens = re.findall(r"^[^ \t\r\n]+", read_text(path), re.MULTILINE)
    first = [] if "<blank>" in tokens else ["<blank>"]
    last = [] if "<eos>" in tokens else ["<eos>"]
    return first + tokens + last if len(tokens) < size == len(first + tokens + last) else []


def units_in(path: Path, size: int, for_paddlespeech: bool = False) -> list[str]:
    tokens = (for_paddlespeech and _as_paddlespeech_reads(path, size)) or read_tokens(path, size)
    if row := next((token for token in tokens if re.search(r"\S[ \t]+\S", token)), None):
        raise PortamentoError(
            f"{path} has the row {row!r}, which is neither a unit nor a unit and its number",
            "Save it as plain text, with no quotes and no further columns.",
        )
    return tokens
