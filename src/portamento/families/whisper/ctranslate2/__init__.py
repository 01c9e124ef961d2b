"""Whisper as CTranslate2 stores it, and as faster-whisper runs it."""
