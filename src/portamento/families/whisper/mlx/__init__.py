"""Whisper as mlx-whisper loads it."""
