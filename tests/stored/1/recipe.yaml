version: 1
description: Matched by value
rules:
- from: aux.{path*}
  to: lm_head.{path*}
- from: encoder.feature_projection.{path*}
  to: wav2vec2.feature_projection.{path*}
- from: encoder.transformer.{rest*}
  to: wav2vec2.encoder.{rest*}
- from: feature_extractor.{path*}
  to: wav2vec2.feature_extractor.{path*}
