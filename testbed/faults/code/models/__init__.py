"""Small speech models in ordinary source files, each in its own style. Faults are planted in copies of these."""
