"""WeNet Conformer and Transformer models of every era, and their PaddleSpeech ports."""
