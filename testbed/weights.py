"""Random weights that can show a fault."""

import torch


def shaken(model, seed=0):
    """In evaluation mode, with biases, norms and running statistics moved off their defaults."""
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.squeeze().ndim <= 1:
                noise = torch.randn(tensor.shape, generator=random)
                tensor += 0.2 * (noise.abs() if name.endswith("var") else noise)
    return model.eval()
