version: 1
description: OpenAI's names for Whisper's tensors, which whisper.cpp and MLX start from too, to the canonical naming
unmatched: keep
rules:
  - keep: "encoder.{conv:conv1|conv2}.{tensor}"
  - from: "{side:encoder|decoder}.positional_embedding"
    to: "{side}.embed_positions.weight"
  - from: decoder.token_embedding.weight
    to: decoder.embed_tokens.weight
  - from: encoder.ln_post.{tensor}
    to: encoder.layer_norm.{tensor}
  - from: decoder.ln.{tensor}
    to: decoder.layer_norm.{tensor}

  - from: "{side}.blocks.{n}.attn_ln.{tensor}"
    to: "{side}.layers.{n}.self_attn_layer_norm.{tensor}"
  - from: "{side}.blocks.{n}.attn.query.{tensor}"
    to: "{side}.layers.{n}.self_attn.q_proj.{tensor}"
  - from: "{side}.blocks.{n}.attn.key.{tensor}"
    to: "{side}.layers.{n}.self_attn.k_proj.{tensor}"
  - from: "{side}.blocks.{n}.attn.value.{tensor}"
    to: "{side}.layers.{n}.self_attn.v_proj.{tensor}"
  - from: "{side}.blocks.{n}.attn.out.{tensor}"
    to: "{side}.layers.{n}.self_attn.out_proj.{tensor}"

  - from: "{side}.blocks.{n}.cross_attn_ln.{tensor}"
    to: "{side}.layers.{n}.encoder_attn_layer_norm.{tensor}"
  - from: "{side}.blocks.{n}.cross_attn.query.{tensor}"
    to: "{side}.layers.{n}.encoder_attn.q_proj.{tensor}"
  - from: "{side}.blocks.{n}.cross_attn.key.{tensor}"
    to: "{side}.layers.{n}.encoder_attn.k_proj.{tensor}"
  - from: "{side}.blocks.{n}.cross_attn.value.{tensor}"
    to: "{side}.layers.{n}.encoder_attn.v_proj.{tensor}"
  - from: "{side}.blocks.{n}.cross_attn.out.{tensor}"
    to: "{side}.layers.{n}.encoder_attn.out_proj.{tensor}"

  - from: "{side}.blocks.{n}.mlp_ln.{tensor}"
    to: "{side}.layers.{n}.final_layer_norm.{tensor}"
  - from: "{side}.blocks.{n}.mlp.0.{tensor}"
    to: "{side}.layers.{n}.fc1.{tensor}"
  - from: "{side}.blocks.{n}.mlp.2.{tensor}"
    to: "{side}.layers.{n}.fc2.{tensor}"
