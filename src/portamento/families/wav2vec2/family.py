"""The wav2vec2 family, as the layers above see it."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, Literal

import numpy as np

from portamento import extras
from portamento.errors import PortamentoError, some
from portamento.families.family import Family
from portamento.families.library.family import class_in, library_of
from portamento.families.wav2vec2 import read, transformers_files
from portamento.families.wav2vec2.config import MASK_EMBEDDING, POSITIONS, Config
from portamento.families.wav2vec2.coreml_survey import survey
from portamento.families.wav2vec2.layouts import Naming, naming_of
from portamento.families.wav2vec2.settings import settings_of
from portamento.formats.text import read_settings
from portamento.model import Arrays, Artifact, LoadedModel, LoadOptions, Model, Setting
from portamento.recipes.ledger import Plan
from portamento.speech.audio import Clip
from portamento.targets.target import Companions, Target
from portamento.tasks import CTC, SIGNAL
from portamento.tensors import Array, Checkpoint, Tensors, ops
from portamento.tensors.dtypes import FLOAT32, is_float


def _naming(checkpoint: Checkpoint) -> Naming:
    return naming_of(checkpoint) or Naming("coreml")


def _loader(model: Model) -> ModuleType:
    if model.layout == "coreml":
        from portamento.families.wav2vec2 import coreml_load

        return coreml_load
    purpose = f"running a {model.layout} model"
    if model.layout == "flax":
        extras.require("flax", purpose)
        from portamento.families.wav2vec2 import flax_load

        return flax_load
    extras.require("torch", purpose)
    from portamento.families.wav2vec2 import torch_load

    return torch_load


def _is_relative(checkpoint: Checkpoint) -> bool:
    """SEW, UniSpeech and others share the extractor's names, and say what they are in config.json."""
    try:
        stated = read_settings(checkpoint.path.with_name("config.json")).get("model_type", "wav2vec2")
    except PortamentoError:
        return False
    return str(stated) not in transformers_files.CLASS_PREFIX


def _config_of_a_class(checkpoint: Checkpoint, load_options: LoadOptions) -> dict[str, Any]:
    """Empty unless transformers could load these tensors by it."""
    naming, path = _naming(checkpoint), transformers_files.config_path(checkpoint, load_options)
    if naming.layout != "transformers" or naming.outer or path is None:
        return {}
    try:
        settings = read_settings(path)
    except PortamentoError:
        return {}
    return settings if library_of(settings) == "transformers" else {}


def _first_of(inputs: Arrays, *names: str) -> Array | None:
    return next((inputs[name] for name in names if name in inputs), None)


def _mask_lengths(mask: Array) -> Array | None:
    """From transformers' attention mask, of shape (batch, samples). None if it hides nothing."""
    lengths = np.count_nonzero(mask, axis=1)
    if not np.array_equal(mask, np.arange(mask.shape[1]) < lengths[:, None]):
        raise PortamentoError(
            "the attention mask is not ones followed by zeros", "Pad each clip at its end, or give `lengths`."
        )
    return None if mask.all() else np.asarray(lengths)


def check_inputs(config: Config, inputs: Arrays) -> Arrays:
    """They may have transformers' names, as a feature extractor gives them."""
    audio = _first_of(inputs, "audio", "input_values", "0")
    lengths = _first_of(inputs, "lengths", "attention_mask", "1")
    if audio is None or audio.ndim not in (1, 2) or not is_float(audio.dtype):
        found = some(f"{name} {array.shape}" for name, array in inputs.items())
        raise PortamentoError(
            f"the inputs need `audio`, floats of shape (batch, samples), and have {found}",
            "Add `lengths`, of shape (batch,), if it is padded.",
        )
    checked = {"audio": np.atleast_2d(audio).astype(FLOAT32)}
    batch, samples = checked["audio"].shape
    if lengths is not None and lengths.shape == (batch, samples):
        lengths = _mask_lengths(lengths)
    if lengths is not None:
        if lengths.size != batch or lengths.max() > samples or (lengths != lengths.astype(np.int64)).any():
            raise PortamentoError(
                f"`lengths` is {lengths.tolist()}, which doesn't fit audio of shape {(batch, samples)}",
                "Give each item's number of samples.",
            )
        checked["lengths"] = lengths.reshape(batch).astype(np.int64)
    if (shortest := samples if lengths is None else lengths.min()) < config.least_samples:
        raise PortamentoError(
            f"the audio is too short: {shortest} samples, and one frame needs {config.least_samples}",
            "Give a longer clip.",
        )
    return checked


