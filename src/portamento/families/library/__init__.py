"""Any model whose class transformers or diffusers has, taken as it is."""
