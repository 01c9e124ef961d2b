"""Real converters' ports have every original found, and a fault in one survives that."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from portamento.backends.coreml.artifact import ProgramArtifact
from portamento.backends.live import LiveArtifact
from portamento.backends.onnx.artifact import OnnxArtifact
from portamento.formats.reading import open_checkpoint
from portamento.verification.originals import find_originals

FEATURES = torch.randn(1, 12, 20, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(12, 16, 3), nn.BatchNorm1d(16, eps=3e-4)
        self.up = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(16, 12, 4, 2))
        self.rnn, self.head = nn.LSTM(12, 10, batch_first=True, bidirectional=True), nn.Linear(20, 6)

    def forward(self, x):
        x = self.up(nn.functional.leaky_relu(self.norm(self.conv(x)), 0.137))
        return self.head(self.rnn(x.transpose(1, 2))[0] * 7**-0.5)


def exported(model, folder):
    torch.onnx.export(model, (FEATURES,), folder / "float.onnx", input_names=["x"], dynamo=False)
    return folder / "float.onnx"


def torch_half(model, _):
    return LiveArtifact(model.half(), {})


def onnx_half(model, folder):
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(exported(model, folder)), keep_io_types=True), folder / "port.onnx")
    return OnnxArtifact(open_checkpoint(folder / "port.onnx"))


def onnx_int8(model, folder):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(exported(model, folder), folder / "port.onnx", ["Conv", "LSTM", "MatMul"])
    return OnnxArtifact(open_checkpoint(folder / "port.onnx"))


def core_ml_palette(model, folder):
    ct = pytest.importorskip("coremltools")
    from coremltools.optimize import coreml as compress

    traced, inputs = torch.jit.trace(model, FEATURES), [ct.TensorType("x", FEATURES.shape)]
    program = ct.convert(traced, inputs=inputs, minimum_deployment_target=ct.target.iOS17, skip_model_load=True)
    config = compress.OptimizationConfig(compress.OpPalettizerConfig(mode="uniform", nbits=4, weight_threshold=100))
    compress.palettize_weights(program, config).save(str(folder / "port.mlpackage"))
    return ProgramArtifact(open_checkpoint(folder / "port.mlpackage"))


@pytest.mark.parametrize("lost_bias", [False, True])
@pytest.mark.parametrize("convert", [torch_half, onnx_half, onnx_int8, core_ml_palette])
def test_without_its_rounding_a_port_is_the_float_model_that_it_was_made_from(convert, lost_bias, tmp_path):
    torch.manual_seed(0)
    model = Net().eval()
    for name, tensor in model.norm.state_dict().items():
        if tensor.ndim:
            tensor.uniform_(*((0.01, 0.05) if name == "running_var" else (0.5, 1.5)))
    made_from = copy.deepcopy(model)
    if lost_bias:
        made_from.conv.bias.data.zero_()
    with torch.no_grad():
        wanted = made_from(FEATURES).numpy()
        assert np.allclose(wanted, model(FEATURES), atol=1e-3) != lost_bias

    reference, inputs = LiveArtifact(model, {}), {"x": FEATURES.numpy()}
    rounding = convert(made_from, tmp_path).rounding()
    found = find_originals(
        rounding.tensors,
        reference.weights(),
        constants=lambda: reference.load().runner.constants(inputs),
        epsilons=lambda: {"norm": model.norm.eps},
    )
    assert found.lost == ()
    (output,) = rounding.without(found.exact).load().runner.run(inputs).values()
    np.testing.assert_allclose(output, wanted, atol=2e-6)
