"""Recognise and read a folder for mlx-whisper, whoever converted it. That needs no MLX."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from portamento import extras
from portamento.errors import PortamentoError
from portamento.families.companions import optional_settings
from portamento.families.whisper.config import FAMILY, Config, Generation
from portamento.families.whisper.layout import Layout
from portamento.families.whisper.mlx import folder, packing, positions
from portamento.families.whisper.mlx.folder import STRAY_TABLE, MlxFolder, folder_of
from portamento.families.whisper.mlx.names import ALIGNMENT_HEADS, CONFIG, from_mlx, to_mlx
from portamento.families.whisper.openai import dims, package
from portamento.families.whisper.openai.names import from_openai, openai_shapes
from portamento.model import Decoder, Divergence, FrontEnd, LoadedModel, LoadOptions, Model
from portamento.recipes.conform import conform
from portamento.recipes.ledger import Plan
from portamento.tensors import Checkpoint, Tensor, Tensors, ops
from portamento.tensors.dtypes import FLOAT16, FLOAT32

_FIRST_CONV = "encoder.conv1.weight"
_MARKS = (_FIRST_CONV, "decoder.token_embedding.weight", "encoder.blocks.0.mlp1.weight")
_NOT_WEIGHTS = {
    ALIGNMENT_HEADS: "a setting, and carried as one",
    STRAY_TABLE: "mlx-whisper never reads it",
    "decoder._mask": "the causal mask, which every runtime makes for itself",
}


def _weights(checkpoint: Checkpoint, bits: Mapping[str, int]) -> Plan:
    plan = packing.unpacked(checkpoint, bits)
    for name, reason in _NOT_WEIGHTS.items():
        if name in checkpoint:
            plan = plan.without([name], reason)
    return plan


def _recomputed_table(model: Model) -> Tensor:
    """By default the runtime computes in float16, and it can't where the weights are of any other dtype."""
    config: Config = model.config
    dtype = FLOAT16 if folder_of(model).dtype == FLOAT16 else FLOAT32
    return positions.recomputed((config.encoder.positions, config.width), dtype)


def _mlx_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    blanks = {name: ops.constant(shape, FLOAT32) for name, shape in openai_shapes(config.shapes()).items()}
    return {name: tensor.shape for name, tensor in to_mlx(blanks).tensors.items()}


class MLXLayout(Layout):
    name = "mlx"
    library = "mlx-whisper"

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return all(name in checkpoint for name in _MARKS)

    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        path = checkpoint.path
        settings_path = path.with_name(CONFIG)
        if load_options.config and not (load_options.gaps_only and settings_path.is_file()):
            settings_path = load_options.config
        settings = optional_settings(settings_path)
        bits = packing.bits_by_layer(checkpoint, settings.get(folder.QUANTIZATION), path)
        weights = _weights(checkpoint, bits).tensors
        shapes = {name: tensor.shape for name, tensor in from_mlx(weights).tensors.items()}
        settled = dims.settle(shapes, settings, path, load_options)
        conform(weights, _mlx_shapes(settled.config), path, "mlx-whisper's model", optional=[positions.TABLE])
        dtype = checkpoint[_FIRST_CONV].dtype
        config = replace(
            package.with_given_tokenizer(settled.config, load_options),
            generation=Generation(alignment_heads=folder.alignment_heads_in(checkpoint)),
            carried={"mlx": MlxFolder(settings, bits, dtype, checkpoint)},
        )
        return Model(
            FAMILY,
            self.name,
            checkpoint,
            config,
            FrontEnd(),
            assumptions=settled.assumptions,
            notes=(*settled.notes, *folder.file_notes(path), *folder.dtype_notes(dtype)),
            files=tuple(one for one in (settings_path, load_options.vocab) if one and one.is_file()),
            stated=folder.stated_in(settings_path, settings),
        )

    def unpacked(self, model: Model) -> Model:
        """With the position table too, so that the rounding of a source's can be taken out like any other."""
        tensors = packing.unpacked(model.checkpoint, folder_of(model).bits).tensors
        tensors.setdefault(positions.TABLE, _recomputed_table(model))
        return replace(model, checkpoint=replace(model.checkpoint, tensors=tensors))

    def canonical(self, model: Model) -> Plan:
        checkpoint, own = model.checkpoint, folder_of(model)
        plan = _weights(checkpoint, own.bits)
        dtype = checkpoint[_FIRST_CONV].dtype
        if positions.TABLE not in checkpoint:
            table = ops.cast(_recomputed_table(model), dtype, positions.TABLE)
            plan.make(positions.TABLE, table, "the sinusoids that mlx-whisper computes")
        for layer in (layer for layer in own.bits if f"{layer}.scales" in checkpoint):
            if dtype not in (own.dtype, FLOAT32):
                raise PortamentoError(
                    f"--dtype {dtype} would round the scales of this quantised model, and not its weights",
                    "Convert it with --dtype float32 first, and then cast that.",
                )
            name = f"{layer}.weight"
            plan.tensors[name] = ops.cast(plan.tensors[name], dtype, name)  # as MLX dequantises
        plan = plan.then(from_mlx(plan.tensors))
        return plan.then(from_openai(plan.tensors))

    def stand_in_state(self, model: Model) -> Tensors:
        state = {}
        for name, tensor in model.checkpoint.items():
            if name not in _NOT_WEIGHTS:
                own = name.replace("mlp1", "mlp.0").replace("mlp2", "mlp.2").replace("._positional", ".positional")
                # A conv's weight is (out, kernel, in) there.
                state[own] = ops.transpose(tensor, (0, 2, 1)) if len(tensor.shape) == 3 else tensor
        return state

    def loaded(self, model: Model, device: str | None) -> LoadedModel:
        return super().loaded(self.unpacked(model), device)

    def runtime(self, model: Model, threads: int) -> Decoder:
        extras.require("mlx_whisper", "running an mlx-whisper model")
        from portamento.families.whisper.mlx.runtime import InMLX

        return InMLX(model)

    def native(self, model: Model) -> Any:
        extras.require("mlx_whisper", "loading an mlx-whisper model")
        from portamento.families.whisper.mlx.runtime import network_of

        return network_of(model)

    def computes_positions(self, model: Model) -> bool:
        return positions.TABLE not in folder_of(model).checkpoint

    def defects(self, model: Model) -> list[Divergence]:
        return [*folder.defects(model), *package.defects(model.config, self.library)]
