version: 1
description: The vocoder's weight norm, spelled as its released file has it
unmatched: keep
rules:
  - from: head.{conv*}.parametrizations.weight.original0
    to: head.{conv*}.weight_g
  - from: head.{conv*}.parametrizations.weight.original1
    to: head.{conv*}.weight_v
  - keep: head.noise_convs.*
  - from: head.{conv*}.weight
    to: ["head.{conv*}.weight_g", "head.{conv*}.weight_v"]
    weight_norm: unfold
    axis: 0
