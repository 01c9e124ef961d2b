"""Settle the config that whisper.cpp makes of a ggml file."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from portamento.errors import PortamentoError
from portamento.families.whisper.config import FAMILY, Config, Stack
from portamento.families.whisper.ids import ENGLISH_ONLY, LARGE_V3, SpecialIds, ids_by_size
from portamento.families.whisper.openai_limits import FEED_FORWARD_RATIO
from portamento.families.whisper.standard import can_infer_tokenizer, is_standard_size, tokenizer_assumption
from portamento.families.whisper.token_names import ids_in
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.families.whisper.tokenizer_files import read_tokenizer
from portamento.families.whisper.whisper_cpp.defects import filters_difference
from portamento.families.whisper.whisper_cpp.stored import stored_shapes
from portamento.formats.ggml.reader import Contents, GgmlCheckpoint
from portamento.model import FrontEnd, LoadOptions, Model, Stated
from portamento.model.facts import typed_choices
from portamento.recipes.conform import conform
from portamento.speech.log_mel import LogMel

_FRAMES_PER_POSITION = 2


def read(checkpoint: GgmlCheckpoint, load_options: LoadOptions, layout: str) -> Model:
    contents = checkpoint.contents
    config = _config(checkpoint)
    conform(
        checkpoint,
        stored_shapes(config),
        checkpoint.path,
        "the Whisper model that its header describes",
        blame=lambda _: "The header and the tensors disagree, so whisper.cpp refuses this file too.",
    )
    files: tuple[Path, ...] = ()
    if not load_options.gaps_only:
        typed_choices(load_options.settings, {}, "--set", "a ggml file, whose header has every size")
        if load_options.config:
            raise PortamentoError(
                "--config means nothing for a ggml file, whose header has every size", "Leave it out."
            )
        if load_options.vocab:
            config = _with_tokenizer(config, load_options.vocab)
            files = (load_options.vocab,)
    other_filters = bool(filters_difference(contents, config))
    stated = tuple(
        Stated(checkpoint.path.name, key, value, "surrounding" if key == "mel_filters" and other_filters else "read")
        for key, value in checkpoint.settings.items()
    )
    notes = tuple(_notes(contents, config))
    assumptions = (tokenizer_assumption(config),) if not config.tokenizer and can_infer_tokenizer(config) else ()
    return Model(
        FAMILY,
        layout,
        checkpoint,
        config,
        FrontEnd(),
        assumptions=assumptions,
        notes=notes,
        as_saved=checkpoint.tensors == contents.tensors,
        files=files,
        stated=stated,
    )


def _with_tokenizer(config: Config, path: Path) -> Config:
    """The original's tokenizer gives back what the file has lost: any added tokens, and so the true ids."""
    tokenizer = read_tokenizer(path)
    if tokenizer.size > config.vocabulary or (config.tokenizer and config.tokenizer.pieces != tokenizer.pieces):
        raise PortamentoError(
            f"--vocab {path} is another model's tokenizer: its tokens are not those of the ggml file",
            "Leave it out, or give the one that the file was made from.",
        )
    return replace(config, tokenizer=tokenizer, ids=ids_in(tokenizer) or config.ids)


def _length(checkpoint: GgmlCheckpoint, name: str, otherwise: int) -> int:
    shape = checkpoint[name].shape if name in checkpoint else ()
    return shape[0] if shape else otherwise


def _config(checkpoint: GgmlCheckpoint) -> Config:
    """Two sizes come from the tensors, since whisper.cpp's converter misstates them for a model that is sound."""
    header = checkpoint.contents.header
    for key in ("n_audio_head", "n_text_head"):
        if header.n_audio_state % getattr(header, key):
            raise PortamentoError(
                f"{checkpoint.path} has {key} {getattr(header, key)}, which doesn't divide its width, "
                f"{header.n_audio_state}",
                "Its header is wrong. Download or convert it again.",
            )
    if header.n_text_state != header.n_audio_state:
        raise PortamentoError(
            f"{checkpoint.path} has n_text_state {header.n_text_state} and n_audio_state {header.n_audio_state}",
            "Whisper has one width, so its header is wrong. Download or convert it again.",
        )
    hidden = {
        side: _length(checkpoint, f"{side}.blocks.0.mlp.0.weight", FEED_FORWARD_RATIO * header.n_audio_state)
        for side in ("encoder", "decoder")
    }
    positions = _length(checkpoint, "decoder.positional_embedding", header.n_text_ctx)
    features = LogMel(header.n_mels)
    ids = ids_by_size(header.n_vocab) if header.n_vocab >= ENGLISH_ONLY else None
    return Config(
        header.n_audio_state,
        header.n_vocab,
        Stack(header.n_audio_layer, header.n_audio_head, hidden["encoder"], header.n_audio_ctx),
        Stack(header.n_text_layer, header.n_text_head, hidden["decoder"], positions),
        replace(features, window_samples=header.n_audio_ctx * _FRAMES_PER_POSITION * features.hop_samples),
        ids=ids,
        tokenizer=_tokenizer(checkpoint.contents.tokens, ids),
    )


def _tokenizer(tokens: tuple[bytes, ...], ids: SpecialIds | None) -> Tokenizer | None:
    """The file has at most one special token, unless its converter was altered. whisper.cpp makes up the others."""
    end = len(tokens)
    if ids:
        end = ids.end
    elif b"<|endoftext|>" in tokens:
        end = tokens.index(b"<|endoftext|>")
    if not 0 < end <= len(tokens):
        return None
    return Tokenizer(tokens[:end], {n: token.decode(errors="replace") for n, token in enumerate(tokens[end:], end)})


def timestamp_notes(config: Config) -> list[str]:
    if config.decoder.layers != 2 or config.vocabulary == LARGE_V3:
        return []
    return ["whisper.cpp takes a decoder of two layers for an early distilled model, and turns its timestamps off."]


def _notes(contents: Contents, config: Config) -> Iterator[str]:
    header = contents.header
    yield from timestamp_notes(config)
    if config.ids == ids_by_size(header.n_vocab) and not is_standard_size(header.n_vocab, header.n_mels):
        yield (
            f"No model of OpenAI's has {header.n_vocab:,} tokens and {header.n_mels} mel bins, so tokens were probably "
            "added. A ggml file doesn't record them: whisper.cpp takes each for a language, which moves the ids of "
            "the tasks and the timestamps, and the file is read in that way. --vocab takes the original's tokenizer."
        )
    if difference := filters_difference(contents, config):
        yield f"{difference} A port of this file gets Whisper's own."
    if header.n_text_ctx != config.decoder.positions:
        yield f"The header's n_text_ctx is {header.n_text_ctx}. The tensor's {config.decoder.positions} is used."
    if header.matrix_type and header.matrix_type.quantised and not header.blocks_version:
        yield (
            "The header gives no version for its blocks. They are read as whisper.cpp reads them now, which gives "
            "nonsense if they were quantised before ggml had versions."
        )
