version: 1
description: mlx-whisper's names and axes to OpenAI's
unmatched: keep
rules:
  - from: "encoder.{conv:conv1|conv2}.weight"
    to: "encoder.{conv}.weight"
    transpose: [0, 2, 1]
  - from: encoder._positional_embedding
    to: encoder.positional_embedding
  - from: "{block*}.mlp1.{tensor}"
    to: "{block*}.mlp.0.{tensor}"
  - from: "{block*}.mlp2.{tensor}"
    to: "{block*}.mlp.2.{tensor}"
