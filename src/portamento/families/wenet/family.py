"""The WeNet family, as the layers above see it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from portamento.errors import PortamentoError, some
from portamento.families.family import Family
from portamento.families.wenet import espnet, parts
from portamento.families.wenet.config import IGNORE, Config
from portamento.model import Arrays, Artifact, LoadedModel, LoadOptions, Model, Setting, Streaming
from portamento.recipes.ledger import Plan
from portamento.speech.features import pad
from portamento.targets.target import Target
from portamento.tasks import CTC
from portamento.tensors import Checkpoint, Tensors
from portamento.tensors.dtypes import FLOAT32, is_float


def streaming_of(config: Config) -> Streaming:
    stack = config.encoder
    refusal = "its conv module is not causal: every frame looks ahead" if config.kernel and not config.causal else ""
    return Streaming(
        config.stride, config.right_context, stack.layers, stack.heads, config.width, config.history, refusal
    )


def with_targets(model: Model, inputs: Arrays, texts: Sequence[str | None]) -> Arrays:
    """The decoders and the losses need targets: the clips' words where known, and seeded units otherwise."""
    config: Config = model.config
    rows = []
    for length, text in zip(inputs["feats_lengths"], texts, strict=True):
        room = max(config.subsampled(int(length)) // 3, 1)
        spoken = model.vocabulary.encode(text)[:room] if text and model.vocabulary else []
        units = np.setdiff1d(np.arange(config.units), [config.blank])
        rows.append(np.array(spoken) if spoken else np.random.default_rng(int(length)).choice(units, min(room, 40)))
    targets, lengths = pad(rows, IGNORE)
    return inputs | {"targets": targets, "target_lengths": lengths}


def check_inputs(model: Model, inputs: Arrays) -> Arrays:
    config: Config = model.config
    names = ("feats", "feats_lengths", "targets", "target_lengths")
    feats, lengths, targets, counts = (inputs.get(name, inputs.get(str(place))) for place, name in enumerate(names))
    if feats is None or feats.ndim != 3 or feats.shape[2] != config.mels or not is_float(feats.dtype):
        found = some(f"{name} {array.shape}" for name, array in inputs.items())
        raise PortamentoError(
            f"the inputs need `feats`, floats of shape (batch, time, {config.mels}), and have {found}",
            "`feats_lengths`, `targets` and `target_lengths` are optional.",
        )
    lengths = np.full(len(feats), feats.shape[1]) if lengths is None else lengths.astype(np.int64)
    if lengths.shape != feats.shape[:1] or not config.right_context < lengths.min() <= lengths.max() <= feats.shape[1]:
        raise PortamentoError(
            f"`feats_lengths` is {lengths.tolist()}, which is too short or doesn't fit feats of shape {feats.shape}",
            f"Each item needs from {config.right_context + 1} frames up to the batch's length.",
        )
    checked = {"feats": feats.astype(FLOAT32), "feats_lengths": lengths}
    if targets is None:
        return with_targets(model, checked, [None] * len(feats))
    counts = (targets != IGNORE).sum(axis=-1) if counts is None else counts
    fits = (
        targets.ndim == 2
        and counts.shape == lengths.shape == targets.shape[:1]
        and 0 <= counts.min() <= counts.max() <= targets.shape[1]
    )
    if not fits or not all(
        ((row[:n] >= 0) & (row[:n] < config.units)).all() for row, n in zip(targets, counts.astype(int), strict=True)
    ):
        raise PortamentoError(
            f"`targets` must be (batch, steps) of units below {config.units}, as long as `target_lengths` says",
            "Pad them with -1.",
        )
    return checked | {"targets": targets.astype(np.int64), "target_lengths": counts.astype(np.int64)}


def least_samples(model: Model) -> int:
    fbank = model.audio.fbank or {}
    return int(
        (fbank["frame_length"] + model.config.right_context * fbank["frame_shift"]) * model.audio.sample_rate / 1000
    )


def hop_samples(model: Model) -> int:
    return int(model.config.stride * int((model.audio.fbank or {})["frame_shift"] * model.audio.sample_rate / 1000))


class WenetFamily(Family):
    name = "wenet"

    def layout_of(self, checkpoint: Checkpoint) -> str | None:
        if not any(name.startswith("encoder.encoders") for name in checkpoint):
            return None
        if not any(name.startswith(("ctc.ctc_lo.", "encoder.embed.", "encoder.after_norm.")) for name in checkpoint):
            return None
        if espnet.is_espnet(checkpoint):
            return espnet.LAYOUT
        # The subsampling's projection is never square, so it shows which way this file's linear weights lie.
        projection = checkpoint.get("encoder.embed.out.0.weight", checkpoint.get("encoder.embed.linear.weight"))
        turned = projection is not None and projection.shape[:1] > projection.shape[1:]
        return "paddle" if turned or any(name.endswith("._variance") for name in checkpoint) else "wenet"

    def name_for(self, checkpoint: Checkpoint) -> str:
        return espnet.LAYOUT if espnet.is_espnet(checkpoint) else self.name

    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        from portamento.families.wenet.read import read

        return read(checkpoint, str(self.layout_of(checkpoint)), load_options)

    def canonical(self, model: Model) -> Plan:
        from portamento.families.wenet.read import to_canonical

        return to_canonical(model.checkpoint, model.layout, model.config)

    def comparable(self, model: Model) -> Tensors:
        tensors = self.canonical(model).tensors
        return {name: tensors[name] for name in model.config.shapes() if not name.endswith("num_batches_tracked")}

    def load(self, model: Model) -> Any:
        from portamento.families.wenet.load import load

        return load(model)

    def exporters(self) -> Sequence[Target]:
        from portamento.families.wenet.exporters import EXPORTERS

        return EXPORTERS

    def open_graph(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Artifact | None:
        from portamento.families.wenet.onnx_artifact import open_graph

        return open_graph(checkpoint, load_options)

    def settings(self, model: Model) -> Mapping[str, Setting]:
        from portamento.families.wenet.tokenizer import tokenizer_settings

        config: Config = model.config
        tokenizer = config._tokenizer
        settings = tokenizer_settings(tokenizer.kind, tokenizer.connect_symbol, tokenizer.stated)
        if not config.decoder:
            return settings
        presumed = [key for key in ("sos", "eos") if model.assumes(key)]
        return settings | parts.decoding_settings(config.sos, config.eos, config.reverse_weight, presumed)

    def loaded(self, model: Model, device: str | None = None) -> LoadedModel:
        from portamento.families.wenet import load

        config: Config = model.config
        runner = load.runner(model, device)
        own_parts = {parts.WHOLE: parts.whole_part(runner, separate=False)}
        if config.decoder:
            sizes = config.units, config.width
            own_parts[parts.DECODER] = parts.decoder_part(runner, *sizes, config.reverse_weight, separate=False)
        return LoadedModel(
            runner,
            CTC,
            model.front_end,
            least_samples(model),
            model.vocabulary,
            model.assumptions,
            partial(check_inputs, model),
            complete=partial(with_targets, model),
            hop_samples=hop_samples(model),
            streaming=streaming_of(config),
            rescoring=(config.eos, config.reverse_weight) if config.decoder else None,
            parts=own_parts,
        )
