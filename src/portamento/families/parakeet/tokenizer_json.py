"""Between a sentencepiece model and transformers' tokenizer.json."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError, first_line
from portamento.families.parakeet.tokenizer import BYTE
from portamento.formats.sentencepiece import Piece, PieceKind, SentencePieces
from portamento.formats.text import read_settings
from portamento.model.vocabulary import WORD_START

NAME = "tokenizer.json"

_BYTES = 256


def _merges(model: SentencePieces) -> list[list[str]]:
    """sentencepiece joins the two neighbours that make the piece of the highest score."""
    normal = [piece for piece in model.pieces if piece.kind is PieceKind.NORMAL]
    known = {piece.text for piece in normal}
    ranked = (piece.text for piece in sorted(normal, key=lambda piece: -piece.score))
    halves = ([text[:cut], text[cut:]] for text in ranked for cut in range(1, len(text)))
    return [pair for pair in halves if known.issuperset(pair)]


def _cutter(model: SentencePieces) -> dict[str, Any]:
    unknown = next((index for index, piece in enumerate(model.pieces) if piece.kind is PieceKind.UNKNOWN), 0)
    if model.algorithm == "unigram":
        scored = [[piece.text, piece.score] for piece in model.pieces]
        return {"type": "Unigram", "unk_id": unknown, "vocab": scored, "byte_fallback": model.has_bytes}
    if model.algorithm == "word":
        raise PortamentoError("transformers can't hold a sentencepiece model of whole words", "Use --to onnx.")
    return {
        "type": "BPE",
        "unk_token": model.texts[unknown],
        "fuse_unk": True,
        "byte_fallback": model.has_bytes,
        "vocab": {text: index for index, text in enumerate(model.texts)},
        "merges": _merges(model),
    }


def _normalisers(model: SentencePieces) -> Iterator[dict[str, Any]]:
    if model.character_map:
        yield {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(model.character_map).decode()}
    if model.merges_spaces:
        yield {"type": "Strip", "strip_left": True, "strip_right": True}
        yield {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}


def describe(model: SentencePieces, blank: str) -> dict[str, Any]:
    """`blank` is the name for the label after the pieces."""
    whole = (PieceKind.UNKNOWN, PieceKind.CONTROL, PieceKind.USER_DEFINED)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": piece.text, **flags, "special": piece.kind is not PieceKind.USER_DEFINED}
        for index, piece in enumerate([*model.pieces, Piece(blank, kind=PieceKind.CONTROL)])
        if piece.kind in whole
    ]
    scheme = "always" if model.marks_first_word else "never"
    spaces = {"type": "Metaspace", "replacement": WORD_START, "prepend_scheme": scheme, "split": True}
    decoders = [{"type": "ByteFallback"}, spaces]
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": list(_normalisers(model))},
        "pre_tokenizer": spaces,
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": decoders} if model.has_bytes else spaces,
        "model": _cutter(model),
    }


def _steps(stage: Any, key: str) -> list[dict[str, Any]]:
    """A stage of the tokenizer is null, one step, or a sequence of them."""
    return [step for inner in stage[key] for step in _steps(inner, key)] if key in (stage or {}) else [stage or {}]


def _scored(cutter: dict[str, Any]) -> tuple[dict[int, tuple[str, float]], str | None]:
    """Each piece's text and score by its id, and the unknown one."""
    if cutter["type"] == "Unigram":
        pieces = {index: (text, float(score)) for index, (text, score) in enumerate(cutter["vocab"])}
        return pieces, pieces[cutter.get("unk_id") or 0][0]
    merged = ("".join(merge.split(" ") if isinstance(merge, str) else merge) for merge in cutter["merges"])
    ranks = {text: rank for rank, text in enumerate(dict.fromkeys(merged))}
    scores = {text: -float(ranks.get(text, len(ranks) + index)) for text, index in cutter["vocab"].items()}
    return {index: (text, scores[text]) for text, index in cutter["vocab"].items()}, cutter.get("unk_token")


def _read(stated: dict[str, Any], count: int) -> tuple[SentencePieces, dict[str, int]]:
    scored, unknown = _scored(stated["model"])
    added = {one["id"]: one for one in stated.get("added_tokens") or ()}
    scored |= {index: (one["content"], 0.0) for index, one in added.items()}
    # sentencepiece takes pieces for bytes only if it has them all.
    has_bytes = sum(bool(BYTE.fullmatch(text)) for text, _ in scored.values()) == _BYTES

    def kind(index: int, text: str) -> PieceKind:
        if text == unknown:
            return PieceKind.UNKNOWN
        if index in added:
            return PieceKind.CONTROL if added[index].get("special") else PieceKind.USER_DEFINED
        return PieceKind.BYTE if has_bytes and BYTE.fullmatch(text) else PieceKind.NORMAL

    ids = {str(text): index for index, (text, _) in scored.items()}
    pieces = tuple(Piece(*scored[index], kind(index, scored[index][0])) for index in range(count) if index in scored)
    normalisers = {step.get("type"): step for step in _steps(stated.get("normalizer"), "normalizers")}
    character_map = base64.b64decode(normalisers.get("Precompiled", {}).get("precompiled_charsmap") or "")
    marks = all(step.get("prepend_scheme") != "never" for step in _steps(stated.get("pre_tokenizer"), "pretokenizers"))
    model = SentencePieces(pieces, stated["model"]["type"].lower(), character_map, marks, "Replace" in normalisers)
    return model, ids


def read(path: Path, count: int) -> tuple[SentencePieces, dict[str, int]]:
    """Its pieces with ids below `count`, and the ids of all its tokens."""
    try:
        return _read(read_settings(path), count)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise PortamentoError(
            f"{path} is not a BPE or unigram tokenizer of word pieces ({first_line(error)})",
            "Use the tokenizer.json that was saved with the model.",
        ) from error
