"""A user's files: a class in a .py file, its checkpoint, and inputs."""

import runpy
import textwrap

import numpy as np
import torch

NET = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 6, 64, 32)
        self.norm = nn.BatchNorm1d(6)
        self.drop = nn.Dropout()
        self.head = nn.Linear(6, 4)

    def forward(self, x):
        hidden = self.norm(self.conv(x[:, None])).tanh()
        return self.head(self.drop(hidden).transpose(1, 2))
"""


def write(path, *sources):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(textwrap.dedent, sources)))
    return path


def trained(model):
    """With every float tensor off its default."""
    generator = torch.Generator().manual_seed(7)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.2 * torch.rand(tensor.shape, generator=generator)
    return model.eval()


def built(path, name="Net"):
    return trained(runpy.run_path(str(path))[name]())


def export(model, inputs, path, names=None, free=None):
    torch.onnx.export(model, inputs, path, dynamo=False, input_names=names, dynamic_axes=free)
    return path


def project(folder):
    """model.py, last.ckpt as Lightning saves it, and x.npz."""
    model = built(write(folder / "model.py", NET))
    state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()} | {"loss.weight": torch.ones(4)}
    moments = [{"state": {0: {"exp_avg": torch.ones(2)}}}]
    torch.save({"state_dict": state, "optimizer_states": moments, "epoch": 3}, folder / "last.ckpt")
    np.savez(folder / "x.npz", x=np.random.default_rng(0).standard_normal((1, 400), np.float32))
    return model
