"""Settle the special tokens' ids. The generation config and the tokenizer each state them, and may disagree."""

from dataclasses import replace

from portamento.errors import some
from portamento.families.whisper.ids import LANGUAGES, SpecialIds, ids_by_size
from portamento.families.whisper.standard import is_standard_size
from portamento.families.whisper.token_names import ENGLISH_END, NAMES, code_in, ids_in
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.families.whisper.transformers.generation import GenerationSettings
from portamento.families.whisper.transformers.remarks import Remarks

_CLASS_DEFAULTS = {"end": ENGLISH_END, "start": ENGLISH_END + 1}
_OWN_FILES = "Give it the tokenizer and the generation_config.json that it was trained with."


def settle_ids(
    decoding: GenerationSettings, file: str, tokenizer: Tokenizer | None, vocabulary: int, mels: int, remarks: Remarks
) -> SpecialIds | None:
    """As `generate` has them, which is by `decoding`. The tokenizer, or else the size, gives those that it lacks."""
    multilingual = decoding.is_multilingual
    if multilingual is None and decoding.lang_to_id:
        multilingual = True
    named = ids_in(tokenizer, multilingual) if tokenizer else None
    by_size = ids_by_size(vocabulary) if is_standard_size(vocabulary, mels) else None
    if by_size and tokenizer and len(tokenizer.pieces) != by_size.end:
        by_size = None
    stated = _stated(decoding, named)
    ids = named or _around(stated, multilingual) or by_size
    if ids is None:
        _say_what_is_missing(tokenizer, remarks)
        return None
    if stated == _CLASS_DEFAULTS and ids.end != ENGLISH_END:
        _pass_over_defaults(file, ids, tokenizer, remarks)
        stated = {}
    if ids is by_size and (odd := [role for role, token in stated.items() if token != getattr(ids, role)]):
        remarks.obstacle(
            f"{file} has {NAMES[odd[0]]} at {stated[odd[0]]}, which OpenAI's tokenizer has at {getattr(ids, odd[0])}: "
            "it has a missing tokenizer that can't be inferred",
            "Give its tokenizer.json with --vocab.",
        )
        return None
    languages = {code_in(name): token for name, token in (decoding.lang_to_id or {}).items()} or ids.languages
    languages = dict(sorted(languages.items(), key=lambda entry: entry[1])) if multilingual is not False else {}
    ids = replace(ids, **stated, languages=languages)
    if tokenizer:
        _hold_to_tokenizer(ids, file, tokenizer, remarks)
        if by_size and tokenizer.size != vocabulary and "no_timestamps" not in stated:
            _hold_to_size(ids, by_size, tokenizer, vocabulary, remarks)
    return _if_usable(ids, vocabulary, remarks)


def _stated(decoding: GenerationSettings, named: SpecialIds | None) -> dict[str, int]:
    """By their fields in SpecialIds."""
    tasks = decoding.task_to_id or {}
    ends = [named.end] if named and named.end in decoding.ends else decoding.ends
    stated = {
        "end": next(iter(ends), None),
        "start": decoding.decoder_start_token_id,
        "translate": tasks.get("translate"),
        "transcribe": tasks.get("transcribe"),
        "previous": decoding.prev_sot_token_id,
        "no_timestamps": decoding.no_timestamps_token_id,
    }
    return {role: token for role, token in stated.items() if token is not None}


def _around(stated: dict[str, int], multilingual: bool | None) -> SpecialIds | None:
    """The rest, in the order that they always have: languages after the start, and tasks before the timestamps."""
    if not {"end", "start", "no_timestamps"} <= set(stated):
        return None
    last = stated["no_timestamps"]
    translate = last - 5
    if multilingual is None:
        multilingual = stated["end"] != ENGLISH_END
    languages = dict(zip(LANGUAGES, range(stated["start"] + 1, translate), strict=False)) if multilingual else {}
    return SpecialIds(stated["end"], stated["start"], translate, translate + 1, last - 2, last - 1, last, languages)


def _say_what_is_missing(tokenizer: Tokenizer | None, remarks: Remarks) -> None:
    if tokenizer:
        missing = [name for name in NAMES.values() if name not in tokenizer.added.values()]
        remarks.obstacle(f"the tokenizer lacks Whisper's special tokens: {some(missing)}", _OWN_FILES)


def _pass_over_defaults(file: str, ids: SpecialIds, tokenizer: Tokenizer | None, remarks: Remarks) -> None:
    """A model that was built from WhisperConfig's defaults states an English model's start and end."""
    problem = f"{file} has only WhisperConfig's default ids, so transformers will start a text with its end token"
    fix = f"Set decoder_start_token_id to {ids.start} and eos_token_id to {ids.end}."
    remarks.default_ids = True
    remarks.notes.append(f"{problem}. They are taken to be {ids.start} and {ids.end}.")
    if tokenizer:
        remarks.flaw("decoding", "other special tokens", problem, fix)


def _hold_to_tokenizer(ids: SpecialIds, file: str, tokenizer: Tokenizer, remarks: Remarks) -> None:
    id_of = {name: token for token, name in tokenizer.added.items()}
    places = {name: getattr(ids, role) for role, name in NAMES.items()}
    for name, token in (places | {f"<|{code}|>": token for code, token in ids.languages.items()}).items():
        # A fine-tune may give its own language the token of one that it doesn't need.
        taken = tokenizer.added.get(token, name) if name in places else name
        if id_of.get(name, token) != token:
            problem = f"{file} has {name} at {token}, and the tokenizer has it at {id_of[name]}"
        elif taken != name:
            problem = f"{file} has {name} at {token}, where the tokenizer has {taken}"
        else:
            continue
        remarks.defect("vocabulary", "shifted special tokens", problem, _OWN_FILES)
        return
    if len(tokenizer.pieces) != ids.end:
        problem = (
            f"{file} has {ids.end:,} pieces of text before the end token, and the tokenizer {len(tokenizer.pieces):,}"
        )
        remarks.defect("vocabulary", "another vocabulary", problem, _OWN_FILES)


def _hold_to_size(
    ids: SpecialIds, by_size: SpecialIds, tokenizer: Tokenizer, vocabulary: int, remarks: Remarks
) -> None:
    """As when large-v3 is saved with an older model's tokenizer."""
    if ids.no_timestamps != by_size.no_timestamps:
        problem = f"the tokenizer is another model's: it has {tokenizer.size:,} tokens, and the weights {vocabulary:,}"
        remarks.defect("vocabulary", "shifted special tokens", problem, _OWN_FILES)


def _if_usable(ids: SpecialIds, vocabulary: int, remarks: Remarks) -> SpecialIds | None:
    special = [getattr(ids, role) for role in NAMES]
    if max(special) >= vocabulary:
        problem = f"the special tokens go up to {max(special)}, and the weights have only {vocabulary:,} tokens"
        remarks.obstacle(problem, _OWN_FILES)
        return None
    if not 0 < ids.end == min(special) < ids.start < ids.no_timestamps:
        problem = "the tokens are not in Whisper's order: text, its end, the other special ones, and timestamps"
        remarks.obstacle(problem, "Only transformers can run such a model.")
        return None
    return replace(ids, languages={code: token for code, token in ids.languages.items() if 0 <= token < vocabulary})
