"""CTranslate2's variables under the stand-in's names. It shares nothing with `names`, which it checks."""

import re
from collections.abc import Mapping

from portamento.tensors import Tensor, Tensors, ops

_RENAMES = (
    (r"/layer_(\d+)/", r".blocks.\1."),
    (r"self_attention/layer_norm", "attn_ln"),
    (r"self_attention/linear_0", "attn.query+key+value"),
    (r"self_attention/linear_1", "attn.out"),
    (r"attention/layer_norm", "cross_attn_ln"),
    (r"attention/linear_0", "cross_attn.query"),
    (r"attention/linear_1", "cross_attn.key+value"),
    (r"attention/linear_2", "cross_attn.out"),
    (r"ffn/layer_norm", "mlp_ln"),
    (r"ffn/linear_0", "mlp.0"),
    (r"ffn/linear_1", "mlp.2"),
    (r"encoder/layer_norm", "encoder.ln_post"),
    (r"decoder/layer_norm", "decoder.ln"),
    (r"position_encodings/encodings", "positional_embedding"),
    (r"decoder/embeddings", "decoder.token_embedding"),
    (r"decoder/projection", "proj_out"),
    (r"gamma$", "weight"),
    (r"beta$", "bias"),
    (r"/", "."),
)


def state_of(variables: Mapping[str, Tensor], tied: bool) -> Tensors:
    state = {}
    for name, tensor in variables.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if stacked := re.search(r"\w+(\+\w+)+", name):
            projections = stacked[0].split("+")
            for projection, part in zip(projections, ops.split(tensor, 0, len(projections)), strict=True):
                state[name.replace(stacked[0], projection)] = part
        else:
            state[name] = tensor
    unused = ("key.bias", "proj_out.weight") if tied else ("key.bias",)
    return {name: tensor for name, tensor in state.items() if not name.endswith(unused)}
