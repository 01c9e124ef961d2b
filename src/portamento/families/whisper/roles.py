"""The canonical name of each layer that has one of OpenAI's names. It pairs layers, and moves no weight."""

from portamento.families.whisper.config import Config

_OUTSIDE_THE_BLOCKS = {
    "encoder.conv1": "encoder.conv1",
    "encoder.conv2": "encoder.conv2",
    "encoder.positional_embedding": "encoder.embed_positions",
    "encoder.ln_post": "encoder.layer_norm",
    "encoder": "encoder",
    "decoder.token_embedding": "decoder.embed_tokens",
    "decoder.positional_embedding": "decoder.embed_positions",
    "decoder.ln": "decoder.layer_norm",
    "decoder": "decoder",
    "proj_out": "proj_out",
}
_IN_A_BLOCK = {"mlp_ln": "final_layer_norm", "mlp.0": "fc1", "mlp.1": "activation_fn", "mlp.2": "fc2"}
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}
_ATTENTIONS = {"encoder": {"attn": "self_attn"}, "decoder": {"attn": "self_attn", "cross_attn": "encoder_attn"}}


def roles_of(config: Config) -> dict[str, str]:
    """By path."""
    roles = dict(_OUTSIDE_THE_BLOCKS)
    for side, stack in (("encoder", config.encoder), ("decoder", config.decoder)):
        inside = dict(_IN_A_BLOCK)
        for attention, role in _ATTENTIONS[side].items():
            inside |= {attention: role, f"{attention}_ln": f"{role}_layer_norm"}
            inside |= {f"{attention}.{path}": f"{role}.{part}" for path, part in _PROJECTIONS.items()}
        for number in range(stack.layers):
            block, layer = f"{side}.blocks.{number}", f"{side}.layers.{number}"
            roles[block] = layer
            roles |= {f"{block}.{path}": f"{layer}.{role}" for path, role in inside.items()}
    return roles
