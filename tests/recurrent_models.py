"""One recurrent network in each framework, and torch's weights put into the others by hand."""

import mlx.core as mx
import mlx.nn as mn
import numpy as np
import paddle
import torch
from flax import nnx
from torch import nn

X = torch.randn(2, 5, 6, generator=torch.Generator().manual_seed(1))
UNITS = 8


class Torch(nn.Module):
    def __init__(self, kind, layers=2, both=True, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.rnn = getattr(nn, kind)(6, UNITS, layers, batch_first=True, bidirectional=both)
        self.head = nn.Linear(UNITS * (1 + both), 3)
        self.eval()

    def forward(self, x):
        return self.head(self.rnn(x)[0])


class Paddle(paddle.nn.Layer):
    def __init__(self, kind):
        super().__init__()
        self.rnn = getattr(paddle.nn, kind)(6, UNITS, 2, direction="bidirect")
        self.head = paddle.nn.Linear(2 * UNITS, 3)
        self.eval()

    def forward(self, x):
        return self.head(self.rnn(x)[0])


class Flax(nnx.Module):
    def __init__(self, cell):
        rngs = nnx.Rngs(0)

        def one_way(width):
            return nnx.RNN(getattr(nnx, cell)(width, UNITS, rngs=rngs))

        self.layers = nnx.List([nnx.Bidirectional(one_way(width), one_way(width)) for width in (6, 2 * UNITS)])
        self.head = nnx.Linear(2 * UNITS, 3, rngs=rngs)

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class MlxLayer(mn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.forward, self.backward = getattr(mn, kind)(width, UNITS), getattr(mn, kind)(width, UNITS)

    def __call__(self, x):
        backward, forward = self.backward(x[:, ::-1]), self.forward(x)
        if isinstance(forward, tuple):
            backward, forward = backward[0], forward[0]
        return mx.concatenate([forward, backward[:, ::-1]], -1)


class Mlx(mn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = [MlxLayer(kind, width) for width in (6, 2 * UNITS)]
        self.head = mn.Linear(2 * UNITS, 3)
        self.eval()

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def cells(model):
    """Each cell's layer, whether it runs backwards, and its two matrices and two biases."""
    state = {name: tensor.numpy().copy() for name, tensor in model.rnn.state_dict().items()}
    for layer in range(2):
        for way in ("", "_reverse"):
            parts = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            yield layer, bool(way), [state[f"{part}_l{layer}{way}"] for part in parts]


def head(model):
    return model.head.weight.detach().numpy(), model.head.bias.detach().numpy()


def to_paddle(model):
    port = Paddle(type(model.rnn).__name__)
    for name, tensor in model.state_dict().items():
        port.state_dict()[name].set_value(np.ascontiguousarray(tensor.numpy().T if name == "head.weight" else tensor))
    return port


def to_flax(model, cell=None):
    """Flax's GRU has no hidden bias, so the candidate's is lost."""
    is_gru = isinstance(model.rnn, nn.GRU)
    port = Flax(cell or ("GRUCell" if is_gru else "OptimizedLSTMCell"))
    for layer, backward, (inputs, hidden, first, second) in cells(model):
        own = (port.layers[layer].backward_rnn if backward else port.layers[layer].forward_rnn).cell
        if cell == "LSTMCell":
            gates = zip(*(np.split(one, 4) for one in (inputs, hidden, first + second)), strict=True)
            layers = (own.ii, own.hi), (own.if_, own.hf), (own.ig, own.hg), (own.io, own.ho)
            for (of_input, of_state), (w, u, b) in zip(layers, gates, strict=True):
                of_input.kernel[...], of_state.kernel[...], of_state.bias[...] = w.T, u.T, b
            continue
        own.dense_i.kernel[...], own.dense_h.kernel[...] = inputs.T, hidden.T
        second[2 * UNITS :] *= not is_gru
        (own.dense_i if is_gru else own.dense_h).bias[...] = first + second
    port.head.kernel[...], port.head.bias[...] = head(model)[0].T, head(model)[1]
    return port


def to_mlx(model):
    port = Mlx(type(model.rnn).__name__)
    for layer, backward, (inputs, hidden, first, second) in cells(model):
        own = port.layers[layer].backward if backward else port.layers[layer].forward
        own.Wx, own.Wh = mx.array(inputs), mx.array(hidden)
        if isinstance(own, mn.GRU):
            own.bhn = mx.array(second[2 * UNITS :])
            second[2 * UNITS :] = 0
            own.b = mx.array(first + second)
        else:
            own.bias = mx.array(first + second)
    port.head.weight, port.head.bias = map(mx.array, head(model))
    return port


def to_onnx(model, path, x=X):
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamic_axes={"x": {1: "frames"}}, dynamo=False)
    model.eval()
    return path


def to_core_ml(model, path, x=X):
    import coremltools as ct

    traced, inputs = torch.jit.trace(model, x), [ct.TensorType("x", x.shape)]
    ct.convert(traced, inputs=inputs, convert_to="mlprogram", skip_model_load=True).save(str(path))
    return path


def ported(model, framework, folder):
    if framework == "onnx":
        return to_onnx(model, folder / "port.onnx")
    if framework == "coreml":
        return to_core_ml(model, folder / "port.mlpackage")
    if framework == "flax by gate":
        return to_flax(model, "LSTMCell")
    return {"torch": lambda model: model, "paddle": to_paddle, "flax": to_flax, "mlx": to_mlx}[framework](model)
