version: 1
description: PaddleSpeech's names and layouts to WeNet's
rules:
  - drop: "*.{layer:concat_linear|concat_linear1|concat_linear2}.{tensor}"
    reason: never used, since concat_after is off
  - drop: "*.pe"
    reason: the sinusoid table is worked out from its formula
  - from: "{path*}.{layer:linear_q|linear_k|linear_v|linear_out|linear_pos|w_1|w_2|linear|output_layer|ctc_lo}.weight"
    to: "{path*}.{layer}.weight"
    transpose: [1, 0]
  - from: encoder.embed.out.0.weight
    to: encoder.embed.out.0.weight
    transpose: [1, 0]
  - from: "{path*}.norm._mean"
    to: "{path*}.norm.running_mean"
  - from: "{path*}.norm._variance"
    to: "{path*}.norm.running_var"
  - keep: "{part:encoder|decoder|ctc}.*"
