"""Whisper as whisper.cpp has it: one ggml file."""
