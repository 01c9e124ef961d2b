"""What an MLX folder holds besides weights, and what in it stops mlx-whisper."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError, some
from portamento.families.whisper.config import Config
from portamento.families.whisper.mlx.names import ALIGNMENT_HEADS, CONFIG, LOADED_NAMES, WEIGHTS
from portamento.families.whisper.mlx.packing import GRID_KEYS
from portamento.families.whisper.openai import dims
from portamento.model import Divergence, Model, Stated
from portamento.recipes.conform import look_inside
from portamento.tensors import Checkpoint
from portamento.tensors.dtypes import DType

QUANTIZATION, MODEL_TYPE = "quantization", "model_type"
STRAY_TABLE = "encoder.positional_embedding"
"""OpenAI's name for the encoder's positions, which names nothing in mlx-whisper."""

_KNOWN_KEYS = (*dims.KEYS, QUANTIZATION, MODEL_TYPE)
_MOST_HEADS = 2**16
_CANNOT_LOAD = "the runtime can't load it"


@dataclass(frozen=True)
class MlxFolder:
    settings: Mapping[str, Any]
    """Its config.json. Empty if it has none."""
    bits: Mapping[str, int]
    """Of each quantised layer."""
    dtype: DType
    """Of the weights that aren't quantised, as they are in the file."""
    checkpoint: Checkpoint
    """As it was read."""


def folder_of(model: Model) -> MlxFolder:
    folder: MlxFolder = model.config.carried["mlx"]
    return folder


def stated_in(path: Path, settings: Mapping[str, Any]) -> tuple[Stated, ...]:
    return tuple(
        Stated(path.name, key, value, "read" if key in _KNOWN_KEYS else "unknown") for key, value in settings.items()
    )


def alignment_heads_in(checkpoint: Checkpoint) -> tuple[tuple[int, int], ...] | None:
    tensor = checkpoint.get(ALIGNMENT_HEADS)
    if tensor is None or not tensor.size:
        return None
    if tensor.shape[1:] == (2,) and tensor.size <= _MOST_HEADS:
        pairs = tensor.read().astype(float).tolist()
        if all(number.is_integer() for pair in pairs for number in pair):
            return tuple((int(layer), int(head)) for layer, head in pairs)
    raise PortamentoError(
        f"{ALIGNMENT_HEADS} in {checkpoint.path.name} is not a list of layers and heads: it is {tensor}",
        look_inside(checkpoint.path),
    )


def file_notes(path: Path) -> list[str]:
    """Later versions look for other names, so this is no fault of the port's."""
    loaded = next((name for name in LOADED_NAMES if path.with_name(name).is_file()), None)
    if loaded == path.name:
        return []
    if loaded:
        return [f"This is about {path.name}. Given its folder, mlx-whisper 0.4.3 loads {loaded} instead."]
    return [f"mlx-whisper 0.4.3 looks for {WEIGHTS}, and can't find {path.name} until it has that name."]


def dtype_notes(dtype: DType) -> list[str]:
    if dtype.name == "float16":
        return []
    return [f"The MLX weights are {dtype}, so mlx_whisper.transcribe needs fp16=False."]


def defects(model: Model) -> Iterator[Divergence]:
    folder = folder_of(model)
    config: Config = model.config
    again = "Convert it again with --to mlx."
    if missing := [key for key in dims.KEYS if key not in folder.settings]:
        yield Divergence(CONFIG, _CANNOT_LOAD, again, (f"mlx-whisper needs {some(missing)} in {CONFIG}.",))
    unknown = [key for key in folder.settings if key not in _KNOWN_KEYS]
    if isinstance(grid := folder.settings.get(QUANTIZATION), dict):
        unknown += [f"{QUANTIZATION}.{key}" for key in grid if key not in GRID_KEYS]
    if unknown:
        evidence = f"mlx-whisper fails on any key of {CONFIG} that it doesn't know: {some(unknown)}."
        yield Divergence(CONFIG, _CANNOT_LOAD, again, (evidence,))
    if STRAY_TABLE in model.checkpoint:
        evidence = f"mlx-whisper has no {STRAY_TABLE}: it fails on that tensor, and with an older MLX ignores it."
        yield Divergence("encoder.embed_positions", _CANNOT_LOAD, "Convert its source with --to mlx.", (evidence,))
    decoder = config.decoder
    heads = config.generation.alignment_heads or ()
    if absent := [(layer, head) for layer, head in heads if layer >= decoder.layers or head >= decoder.heads]:
        evidence = (
            f"Word timestamps will read the heads {some(absent)}, "
            f"and the decoder has only {decoder.layers} layers of {decoder.heads} heads."
        )
        yield Divergence(ALIGNMENT_HEADS, "alignment heads of another model", again, (evidence,))
