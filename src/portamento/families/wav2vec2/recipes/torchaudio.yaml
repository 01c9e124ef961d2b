version: 1
description: torchaudio's Wav2Vec2Model to the canonical naming
rules:
  - from: ${base}feature_extractor.{rest*}
    to: feature_extractor.{rest*}
  - from: ${base}encoder.feature_projection.{rest*}
    to: feature_projection.{rest*}

  - from: ${base}encoder.transformer.pos_conv_embed.conv.parametrizations.weight.original0
    to: encoder.pos_conv_embed.conv.weight_g
  - from: ${base}encoder.transformer.pos_conv_embed.conv.parametrizations.weight.original1
    to: encoder.pos_conv_embed.conv.weight_v
  - when: folded
    from: ${base}encoder.transformer.pos_conv_embed.conv.weight
    to: [encoder.pos_conv_embed.conv.weight_g, encoder.pos_conv_embed.conv.weight_v]
    weight_norm: unfold
    axis: 2

  - when: wavlm
    from: ${base}encoder.transformer.layers.{n}.attention.attention.in_proj_{tensor}
    to:
      - encoder.layers.{n}.attention.q_proj.{tensor}
      - encoder.layers.{n}.attention.k_proj.{tensor}
      - encoder.layers.{n}.attention.v_proj.{tensor}
    split: 0
  - when: wavlm
    from: ${base}encoder.transformer.layers.{n}.attention.attention.out_proj.{tensor}
    to: encoder.layers.{n}.attention.out_proj.{tensor}

  - from: ${base}encoder.transformer.{rest*}
    to: encoder.{rest*}
  - from: ${base}aux.{tensor}
    to: head.{tensor}
  - when: pretraining
    from: mask_generator.mask_embedding
    to: masked_spec_embed
  - drop: logit_generator.*
    reason: used only in pretraining
