version: 1
description: fairseq's wav2vec2 and HuBERT, and the original WavLM files, to the canonical naming
rules:
  - from: ${base}feature_extractor.conv_layers.{n}.0.{tensor}
    to: feature_extractor.conv_layers.{n}.conv.{tensor}
  - when: layer_norm
    from: ${base}feature_extractor.conv_layers.{n}.2.1.{tensor}
    to: feature_extractor.conv_layers.{n}.layer_norm.{tensor}
  - when: not layer_norm
    from: ${base}feature_extractor.conv_layers.{n}.2.{tensor}
    to: feature_extractor.conv_layers.{n}.layer_norm.{tensor}
  - from: ${base}layer_norm.{tensor}
    to: feature_projection.layer_norm.{tensor}
  - from: ${base}post_extract_proj.{tensor}
    to: feature_projection.projection.{tensor}
  - from: ${base}mask_emb
    to: masked_spec_embed

  - from: ${base}encoder.pos_conv.0.{tensor:weight_g|weight_v|bias}
    to: encoder.pos_conv_embed.conv.{tensor}
  - from: ${base}encoder.pos_conv.0.parametrizations.weight.original0
    to: encoder.pos_conv_embed.conv.weight_g
  - from: ${base}encoder.pos_conv.0.parametrizations.weight.original1
    to: encoder.pos_conv_embed.conv.weight_v
  - when: folded
    from: ${base}encoder.pos_conv.0.weight
    to: [encoder.pos_conv_embed.conv.weight_g, encoder.pos_conv_embed.conv.weight_v]
    weight_norm: unfold
    axis: 2
  - from: ${base}encoder.layer_norm.{tensor}
    to: encoder.layer_norm.{tensor}

  - from: ${base}encoder.layers.{n}.self_attn.{part:q_proj|k_proj|v_proj|out_proj}.{tensor}
    to: encoder.layers.{n}.attention.{part}.{tensor}
  - from: ${base}encoder.layers.{n}.self_attn.relative_attention_bias.weight
    to: encoder.layers.{n}.attention.rel_attn_embed.weight
  - from: ${base}encoder.layers.{n}.self_attn.grep_linear.{tensor}
    to: encoder.layers.{n}.attention.gru_rel_pos_linear.{tensor}
  - from: ${base}encoder.layers.{n}.self_attn.grep_a
    to: encoder.layers.{n}.attention.gru_rel_pos_const
  - from: ${base}encoder.layers.{n}.self_attn_layer_norm.{tensor}
    to: encoder.layers.{n}.layer_norm.{tensor}
  - from: ${base}encoder.layers.{n}.fc1.{tensor}
    to: encoder.layers.{n}.feed_forward.intermediate_dense.{tensor}
  - from: ${base}encoder.layers.{n}.fc2.{tensor}
    to: encoder.layers.{n}.feed_forward.output_dense.{tensor}
  - from: ${base}encoder.layers.{n}.final_layer_norm.{tensor}
    to: encoder.layers.{n}.final_layer_norm.{tensor}

  - from: w2v_encoder.proj.{tensor}
    to: head.{tensor}
  - drop:
      - "${base}{part:quantizer|project_q|final_proj|target_glu}.*"
      - ${base}label_embs_concat
    reason: used only in pretraining
