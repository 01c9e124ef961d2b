"""Small torch models as ONNX files, and what onnxruntime's own tools make of those."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization
from torch import nn

from portamento.backends.onnx.artifact import OnnxArtifact
from portamento.formats.reading import read_file

FEATURES = np.random.default_rng(0).standard_normal((2, 9, 16), np.float32)
TOKENS = np.random.default_rng(0).integers(30, size=(2, 9))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))
        self.norm, self.last_norm = nn.LayerNorm(16), nn.LayerNorm(16)
        self.fc1, self.act, self.fc2 = nn.Linear(16, 40), nn.GELU(), nn.Linear(40, 16)

    def forward(self, x):
        scores = self.q(x) @ self.k(x).transpose(1, 2) * 0.3
        x = self.norm(x + scores.softmax(-1) @ self.v(x))
        return self.last_norm(x + self.fc2(self.act(self.fc1(x))))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.relu = nn.Conv1d(16, 16, 3, padding=1), nn.ReLU()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(16, 5)

    def forward(self, x):
        x = self.relu(self.conv(x.transpose(1, 2))).transpose(1, 2)
        for block in self.blocks:
            x = block(x)
        return self.head(x[:, 0]), x


class Convs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.relu6 = nn.Conv1d(9, 8, 3), nn.ReLU6()
        self.second, self.hardtanh = nn.Conv1d(8, 8, 3, padding=1), nn.Hardtanh()
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = nn.functional.max_pool1d(self.relu6(self.first(x * 5)), 2)
        x = torch.cat([self.hardtanh(self.second(x)), x.sigmoid()], 1)
        x = nn.functional.leaky_relu(nn.functional.pad(x, (1, 0)), 0.2)
        return self.head(nn.functional.adaptive_avg_pool1d(x, 1).flatten(1)).relu()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, 32), nn.Linear(24, 5)
        self.rnn = nn.LSTM(32, 12, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


def trained(kind):
    torch.manual_seed(0)
    model = kind().eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def exported(model, path, x=FEATURES, **options):
    options = {"dynamo": False, "dynamic_axes": {"x": {0: "batch"}}, "opset_version": 17} | options
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.from_numpy(x),), path, input_names=["x"], verbose=False, **options)
    return path


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_suffix(".optimised.onnx"))
    onnxruntime.InferenceSession(path, options)
    return path.with_suffix(".optimised.onnx")


def dynamic(path, **options):
    quantization.quantize_dynamic(path, path.with_suffix(".dynamic.onnx"), **options)
    return path.with_suffix(".dynamic.onnx")


def static(path, x=FEATURES, **options):
    class Calibration(quantization.CalibrationDataReader):
        feeds = iter([{"x": x}])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(path, path.with_suffix(".static.onnx"), Calibration(), **options)
    return path.with_suffix(".static.onnx")


def written(path, text, **constants):
    """A graph from ONNX's own text format."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19, "local": 1, "com.microsoft": 1]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in constants.items())
    onnx.save(model, path)
    return path


def with_constant(path, name, change):
    """A copy in which one initialiser is changed."""
    model = onnx.load(path)
    (tensor,) = (one for one in model.graph.initializer if one.name == name)
    values = np.asarray(change(numpy_helper.to_array(tensor)), helper.tensor_dtype_to_np_dtype(tensor.data_type))
    tensor.CopyFrom(numpy_helper.from_array(values, name))
    onnx.save(model, path.with_suffix(".changed.onnx"))
    return path.with_suffix(".changed.onnx")


def opened(path):
    return OnnxArtifact(read_file(path))


def tapped(runner, inputs, *overrides):
    layers = {}
    outputs = runner.run(inputs, layers.__setitem__, *overrides)
    return layers, outputs


def apart(a, b):
    return float(np.abs(a - b).max() / np.abs(a).max())
