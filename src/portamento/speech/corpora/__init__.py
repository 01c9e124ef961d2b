"""The layouts that corpora come in, a module each. `speech.manifests` tells them apart."""
