"""Run a Whisper model in mlx-whisper itself."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_whisper
from mlx_whisper.load_models import load_model
from mlx_whisper.tokenizer import get_tokenizer
from mlx_whisper.transcribe import ModelHolder

from portamento.backends.mlx.arrays import from_mlx, to_mlx
from portamento.backends.patches import patched
from portamento.families.whisper.mlx.folder import QUANTIZATION, STRAY_TABLE, folder_of
from portamento.families.whisper.mlx.names import CONFIG, LOADED_NAMES, WEIGHTS
from portamento.families.whisper.mlx.packing import GRID_KEYS
from portamento.families.whisper.mlx.positions import TABLE
from portamento.families.whisper.openai.dims import dims_of
from portamento.families.whisper.openai.package_runtime import PackageRuntime
from portamento.families.whisper.runtime import Step
from portamento.formats import safetensors
from portamento.formats.scratch import Scratch
from portamento.formats.text import json_text
from portamento.model import Model
from portamento.model.decoder import Encoded
from portamento.model.runner import model_errors
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT16

# Its angles are float32, and ours are exact. That moves whisper-tiny's logits by 2e-5, and a deeper model's by more.
_TABLE_LEEWAY = 3e-4


def _lay_out(model: Model, place: Path) -> None:
    """A folder that mlx-whisper loads: around the model's own file, unless that isn't the model as it stands."""
    folder, checkpoint = folder_of(model), model.checkpoint
    settings: dict[str, Any] = dims_of(model.config)
    grid = folder.settings.get(QUANTIZATION) or {}
    if folder.bits:
        settings[QUANTIZATION] = {key: grid[key] for key in GRID_KEYS if key in grid}
    (place / CONFIG).write_text(json_text(settings), encoding="utf-8")
    plain = model.as_saved and not model.edited and not checkpoint.files and STRAY_TABLE not in checkpoint
    name = next((name for name in LOADED_NAMES if name.endswith(f".{checkpoint.format}")), None)
    if plain and name:
        (place / name).symlink_to(checkpoint.path.resolve())
    else:
        tensors = checkpoint if model.edited else folder.checkpoint
        safetensors.write(place / WEIGHTS, {name: tensor for name, tensor in tensors.items() if name != STRAY_TABLE})


def network_of(model: Model) -> Any:
    """As `mlx_whisper.transcribe` loads it. The folder exists, so the package never takes it for a Hub id."""
    with Scratch() as place, model_errors():
        _lay_out(model, Path(place))
        network = load_model(place, mx.float16 if folder_of(model).dtype == FLOAT16 else mx.float32)
        mx.eval(network.state)  # MLX reads a file only when its values are used
    return network


class InMLX(PackageRuntime):
    def __init__(self, model: Model) -> None:
        network = network_of(model)
        super().__init__(model, partial(get_tokenizer, network.is_multilingual, num_languages=network.num_languages))
        self._network = network
        self.description = f"mlx-whisper {mlx_whisper.__version__}"
        self._half = True
        # A CPU is no faster in float16, and with quantised weights it is three times as slow.
        if folder_of(model).dtype != FLOAT16 or mx.default_device().type == mx.cpu:
            self._widen()
        if TABLE not in folder_of(model).checkpoint:
            self.approximation = "the angles of the encoder's positions"
            self.leeway = _TABLE_LEEWAY

    def _widen(self) -> None:
        if self._half:
            self._network.set_dtype(mx.float32)
            self._half = False
            self.description += " in float32"

    def encode(self, features: Array) -> Encoded:
        self._widen()  # logits are compared in float32 on any device
        with model_errors():
            encoded = self._network.embed_audio(to_mlx(features.T[None]))
            mx.eval(encoded)
        return encoded

    def steps(self, encoded: Encoded) -> Step:
        kept = None

        def step(tokens: Sequence[int]) -> Array:
            nonlocal kept
            with model_errors():
                logits, kept, _ = self._network.decoder(mx.array([list(tokens)]), encoded, kv_cache=kept)
                return from_mlx(logits[0, -1])

        return step

    def forced(self, encoded: Encoded, opening: Sequence[int], written: Sequence[int]) -> Array:
        with model_errors():
            logits = self._network.logits(mx.array([[*opening, *written[:-1]]]), encoded)
            return from_mlx(logits[0, -len(written) :])

    def run_transcribe(self, samples: Array, **options: Any) -> Any:
        # Its cache goes by path alone, so it would give an earlier model of the same path, and keep this one alive.
        with patched(ModelHolder, {"get_model": lambda path, dtype: self._network}):
            return mlx_whisper.transcribe(samples, path_or_hf_repo="", fp16=self._half, **options)
