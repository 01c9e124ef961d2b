"""Whisper, of every size: one subfolder for each library or runtime that holds it."""
