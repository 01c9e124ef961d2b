"""Write a Whisper model as a folder for mlx-whisper. That needs no MLX."""

from typing import Any

import numpy as np

from portamento.backends.mlx import affine
from portamento.errors import PortamentoError
from portamento.families.whisper.config import Config
from portamento.families.whisper.mlx import positions
from portamento.families.whisper.mlx.folder import MODEL_TYPE, QUANTIZATION, dtype_notes
from portamento.families.whisper.mlx.layout import MLXLayout
from portamento.families.whisper.mlx.names import ALIGNMENT_HEADS, CONFIG, WEIGHTS, to_mlx
from portamento.families.whisper.mlx.packing import PARTS
from portamento.families.whisper.openai import package
from portamento.families.whisper.openai.dims import dims_of
from portamento.families.whisper.openai.names import to_openai
from portamento.families.whisper.source import canonical_of, generation_of, require_ids
from portamento.formats.text import json_text
from portamento.recipes.ledger import Plan
from portamento.recipes.precision import cast_weights
from portamento.targets.target import Bundle, Job, Target, WeightFile
from portamento.tensors import Held, Tensors
from portamento.tensors.dtypes import DTYPES, DType

_BITS = {"int8": 8, "int4": 4}
_GROUP_SIZES = (64, 32)  # MLX's default, and what is left for a width that it doesn't divide


def _with_only_trained_positions(plan: Plan) -> Plan:
    """Sinusoids are left to the runtime, so that such a folder is like any other converter's."""
    moved = positions.training_of(plan.tensors[positions.TABLE])
    if not moved:
        return plan.without([positions.TABLE], "sinusoids, which mlx-whisper computes for itself")
    plan.notes.append(
        f"The encoder's positions were trained, and are up to {moved:.2g} off the sinusoids. They are written as "
        f"{positions.TABLE}, which mlx-whisper loads. MLX leaves that name out when it saves the model again."
    )
    return plan


def _group_size(config: Config) -> int:
    size = next((size for size in _GROUP_SIZES if config.width % size == 0), None)
    if size is None:
        raise PortamentoError(
            f"MLX quantises in groups of {_GROUP_SIZES[-1]} or more, which don't divide a width of {config.width}",
            "Leave --quantize out.",
        )
    return size


def _quantised(tensors: Tensors, dtype: DType, bits: int, group_size: int) -> Plan:
    """The linear layers and the token embedding, as `mlx.nn.quantize` has it."""
    plan = Plan()
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if part == "weight" and len(tensor.shape) == 2:
            packed = affine.quantised(tensor, dtype, bits, group_size, name)
            parts = {f"{layer}.{part}": one for part, one in zip(PARTS, packed, strict=True)}
            plan.put((name,), parts, f"quantised to {bits} bits")
        else:
            plan.put((name,), {name: tensor})
    return plan


def _plan(job: Job) -> Bundle:
    assert job.model is not None
    config: Config = job.model.config
    require_ids(job)
    package.refuse_what_it_cannot_hold(job, MLXLayout.library)
    plan = canonical_of(job)
    plan = plan.then(to_openai(plan.tensors))
    plan = _with_only_trained_positions(plan.then(to_mlx(plan.tensors)))
    dtype = DTYPES[job.dtype or "float16"]
    settings: dict[str, Any] = {**dims_of(config), MODEL_TYPE: "whisper"}
    if job.quantize:
        grid = {"group_size": _group_size(config), "bits": _BITS[job.quantize]}
        plan = plan.then(_quantised(plan.tensors, dtype, **grid))
        settings[QUANTIZATION] = grid
    plan = plan.then(cast_weights(plan.tensors, dtype))
    generation, notes = generation_of(job)
    plan.make(ALIGNMENT_HEADS, Held(np.array(generation.alignment_heads, np.int64)), "the heads that time words")
    plan.notes += notes + package.decoding_notes(config, MLXLayout.library) + dtype_notes(dtype)
    weights = WeightFile(WEIGHTS, "safetensors", plan.tensors, metadata={"format": "mlx"})
    return Bundle(plan, [weights], texts={CONFIG: json_text(settings)})


MLX = Target(
    MLXLayout.name, _plan, runtime=True, schemes=tuple(_BITS), usage="mlx_whisper.load_models.load_model({port})"
)