class Wav2Vec2Family(Family):
    name = "wav2vec2"

    def layout_of(self, checkpoint: Checkpoint) -> str | None:
        naming = naming_of(checkpoint)
        if naming is None:
            return "coreml" if survey(checkpoint) else None
        return None if naming.layout == "transformers" and _is_relative(checkpoint) else naming.layout

    def is_beyond(self, checkpoint: Checkpoint, load_options: LoadOptions) -> bool:
        settings = _config_of_a_class(checkpoint, load_options)
        return bool(settings) and (transformers_files.is_beyond(settings) or read.has_other_parts(checkpoint))

    def defers(self, checkpoint: Checkpoint, load_options: LoadOptions) -> bool:
        return self.is_beyond(checkpoint, load_options)

    def exported_as(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Literal["class", "network"] | None:
        """The class takes a mask. Only the family knows what --set means, and a pretraining model's use."""
        if _naming(checkpoint).layout in ("flax", "coreml"):
            return None
        named = class_in(_config_of_a_class(checkpoint, load_options))
        is_plain = named.endswith(tuple(transformers_files.CLASS_SUFFIX.values()))
        return "class" if is_plain and load_options == LoadOptions() else "network"

    def beside_a_graph(self, model: Model) -> Companions:
        from portamento.families.wav2vec2.exported import beside_a_graph

        return beside_a_graph(model)

    def around_a_graph(self, export: Artifact) -> Artifact:
        from portamento.families.library.exported import Surrounded
        from portamento.families.wav2vec2.exported import AudioExport

        assert isinstance(export, Surrounded)
        return AudioExport(export.inner, export.surroundings, export.framing)

    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        return read.read(checkpoint, _naming(checkpoint), load_options)

    def canonical(self, model: Model) -> Plan:
        plan = read.to_canonical(model.checkpoint, _naming(model.checkpoint))
        if MASK_EMBEDDING in plan.tensors and not transformers_files.masks_in_training(model.config.carried):
            return plan.without([MASK_EMBEDDING], "the config turns masking off, so it is never used")
        return plan

    def comparable(self, model: Model) -> Tensors:
        tensors = dict(self.canonical(model).tensors)
        tensors.pop(MASK_EMBEDDING, None)
        gain, direction = (ops.cast(tensors.pop(f"{POSITIONS}.weight_{part}"), FLOAT32, POSITIONS) for part in "gv")
        tensors[f"{POSITIONS}.weight"] = ops.fold_weight_norm(gain, direction)
        order = {name.removesuffix("_v"): n for n, name in enumerate(model.config.shapes())}
        return dict(sorted(tensors.items(), key=lambda item: order[item[0]]))

    def load(self, model: Model) -> Any:
        return _loader(model).load(model, _naming(model.checkpoint))

    def exporters(self) -> Sequence[Target]:
        from portamento.families.wav2vec2.exporters import EXPORTERS

        return EXPORTERS

    def open_graph(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Artifact | None:
        from portamento.families.wav2vec2.onnx_artifact import open_graph

        return open_graph(checkpoint, load_options)

    def artifact(self, model: Model) -> Artifact:
        if model.layout != "coreml":
            return super().artifact(model)
        from portamento.families.wav2vec2.coreml_artifact import AudioProgramArtifact

        return AudioProgramArtifact(self, model)

    def loaded(self, model: Model, device: str | None = None) -> LoadedModel:
        if model.layout == "coreml":
            from portamento.families.wav2vec2 import coreml_load

            return coreml_load.loaded(model, device)
        config = model.config
        return LoadedModel(
            _loader(model).runner(model, _naming(model.checkpoint), device),
            CTC if config.head else SIGNAL,
            model.front_end,
            config.least_samples,
            model.vocabulary,
            model.assumptions,
            partial(check_inputs, config),
            hop_samples=config.hop_samples,
        )

    def computes_as_stored(self, model: Model) -> bool:
        return model.layout != "flax"  # our Flax model computes in float32 whatever is stored

    def settings(self, model: Model) -> Mapping[str, Setting]:
        return settings_of(model)

    def settings_files(self, source: Model, port: Model) -> dict[str, dict[str, Any]]:
        from portamento.families.wav2vec2.write import settings_files

        return settings_files(source, port)

    def infer_config(self, model: Model, clip: Clip) -> Model:
        open_questions = any(map(model.assumes, ("heads", "norm_first", "vocabulary")))
        in_torch = model.layout not in ("flax", "coreml")
        if not (open_questions and model.vocabulary and in_torch and extras.optional("torch")):
            return model
        from portamento.families.wav2vec2.infer_config import infer_config

        return infer_config(model, _naming(model.checkpoint), clip)
