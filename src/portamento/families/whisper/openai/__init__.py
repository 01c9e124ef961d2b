"""Whisper as openai-whisper saves it."""
