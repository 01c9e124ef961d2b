"""Traces, pairing of layers, comparison and diagnosis. Nothing here knows a model family."""
