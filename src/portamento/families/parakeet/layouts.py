"""The three namings of a model's tensors, and the way from each to the canonical one."""

from collections.abc import Collection
from functools import cache
from pathlib import Path

import numpy as np

from portamento.families.family import builtin_recipe
from portamento.families.parakeet.config import LSTM, SUBSAMPLING, Config
from portamento.recipes.ledger import Plan
from portamento.recipes.recipe import Recipe
from portamento.tensors import Checkpoint, Held, Tensors, ops
from portamento.tensors.dtypes import FLOAT32

NEMO, TRANSFORMERS, MLX = "nemo", "transformers", "mlx"
UNDROPPED_JOINT = "joint.joint_net.1.weight"


def layout_of(checkpoint: Checkpoint) -> str | None:
    if "encoder.subsampling.linear.weight" in checkpoint and "encoder.layers.0.self_attn.bias_u" in checkpoint:
        return TRANSFORMERS if any(name.startswith(("ctc_head.", "joint.")) for name in checkpoint) else None
    if not any(name.startswith(f"{SUBSAMPLING}.") for name in checkpoint):
        return None
    if not any(name.startswith(("decoder.decoder_layers.", "joint.")) for name in checkpoint):
        return None
    first_conv = checkpoint.get(f"{SUBSAMPLING}.conv.0.weight")
    return MLX if first_conv is not None and first_conv.shape[1:] == (3, 3, 1) else NEMO


@cache
def _whole_recipe(layout: str) -> Recipe:
    return builtin_recipe(Path(__file__).with_name("recipes") / f"{layout}.yaml", {})


def recipe_for(layout: str, config: Config, joint_has_dropout: bool = True) -> Recipe:
    return _whole_recipe(layout).for_variant([*config.heads, *(["dropout"] if joint_has_dropout else [])])


def second_biases(names: Collection[str]) -> dict[str, str]:
    """The LSTM's biases for its state, each by the name of the one for its input."""
    return {name: name.replace("bias_ih", "bias_hh") for name in names if name.startswith(f"{LSTM}.lstm.bias_ih")}


def split_like(source: Tensors, own: Tensors) -> Tensors:
    """An LSTM uses only the sum of its two biases. Where either model has just that, the sums are compared."""
    tensors = dict(source)
    for first, second in second_biases(source).items():
        if second not in own or own[second].shape != source[second].shape:
            continue
        wanted, found = (side[second].read().astype(FLOAT32) for side in (source, own))
        if wanted.any() != found.any():
            tensors[first] = Held(np.asarray(source[first].read().astype(FLOAT32) + wanted - found))
            tensors[second] = own[second]
    return tensors


def to_canonical(tensors: Tensors, layout: str, config: Config) -> Plan:
    plan = recipe_for(layout, config, UNDROPPED_JOINT not in tensors).apply(tensors)
    for first, second in second_biases(plan.tensors).items() if layout == MLX else ():
        zeros = ops.constant(plan.tensors[first].shape, plan.tensors[first].dtype)
        plan.make(second, zeros, "MLX has the sum of both biases in the first")
    return plan
