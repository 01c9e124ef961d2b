"""NeMo's Conformers and FastConformers, with a CTC, RNN-T or TDT head, or two of them. Parakeet is the best known."""
