"""whisper.cpp's model file, which is ggml's first container and not GGUF."""
