"""Recognise and read a checkpoint that has openai-whisper's names: OpenAI's own, or one that a fine-tuner saved."""

from collections.abc import Mapping
from typing import Any

from portamento import extras
from portamento.families.whisper.config import FAMILY
from portamento.families.whisper.layout import Layout
from portamento.families.whisper.openai import dims, package
from portamento.families.whisper.openai.names import from_openai, openai_shapes
from portamento.formats.text import read_settings
from portamento.model import Decoder, Divergence, FrontEnd, LoadedModel, LoadOptions, Model, Stated
from portamento.recipes.conform import conform, unplaced
from portamento.recipes.ledger import Plan
from portamento.tensors import Checkpoint, Tensors

STATE, DIMS = "model_state_dict", "dims"
"""The two keys that `whisper.load_model` reads."""

_PACKAGE = "whisper.model"  # any folder named whisper can be imported
_MARKS = ("decoder.token_embedding.weight", "encoder.conv1.weight", "encoder.blocks.0.mlp.0.weight")
_REBUILT = {"decoder.mask": "the causal mask, which every runtime makes for itself"}
_DIMS_PLACES = ((DIMS,), ("hyper_parameters", DIMS), ("hyper_parameters",), ("model_args",), ("config",))


def _prefix(checkpoint: Checkpoint) -> str | None:
    """What a training script's own class puts before the names."""
    prefixes = (name.removesuffix(_MARKS[0]) for name in checkpoint if name.endswith(_MARKS[0]))
    return next((prefix for prefix in prefixes if all(prefix + mark in checkpoint for mark in _MARKS)), None)


def _unprefixed(checkpoint: Checkpoint) -> Plan:
    prefix = _prefix(checkpoint) or ""
    plan = Plan()
    for name, tensor in checkpoint.items():
        own = name.removeprefix(prefix)
        if own in _REBUILT:
            plan.drop(name, _REBUILT[own])
        else:
            plan.put((name,), {own: tensor})
    return plan


def _stored_dims(settings: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """Their key, and themselves. A pickled ModelDimensions has been read as a dict."""
    for place in _DIMS_PLACES:
        found: Any = settings
        for key in place:
            found = found.get(key) if isinstance(found, dict) else None
        if isinstance(found, dict) and any(key in found for key in dims.KEYS):
            return ".".join(place), found
    return "", {}


class OpenAILayout(Layout):
    name = "openai-whisper"
    library = "openai-whisper"

    def recognises(self, checkpoint: Checkpoint) -> bool:
        # whisper.cpp's file has the same names.
        return checkpoint.format != "ggml" and _prefix(checkpoint) is not None

    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        path, prefix = checkpoint.path, _prefix(checkpoint) or ""
        if outside := [name for name in checkpoint if not name.startswith(prefix)]:
            raise unplaced(outside, path, "a Whisper model", f"The model is under {prefix.rstrip('.')}.")
        tensors = _unprefixed(checkpoint).tensors
        key, stored = _stored_dims(checkpoint.settings)
        given = load_options.config if not (load_options.gaps_only and stored) else None
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        settled = dims.settle(shapes, {**stored, **(read_settings(given) if given else {})}, path, load_options)
        config = package.with_given_tokenizer(settled.config, load_options)
        conform(tensors, openai_shapes(config.shapes()), path, "openai-whisper's model", spell=prefix.__add__)
        notes = settled.notes
        if key != DIMS or STATE not in checkpoint.groups or set(stored) != set(dims.KEYS):
            notes += (
                f"whisper.load_model can't load {path.name} as it is, since it wants just {DIMS} and {STATE}. "
                "--to openai-whisper writes a file that it loads.",
            )
        return Model(
            FAMILY,
            self.name,
            checkpoint,
            config,
            FrontEnd(),
            assumptions=settled.assumptions,
            notes=notes,
            files=tuple(filter(None, (given, load_options.vocab))),
            stated=tuple(Stated(path.name, f"{key}.{one}", stored[one], "read") for one in dims.KEYS if one in stored),
        )

    def canonical(self, model: Model) -> Plan:
        own = _unprefixed(model.checkpoint)
        return own.then(from_openai(own.tensors))

    def stand_in_state(self, model: Model) -> Tensors:
        start = len(_prefix(model.checkpoint) or "")
        return {name[start:]: tensor for name, tensor in model.checkpoint.items() if name[start:] not in _REBUILT}

    def loaded(self, model: Model, device: str | None) -> LoadedModel:
        if extras.optional(_PACKAGE) is None:
            return super().loaded(model, device)
        from portamento.families.whisper.openai.runtime import loaded

        return loaded(model, self.stand_in_state(model), device)

    def runtime(self, model: Model, threads: int) -> Decoder:
        extras.require(_PACKAGE, "running an openai-whisper model")
        from portamento.families.whisper.openai.runtime import runtime

        return runtime(model, self.stand_in_state(model), threads)

    def native(self, model: Model) -> Any:
        extras.require(_PACKAGE, "loading an openai-whisper model")
        from portamento.families.whisper.openai.runtime import network_of

        return network_of(model.config, self.stand_in_state(model))

    def defects(self, model: Model) -> list[Divergence]:
        return package.defects(model.config, self.library)
