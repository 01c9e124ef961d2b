"""One module's factors, held to its weight and to the config, as an update."""

import math
import re
from collections.abc import Mapping

from portamento.errors import PortamentoError, some
from portamento.recipes.peft.adapter import TOKENS, Adapter
from portamento.recipes.peft.config import MERGE_WITH_PEFT
from portamento.recipes.peft.patterns import LayerChoice
from portamento.recipes.peft.update import LowRank
from portamento.tensors import Shape, Tensor

_MAGNITUDE = "lora_magnitude_vector"
_SAVED_TOGETHER = "Are the config and the tensors from the same save?"


def another_base(adapter: Adapter, cause: str) -> PortamentoError:
    base = adapter.config.base_model_name_or_path
    advice = f"It was trained on {base}: give that as the model." if base else "Give the model that it was trained on."
    return PortamentoError(f"the adapter {adapter.path.parent} is for another base: {cause}", advice)


def low_rank(adapter: Adapter, module: str, choice: LayerChoice, name: str, base: Mapping[str, Tensor]) -> LowRank:
    """`name` is that of the module's weight in `base`."""
    config, factors = adapter.config, adapter.factors[module]
    is_embedding = "lora_embedding_A" in factors
    pair = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A", "lora_B")
    _check_roles(adapter, module, pair)
    down, up = (factors[role] for role in pair)
    if len(down.shape) < 2 or len(up.shape) < 2:
        raise PortamentoError(f"the factors of {module} have shapes {down.shape} and {up.shape}", _SAVED_TOGETHER)
    rank, outputs = down.shape[0], up.shape[0]
    if len(up.shape) > 2 and up.shape[1] < rank:
        raise PortamentoError(
            f"{module} is a conv in groups, and its adapter mixes the groups, so no weight of its shape can hold that",
            "PEFT can't merge it either. Train the adapter without this layer, or with it in modules_to_save.",
        )
    pruned = config.peft_type == "ADALORA" and rank < choice.rank
    if (rank != choice.rank and not pruned) or math.prod(up.shape[1:]) != rank:
        raise PortamentoError(
            f"{adapter.config_path} gives {module} rank {choice.rank}, and its factors are {up.shape} and {down.shape}",
            _SAVED_TOGETHER,
        )
    weight, fitting = base[name], (outputs, *down.shape[1:])
    transposed = is_embedding or _is_transposed(adapter, module, name, fitting, base)
    if transposed:
        fitting = fitting[::-1]
    flat = (weight.shape[0], math.prod(weight.shape[1:])) if len(weight.shape) > 2 else None
    if fitting != weight.shape and not (config.peft_type == "ADALORA" and fitting == flat):
        raise another_base(adapter, f"it changes a weight of shape {fitting}, and {name} has {weight.shape}")
    for role, size in ((_MAGNITUDE, outputs), ("lora_B.bias", outputs), ("lora_E", rank)):
        if role in factors and factors[role].size != size:
            raise PortamentoError(f"{module}.{role} has {factors[role].size} values, not {size}", _SAVED_TOGETHER)
    return LowRank(down, up, _scale(adapter, choice), transposed, factors.get(_MAGNITUDE), factors.get("lora_E"))


def _check_roles(adapter: Adapter, module: str, pair: tuple[str, str]) -> None:
    needed, allowed = set(pair), {"lora_B.bias"}
    if adapter.config.peft_type == "ADALORA":
        needed, allowed = {*pair, "lora_E"}, {"ranknum"}
    elif adapter.config.use_dora:
        needed, allowed = {*pair, _MAGNITUDE}, set()
    roles = set(adapter.factors[module])
    if missing := sorted(needed - roles):
        raise PortamentoError(f"{adapter.path} lacks {module}.{missing[0]}", _SAVED_TOGETHER)
    if unused := sorted(roles - needed - allowed):
        raise PortamentoError(
            f"{adapter.path} has {module}.{unused[0]}, for which its config has no use", _SAVED_TOGETHER
        )


def _scale(adapter: Adapter, choice: LayerChoice) -> float:
    if adapter.config.peft_type == "ADALORA":
        return (choice.alpha if choice.alpha > 0 else choice.rank) / (choice.rank + 1e-5)
    return choice.alpha / (math.sqrt(choice.rank) if adapter.config.use_rslora else choice.rank)


