"""Write a checkpoint for the spotter, and convert it for the port, with one mistake."""

import numpy as np
import torch
from model import Spotter

torch.manual_seed(0)
trained = Spotter().state_dict()
torch.save({"state_dict": trained}, "last.ckpt")

# Paddle keeps a linear layer's weight as (in, out). Going by the shape misses the one that is square.
converted = {name: tensor.numpy() for name, tensor in trained.items()}
converted["head.weight"] = converted["head.weight"].T
np.savez("port.npz", **converted)
