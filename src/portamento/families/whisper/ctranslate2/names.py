"""CTranslate2's variables, and the canonical tensors that each is made of."""

from portamento.families.whisper.config import (
    DECODER_POSITIONS,
    EMBEDDING,
    ENCODER_POSITIONS,
    OUTPUT_LAYER,
    Config,
)
from portamento.recipes.ledger import Plan
from portamento.tensors import Rounded, Shape, Tensor, Tensors, ops
from portamento.tensors.tensor import Bounds

STORED_EMBEDDING = "decoder/embeddings/weight"
STORED_OUTPUT_LAYER = "decoder/projection/weight"
KEY_BIAS = "k_proj.bias"
"""Whisper has none, and a stacked bias holds zeros in its place."""

_SELF_ATTENTION = {
    "self_attention/layer_norm": ("self_attn_layer_norm",),
    "self_attention/linear_0": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attention/linear_1": ("self_attn.out_proj",),
}
_CROSS_ATTENTION = {
    "attention/layer_norm": ("encoder_attn_layer_norm",),
    "attention/linear_0": ("encoder_attn.q_proj",),
    "attention/linear_1": ("encoder_attn.k_proj", "encoder_attn.v_proj"),
    "attention/linear_2": ("encoder_attn.out_proj",),
}
_FEED_FORWARD = {"ffn/layer_norm": ("final_layer_norm",), "ffn/linear_0": ("fc1",), "ffn/linear_1": ("fc2",)}


def parts_of(config: Config) -> dict[str, tuple[str, ...]]:
    """By variable: the canonical tensors that are stacked in it, along the first axis."""
    scopes: dict[str, tuple[str, ...]] = {"encoder/conv1": ("encoder.conv1",), "encoder/conv2": ("encoder.conv2",)}
    for side, stack, attentions in (
        ("encoder", config.encoder, _SELF_ATTENTION),
        ("decoder", config.decoder, _SELF_ATTENTION | _CROSS_ATTENTION),
    ):
        for number in range(stack.layers):
            for scope, modules in (attentions | _FEED_FORWARD).items():
                scopes[f"{side}/layer_{number}/{scope}"] = tuple(f"{side}.layers.{number}.{one}" for one in modules)
        scopes[f"{side}/layer_norm"] = (f"{side}.layer_norm",)
    parts: dict[str, tuple[str, ...]] = {
        "encoder/position_encodings/encodings": (ENCODER_POSITIONS,),
        "decoder/position_encodings/encodings": (DECODER_POSITIONS,),
        STORED_EMBEDDING: (EMBEDDING,),
        STORED_OUTPUT_LAYER: (EMBEDDING if config.tied else OUTPUT_LAYER,),
    }
    for scope, modules in scopes.items():
        weight, bias = ("gamma", "beta") if scope.endswith("layer_norm") else ("weight", "bias")
        parts[f"{scope}/{weight}"] = tuple(f"{module}.weight" for module in modules)
        parts[f"{scope}/{bias}"] = tuple(f"{module}.bias" for module in modules)
    return parts


def stored_shapes(config: Config) -> dict[str, Shape]:
    canonical = config.shapes()
    shapes = {}
    for variable, parts in parts_of(config).items():
        rows, *others = canonical[parts[-1]]
        shapes[variable] = (len(parts) * rows, *others)
    return shapes


def _unstacked(tensor: Tensor, count: int) -> list[Tensor]:
    """The parts of a rounded tensor keep their bounds."""
    parts = ops.split(tensor, 0, count)
    if not isinstance(tensor, Rounded):
        return parts

    def rounded(place: int, part: Tensor) -> Tensor:
        rows = slice(place * part.shape[0], (place + 1) * part.shape[0])

        def bounds() -> Bounds:
            least, most = tensor.bounds()
            return least[rows], most[rows]

        return Rounded(part.shape, part.dtype, part.read, tensor.scheme, bounds, tensor.knows_its_groups)

    return [rounded(place, part) for place, part in enumerate(parts)]


def to_canonical(variables: Tensors, config: Config) -> Plan:
    plan = Plan()
    for variable, names in parts_of(config).items():
        if variable == STORED_OUTPUT_LAYER and config.tied:
            plan.drop(variable, "it is the token embedding, under another name")
        elif len(names) == 1:
            plan.put((variable,), {names[0]: variables[variable]})
        else:
            parts = dict(zip(names, _unstacked(variables[variable], len(names)), strict=True))
            kept = {name: part for name, part in parts.items() if not name.endswith(KEY_BIAS)}
            how = "split" if len(kept) == len(parts) else "split, less the keys' bias, which changes no attention"
            plan.put((variable,), kept, how)
    return plan


def from_canonical(tensors: Tensors, config: Config) -> Plan:
    """The tensors of one variable must have one dtype."""
    plan = Plan()
    for variable, names in parts_of(config).items():
        sources = tuple(name for name in names if not name.endswith(KEY_BIAS))
        last = tensors[names[-1]]
        if variable == STORED_EMBEDDING and config.tied:
            plan.put(sources, dict.fromkeys((STORED_EMBEDDING, STORED_OUTPUT_LAYER), last))
        elif len(names) > 1:
            parts = [tensors[name] if name in sources else ops.constant(last.shape, last.dtype) for name in names]
            how = "stacked" if sources == names else "stacked, with zeros for the keys"
            plan.put(sources, {variable: ops.join(parts, 0)}, how)
        elif variable not in plan.tensors:
            plan.put(sources, {variable: last})
    return plan
