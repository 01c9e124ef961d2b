"""The hand-written Flax and Paddle ports: their names for the reference's layers, and how they take its weights."""

import importlib
from typing import Any

import numpy as np

from .planting import layer_at

_NAMES = {
    ("flax", "causal"): "embed:entry stack:trunk blocks:levels attention_norm:pre attention:mixer mlp_norm:mid "
    "mlp:gated wq:to_q wk:to_k wv:to_v wo:to_out up:widen down:shrink norm:closing head:readout",
    ("flax", "codec"): "stem:opening conv:taps units:residuals snake:periodic wide:spread narrow:blend down:reduce "
    "up:expand transposed: last:to_audio smooth:",
    ("paddle", "conformer"): "embed:front encoders:cells norm_mha:ln_a norm_conv:ln_b norm_ff:ln_c norm_final:ln_d "
    "self_attn:attend linear_q:q linear_k:k linear_v:v linear_pos:lag linear_out:merge bias_u:content_bias "
    "bias_v:lag_bias conv_module:convolve pointwise1:expand depthwise:along_time norm:bn pointwise2:project "
    "feed_forward:ffn ctc:labeller ctc_lo:fc running_mean:_mean running_var:_variance",
    ("paddle", "masker"): "gru:rnn from_input:w_x gates:w_rz candidate:w_n mask:gain",
}


def twin(framework: str, model: str) -> Any:
    return getattr(importlib.import_module(f"{__package__}.models.in_{framework}"), model.title())()


def renamed(framework: str, model: str, path: str) -> str:
    names = dict(pair.split(":") for pair in _NAMES[framework, model].split())
    return ".".join(filter(None, (names.get(step, step) for step in path.split("."))))


def load(framework: str, model: str, port: Any, reference: Any) -> None:
    for name, tensor in reference.state_dict().items():
        if not tensor.is_floating_point():
            continue
        path, values = renamed(framework, model, name), tensor.numpy()
        if framework == "paddle":
            layer_at(port, path).set_value(np.ascontiguousarray(values.T if values.ndim == 2 else values))
        else:
            import jax.numpy as jnp

            variable = layer_at(port, path.replace(".weight", ".kernel" if values.ndim > 1 else ".scale"))
            variable.set_value(jnp.asarray(values.T.reshape(variable.shape)))
    port.eval()
