"""Ports that coremltools made and compressed, right and wrong. It folds the batch norm into the conv before it."""

import copy
import warnings

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.optimize import coreml as optimize
from torch import nn

import portamento
from testbed.weights import shaken

FEATURES = torch.randn(1, 40, 48, generator=torch.Generator().manual_seed(0))
LARGE = {"weight_threshold": 10_000}  # below this, coremltools' k-means needs scikit-learn
COMPRESSIONS = {
    "float16": None,
    "int8": optimize.OpLinearQuantizerConfig(weight_threshold=256),
    "int4": optimize.OpLinearQuantizerConfig(dtype="int4", granularity="per_block", block_size=16, **LARGE),
    "k-means": optimize.OpPalettizerConfig("kmeans", nbits=6, **LARGE),
    "uniform": optimize.OpPalettizerConfig("uniform", nbits=8, granularity="per_grouped_channel", **LARGE),
}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv1d(48, 128, 3), nn.BatchNorm1d(128), nn.GELU()
        self.mix, self.layer_norm, self.gate = nn.Linear(128, 128), nn.LayerNorm(128), nn.LeakyReLU(0.1)
        self.head, self.memory = nn.Linear(128, 7), nn.Linear(128, 5)

    def forward(self, features):
        hidden = self.act(self.norm(self.conv(features.transpose(1, 2)))).transpose(1, 2)
        hidden = self.gate(self.layer_norm(hidden + 0.7316 * self.mix(hidden)))
        return self.head(hidden), self.memory(hidden[:, -1])


@pytest.fixture
def reference():
    torch.manual_seed(0)
    model = shaken(Network()).eval()
    model.norm.running_mean.normal_(0, 0.3)
    model.norm.running_var.uniform_(0.02, 0.5)
    return model


def ported(model, folder, config):
    with warnings.catch_warnings(action="ignore"):
        program = ct.convert(
            torch.jit.trace(model, FEATURES),
            inputs=[ct.TensorType("features", FEATURES.shape, np.float32)],
            minimum_deployment_target=ct.target.iOS18,
            skip_model_load=True,
        )
    if config:
        palette = isinstance(config, optimize.OpPalettizerConfig)
        compress = optimize.palettize_weights if palette else optimize.linear_quantize_weights
        program = compress(program, optimize.OptimizationConfig(config))
    program.save(str(folder / "port.mlpackage"))
    return folder / "port.mlpackage"


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_a_right_port_is_held_to_float_tolerance_and_has_a_cost(reference, tmp_path, compression):
    port = ported(reference, tmp_path, COMPRESSIONS[compression])
    assert "batch_norm" not in portamento.open(port).settings["operators"]
    verdict = portamento.verify(reference, port, (FEATURES,), budget=0.2)
    assert verdict.passed and verdict.levels.outputs == "passed", (verdict.first_divergence, verdict.notes)
    assert 0 < verdict.cost.fraction < 0.2


FAULTS = {
    "bias before the norm": (("conv", "norm"), lambda port: port.conv.bias.data.zero_()),
    "epsilon of the norm": (("conv", "norm"), lambda port: setattr(port.norm, "eps", 1e-3)),
    "tanh gelu": (("act",), lambda port: setattr(port.act, "approximate", "tanh")),
    "transposed": (("mix",), lambda port: setattr(port.mix.weight, "data", port.mix.weight.data.T.contiguous())),
    "slope": (("gate",), lambda port: setattr(port.gate, "negative_slope", 0.11)),
    "second output": (("memory", "output/1"), lambda port: port.memory.bias.data.mul_(0.9)),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("compression", ["float16", "int8", "k-means"])
def test_a_fault_is_found_under_the_rounding(reference, tmp_path, compression, fault):
    layers, plant = FAULTS[fault]
    plant(wrong := copy.deepcopy(reference))
    verdict = portamento.verify(reference, ported(wrong, tmp_path, COMPRESSIONS[compression]), (FEATURES,), budget=1)
    assert verdict.passed is False and verdict.first_divergence.layer in layers, verdict.first_divergence


def test_a_palette_taken_up_by_outliers_fails_on_its_cost(reference, tmp_path):
    reference.mix.weight.data[0, :3] = torch.tensor([3.0, -4.0, 7.0])
    port = ported(reference, tmp_path, optimize.OpPalettizerConfig("uniform", nbits=4, **LARGE))
    verdict = portamento.verify(reference, port, (FEATURES,))
    assert verdict.levels.outputs == "passed" and verdict.levels.weights != "failed"
    assert verdict.first_divergence.cause == "cost over budget"
