version: 1
description: The Flax layout of transformers 4 to the canonical naming
rules:
  - drop: "{part:quantizer|project_q|project_hid}.*"
    reason: used only in pretraining
  - from: ${head}.kernel
    to: head.weight
    transpose: [1, 0]
  - from: ${head}.bias
    to: head.bias
  - from: "${base}{layer*}.conv.kernel"
    to: "{layer*}.conv.weight"
    transpose: [2, 1, 0]
  - from: "${base}{layer*}.rel_attn_embed.embedding"
    to: "{layer*}.rel_attn_embed.weight"
  - from: "${base}{layer*}.{norm:layer_norm|final_layer_norm}.scale"
    to: "{layer*}.{norm}.weight"
  - from: "${base}{layer*}.kernel"
    to: "{layer*}.weight"
    transpose: [1, 0]
  # The positional conv keeps torch's layout there.
  - from: "${base}{layer*}.{tensor:bias|weight_g|weight_v|gru_rel_pos_const}"
    to: "{layer*}.{tensor}"
  - from: ${base}masked_spec_embed
    to: masked_spec_embed