def _is_transposed(adapter: Adapter, module: str, name: str, fitting: Shape, base: Mapping[str, Tensor]) -> bool:
    """PEFT goes by each layer's class, and saves as fan_in_fan_out only what was true of the last one."""
    in_torchs_attention = name.endswith(".in_proj_weight") or adapter.owners[module] != module
    if len(fitting) != 2 or in_torchs_attention:
        return False
    if fitting[0] != fitting[1]:
        return base[name].shape == fitting[::-1]
    stated = adapter.config.fan_in_fan_out
    known = {other: found for other in base if (found := _bias_says_transposed(other, base)) is not None}
    if set(known.values()) <= {False} and not stated:
        return False
    parent = name.rsplit(".", 2)[0] if name.count(".") > 1 else None
    siblings = {found for other, found in known.items() if other.rsplit(".", 2)[0] == parent}
    of_one_kind = len(set(map(kin, adapter.factors))) == 1
    if siblings == {stated} or (of_one_kind and siblings != {not stated}):
        return stated
    if siblings == {not stated} and not of_one_kind and True in known.values():
        return not stated
    if not siblings and set(known.values()) == {stated}:
        return stated
    raise PortamentoError(
        f"{name} is square, and neither fan_in_fan_out nor the layers beside it show whether it is stored transposed",
        f"If the adapted layers are all linear, set fan_in_fan_out to false in {adapter.config_path}.",
        MERGE_WITH_PEFT,
    )


def _bias_says_transposed(name: str, base: Mapping[str, Tensor]) -> bool | None:
    shape, bias = base[name].shape, base.get(name.removesuffix("weight") + "bias")
    if len(shape) != 2 or shape[0] == shape[1] or bias is None or bias.size not in shape:
        return None
    return bias.size == shape[1]


def refuse_attention_among_transposed(adapter: Adapter, updates: Mapping[str, LowRank]) -> None:
    """PEFT lets the out_proj of torch's attention inherit fan_in_fan_out from whichever layer came before it."""
    inner = [module for module in updates if adapter.owners[module] != module]
    transposed = any(one.transposed and "lora_A" in adapter.factors[module] for module, one in updates.items())
    if inner and (transposed or adapter.config.fan_in_fan_out):
        raise PortamentoError(
            f"the adapter has transposed layers, and its files don't say if {inner[0]} was taken for one",
            MERGE_WITH_PEFT,
        )


def token_indices(adapter: Adapter, module: str, weight: Tensor) -> list[int]:
    """The rows that a module's trainable tokens replace."""
    factors, stated = adapter.factors[module], adapter.config.trainable_token_indices
    if isinstance(stated, dict):
        own = [indices for ending, indices in stated.items() if f".{module}".endswith(f".{ending}")]
        stated = next(iter(own or stated.values()), [])  # a tied output layer follows the embedding
    if len(factors) > 1:
        raise PortamentoError(f"{module} has both trainable tokens and {some(factors)}", MERGE_WITH_PEFT)
    if factors[TOKENS].shape[:1] != (len(set(stated)),) or len(set(stated)) != len(stated):
        raise PortamentoError(
            f"{module} has tokens of shape {factors[TOKENS].shape}, and {len(stated)} trainable_token_indices",
            _SAVED_TOGETHER,
        )
    if factors[TOKENS].shape[1:] != weight.shape[1:] or not all(0 <= index < weight.shape[0] for index in stated):
        raise another_base(adapter, f"its tokens {some(stated)} don't fit {module}, of shape {weight.shape}")
    return stated


def described(adapter: Adapter, update: LowRank) -> str:
    """For the ledger."""
    config = adapter.config
    kind = "AdaLoRA" if config.peft_type == "ADALORA" else "DoRA" if config.use_dora else "LoRA"
    if config.use_rslora and kind != "AdaLoRA":
        kind = f"rank-stabilised {kind}"
    return f"{kind} merged (rank {update.down.shape[0]}, scale {update.scale:.6g})"


def kin(module: str) -> str:
    """The same for a module of every layer."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "N", module)
