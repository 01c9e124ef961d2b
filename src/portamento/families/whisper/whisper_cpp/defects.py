"""What is wrong with a ggml file apart from its weights. whisper.cpp meets much of it by ending the process."""

from collections.abc import Iterator

import numpy as np

from portamento.errors import some
from portamento.families.whisper.config import Config
from portamento.families.whisper.ids import ENGLISH_ONLY, LANGUAGES, LARGE_V3, MULTILINGUAL, ids_by_size
from portamento.families.whisper.openai_limits import FEED_FORWARD_RATIO
from portamento.families.whisper.whisper_cpp.stored import stored_type
from portamento.formats.ggml.reader import Contents
from portamento.model import Divergence
from portamento.speech.log_mel import mel_filters

FLOAT32_ABORTS = "whisper.cpp wants float32 convolutions in a float32 file, and its encoder aborts on those."

_CONVERT_AGAIN = "Convert the model again: portamento convert MODEL --to whisper-cpp"
_ELSEWHERE = "whisper.cpp can't hold this model. Use --to ctranslate2 or --to onnx."
_FILTER_TOLERANCE = 1e-5  # of the largest weight; libraries differ by float32's rounding
_FEWEST_POSITIONS = 10  # whisper.cpp writes half as many tokens, less four
_MOST_LAYERS = {"encoder": 85, "decoder": 54}  # one more overflows the 4,096 nodes of its graph, and it aborts


def filters_difference(contents: Contents, config: Config) -> str:
    """Empty if the file has Whisper's own."""
    stored, wanted = contents.filters, mel_filters(config.features)
    if stored.shape != wanted.shape:
        return f"The file's mel filters have shape {stored.shape}, and its encoder needs {wanted.shape}."
    share = float(np.abs(stored - wanted).max() / wanted.max())
    if share <= _FILTER_TOLERANCE:
        return ""
    return f"The file's mel filters differ from Whisper's by up to {share:.2g} of the largest weight."


def defects(contents: Contents, config: Config) -> list[Divergence]:
    found = obstacles(contents, config)
    if contents.filters.shape == mel_filters(config.features).shape and filters_difference(contents, config):
        found.append(_other_filters(contents, config))
    if config.ids and b" " in contents.tokens and len(contents.tokens) < config.ids.end:
        evidence = f"The file has {len(contents.tokens):,} of the {config.ids.end:,} tokens of text."
        found.append(
            Divergence("vocabulary", "missing tokens", _CONVERT_AGAIN, (evidence, "The others print as placeholders."))
        )
    return found


def obstacles(contents: Contents, config: Config) -> list[Divergence]:
    """The defects for which the file must not be given to whisper.cpp at all."""
    found = [*of_sizes(config), *_of_header(contents, config), *_of_types(contents), *_of_tokens(contents, config)]
    if contents.filters.shape != mel_filters(config.features).shape:
        found.append(_other_filters(contents, config))
    return found


def _other_filters(contents: Contents, config: Config) -> Divergence:
    evidence = (filters_difference(contents, config), "whisper.cpp computes its features with them.")
    return Divergence("input", "other mel filters", _CONVERT_AGAIN, evidence)


def of_sizes(config: Config) -> Iterator[Divergence]:
    hidden = FEED_FORWARD_RATIO * config.width
    for side, stack in (("encoder", config.encoder), ("decoder", config.decoder)):
        if stack.hidden != hidden:
            evidence = f"The {side}'s feed-forwards are {stack.hidden} wide, and whisper.cpp loads only {hidden}."
            yield Divergence(side, "another size of feed-forward", _ELSEWHERE, (evidence,))
        if stack.layers > _MOST_LAYERS[side]:
            evidence = f"The {side} has {stack.layers} layers, past the {_MOST_LAYERS[side]} that fit whisper.cpp."
            yield Divergence(side, "too many layers", _ELSEWHERE, (evidence,))
    if config.decoder.positions < _FEWEST_POSITIONS:
        evidence = f"With {config.decoder.positions} positions in its decoder, whisper.cpp has no room for a text."
        yield Divergence("decoder.embed_positions", "too few positions", _ELSEWHERE, (evidence,))


def _of_header(contents: Contents, config: Config) -> Iterator[Divergence]:
    stated, rows = contents.header.n_text_ctx, config.decoder.positions
    if stated != rows:
        evidence = (
            f"The header's n_text_ctx is {stated} for a table of {rows} positions, so whisper.cpp refuses the file.",
            "Its converter takes that number from max_length in config.json, and not from max_target_positions.",
        )
        yield Divergence("decoder.embed_positions", "max_length in place of the positions", _CONVERT_AGAIN, evidence)


def _of_types(contents: Contents) -> Iterator[Divergence]:
    matrix_type = contents.header.matrix_type
    if matrix_type is None:
        evidence = f"The header's ftype is {contents.header.ftype}, which is not the type of its tensors."
        yield Divergence("header", "another tensor type", _CONVERT_AGAIN, (evidence,))
        return
    if matrix_type.name == "float32":
        yield Divergence("encoder.conv1", "a float32 file", _CONVERT_AGAIN, (FLOAT32_ABORTS,))
        return
    wanted = {name: stored_type(name, tensor.shape, matrix_type) for name, tensor in contents.tensors.items()}
    if wrong := [name for name, kind in wanted.items() if contents.types[name] != kind]:
        first = wrong[0]
        lines = (
            f"{first} is {contents.types[first].name}, and whisper.cpp takes only {wanted[first].name} for it "
            f"in a {matrix_type.name} file.",
            f"These are of another type: {some(wrong)}.",
        )
        yield Divergence(first.rpartition(".")[0], "another tensor type", _CONVERT_AGAIN, lines)


def _of_tokens(contents: Contents, config: Config) -> Iterator[Divergence]:
    size, stored = config.vocabulary, len(contents.tokens)
    if size < ENGLISH_ONLY:
        evidence = f"whisper.cpp's special ids need at least {ENGLISH_ONLY:,} tokens, and the model has {size:,}."
        yield Divergence("vocabulary", "too small a vocabulary", _ELSEWHERE, (evidence,))
        return
    # It makes up a name for each token that the file lacks, and has none for a language beyond its own.
    last_language = ids_by_size(size).translate - 1
    if size > LARGE_V3 and stored <= last_language:
        lines = (
            f"The vocabulary has {size:,} tokens, and whisper.cpp takes each one past {MULTILINGUAL:,} for a language.",
            f"It knows {len(LANGUAGES)}, and crashes as it loads a file that implies more.",
        )
        yield Divergence("decoding", "added tokens", _ELSEWHERE, lines)
    if stored > size:
        evidence = f"The file has {stored:,} tokens for a vocabulary of {size:,}, on which whisper.cpp aborts."
        yield Divergence("vocabulary", "too many tokens", _CONVERT_AGAIN, (evidence,))
    if b" " not in contents.tokens:
        evidence = f"None of the file's {stored:,} tokens is a space, which whisper.cpp looks up before every text."
        yield Divergence("vocabulary", "missing tokens", _CONVERT_AGAIN, (evidence,))
