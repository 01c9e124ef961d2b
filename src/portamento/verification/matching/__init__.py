"""Work out which tensors of one model become which of another, and write that down as a recipe."""
