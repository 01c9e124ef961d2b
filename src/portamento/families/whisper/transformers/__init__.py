"""Whisper as transformers saves it."""
