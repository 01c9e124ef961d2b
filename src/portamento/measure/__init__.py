"""Corpus evaluation, and the search for what each layer's precision costs. Nothing here knows a family."""
