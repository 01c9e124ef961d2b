"""wav2vec2, MMS, HuBERT and WavLM."""
