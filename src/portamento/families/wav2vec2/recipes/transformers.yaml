version: 1
description: transformers' Wav2Vec2, Hubert and WavLM classes to the canonical naming
rules:
  - from: ${base}encoder.pos_conv_embed.conv.parametrizations.weight.original0
    to: encoder.pos_conv_embed.conv.weight_g
  - from: ${base}encoder.pos_conv_embed.conv.parametrizations.weight.original1
    to: encoder.pos_conv_embed.conv.weight_v
  - when: folded
    from: ${base}encoder.pos_conv_embed.conv.weight
    to: [encoder.pos_conv_embed.conv.weight_g, encoder.pos_conv_embed.conv.weight_v]
    weight_norm: unfold
    axis: 2
  - from: "${base}{part:feature_extractor|feature_projection|encoder}.{rest*}"
    to: "{part}.{rest*}"
  - from: ${base}masked_spec_embed
    to: masked_spec_embed
  - from: ${head}.{tensor}
    to: head.{tensor}
  - drop: "{part:quantizer|project_q|project_hid}.*"
    reason: used only in pretraining
