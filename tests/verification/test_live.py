import copy
import tracemalloc

import numpy as np
import pytest
import torch
from flax import nnx
from support import all_bits, cli, cli_json, refusal
from torch import nn

import portamento
from portamento.verification.spool import Spool
from testbed.faults import catalogue, twins
from testbed.weights import shaken

X = torch.randn(2, 20, 8, generator=torch.Generator().manual_seed(0))


def chain(*layers):
    torch.manual_seed(0)
    return shaken(
        nn.Sequential(*(layer() for layer in layers or [lambda: nn.Linear(8, 8), nn.Tanh, lambda: nn.Linear(8, 4)]))
    )


def altered(model, layer, change):
    port = copy.deepcopy(model)
    port[layer].register_forward_hook(lambda _, args, output: change(output))
    return port


def test_the_callers_torch_model_comes_back_untouched():
    model, port = twins.reference().train(), twins.reference("gelu").train()
    model.blocks[0].eval()
    model.head.weight.grad, calls = torch.ones_like(model.head.weight), []
    model.head.register_forward_hook(lambda *_: calls.append(1))

    def state(model):
        modules = [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks), set(vars(m))) for m in model.modules()
        ]
        tensors = [(id(p), p.requires_grad, p.grad is None) for p in model.parameters()]
        return all_bits(model.state_dict()), modules, tensors, torch.get_rng_state().tolist(), torch.get_default_dtype()

    before = state(model), state(port)
    assert not portamento.verify(model, port, twins.inputs())
    assert portamento.verify(model, model, twins.inputs(), gradients=True)
    assert (state(model), state(port)) == before and model.head.weight.grad.eq(1).all()


def test_the_callers_paddle_and_flax_models_come_back_untouched():
    paddle_model, flax_model = twins.paddle_port(), twins.flax_port()
    paddle_model.train(), flax_model.train()

    def state():
        flax_state = {path: leaf[...] for path, leaf in nnx.to_flat_state(nnx.state(flax_model))}
        modes = paddle_model.front_norm.training, flax_model.stem_norm.use_running_average, type(flax_model.stem)
        hooks = [len(layer._forward_post_hooks) for layer in paddle_model.sublayers()]
        return (
            all_bits({n: t.numpy() for n, t in paddle_model.state_dict().items()}),
            all_bits(flax_state),
            modes,
            hooks,
        )

    before = state()
    verdict = portamento.verify(paddle_model, flax_model, twins.inputs(), gradients=True)
    assert verdict.passed and len(verdict.gradients) == 1 + 38 and verdict.levels.weights == "passed"
    assert state() == before and all(parameter.grad is None for parameter in paddle_model.parameters())


@pytest.mark.parametrize("port", [twins.paddle_port, twins.flax_port])
def test_gradients_are_compared_through_transposes_and_splits(port):
    model = twins.reference()
    verdict = portamento.verify(model, port(), twins.inputs(), gradients=True)
    assert verdict.passed and {row.name for row in verdict.gradients} == {
        "loss/loss",
        *(f"gradient/{n}" for n, _ in model.named_parameters()),
    }


@pytest.mark.parametrize("through_a_trace", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda y: y.detach(), "no gradient"), (lambda y: y / 4 + (y - y / 4).detach(), "constant scale")],
)
def test_a_wrong_gradient_behind_right_outputs(tmp_path, change, cause, through_a_trace):
    reference = (
        portamento.trace(chain(), tmp_path / "trace", (X,), gradients=True).output if through_a_trace else chain()
    )
    port = altered(chain(), 1, change)
    assert portamento.verify(reference, port, (X,))
    found = portamento.verify(reference, port, (X,), gradients=True).first_divergence
    assert found.layer == "0" and cause in found.cause


def test_a_port_that_holds_only_at_one_length():
    verdict = portamento.verify(chain(), altered(chain(), 0, lambda y: y + y.mean(1, True) - y.sum(1, True) / 20), (X,))
    assert (verdict.first_divergence.cause, verdict.first_divergence.case) == ("holds only at one length", "shorter")
    verdict = portamento.verify(chain(), altered(chain(), 0, lambda y: y + torch.zeros(20, 1)[: y.shape[1]]), (X,))
    assert verdict.first_divergence.case == "longer" and "raised" in verdict.first_divergence.evidence[0]


def test_an_unexplained_error_is_called_unknown():
    found = portamento.verify(chain(), altered(chain(), 0, lambda y: y + 0.01 * (7 * y).sin()), (X,)).first_divergence
    assert (found.layer, found.cause) == ("0", "unknown") and "correlate" in " ".join(found.evidence)


def test_nan_on_both_sides_fails():
    model = altered(chain(), 2, lambda y: y * torch.nan)
    assert "NaN" in portamento.verify(model, model, (X,)).first_divergence.evidence[0]


def test_a_transposed_square_output_is_not_taken_for_a_layout():
    class Scores(nn.Linear):
        def forward(self, x):
            scores = super().forward(x) @ x.mT
            return scores.mT if self.turned else scores

    model = shaken(Scores(8, 8))
    port = copy.deepcopy(model)
    model.turned, port.turned = False, True
    assert not portamento.verify(model, port, (X,))


def test_a_wrong_row_that_the_probe_never_reaches_fails_on_weights():
    model = chain(lambda: nn.Embedding(50, 8), lambda: nn.Linear(8, 4))
    port = copy.deepcopy(model)
    port[0].weight.data[49] += 1
    verdict = portamento.verify(model, port, (torch.arange(12)[None],))
    assert (verdict.passed, verdict.levels.outputs, verdict.levels.weights) == (False, "passed", "failed")


def test_shifted_indices_are_paired_by_value_and_the_rest_is_listed():
    model = chain(lambda: nn.Linear(8, 8), nn.Dropout, lambda: nn.Linear(8, 8), lambda: nn.Linear(8, 8))
    verdict = portamento.verify(model, nn.Sequential(model[0], model[2], model[3]).eval(), (X,))
    assert verdict.passed and verdict.unpaired.reference == ["1"]
    assert [(row.name, row.port_name) for row in verdict.layers[:3]] == [("0", "0"), ("2", "1"), ("3", "2")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.yaml", "0: 1\n"),
        ("p.json", '[["0", "1"]]'),
        ("p.csv", "My pairs\r\nPort;Note;Reference\r\n1;a guess;0\r\n"),
        ("p.txt", "0 1\n"),
        ("p.txt", "0: 1\n"),
    ],
)
def test_the_users_pairs_are_held_to(tmp_path, name, text):
    portamento.trace(chain(), tmp_path / "trace", (X,))
    (tmp_path / name).write_text(text)
    result = cli_json("verify", tmp_path / "trace", tmp_path / "trace", "--pairs", tmp_path / name, status=1)
    assert (result["layers"][0]["port_name"], result["layers"][0]["paired_by"]) == ("1", "user")


def test_channels_last_inputs_are_tried_for_flax():
    model, port = (
        chain(lambda: nn.Conv1d(20, 6, 3)),
        nnx.Sequential(nnx.Conv(20, 6, 3, padding="VALID", rngs=nnx.Rngs(0))),
    )
    port.layers[0].kernel[...], port.layers[0].bias[...] = (
        model[0].weight.detach().numpy().T,
        model[0].bias.detach().numpy(),
    )
    assert "channel axis" in portamento.assert_same(model, port, (X,)).notes[0]


def test_onnx_files_from_the_command_line(tmp_path):
    np.savez(tmp_path / "inputs.npz", **dict(zip(("in0", "in1"), twins.inputs(), strict=True)))
    good, bad = (catalogue.exported(twins.reference(*slips), twins.inputs()) for slips in ((), ("branch",)))
    cli("trace", good, "-o", tmp_path / "trace", "--inputs", tmp_path / "inputs.npz")
    cli("verify", tmp_path / "trace", good)
    found = cli_json("verify", good, bad, "--inputs", tmp_path / "inputs.npz", status=1)["first_divergence"]
    assert "blocks.1" in found["layer"] and found["cause"] == "constant scale"
    assert "--inputs" in refusal("verify", good, bad)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("port", [twins.reference, twins.paddle_port, twins.flax_port])
def test_cuda_is_refused_without_a_gpu(port):
    with pytest.raises(portamento.PortamentoError, match="needs a CUDA GPU"):
        portamento.verify(twins.reference(), port(), twins.inputs(), device="cpu,cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_side_passes_and_keeps_its_place():
    port = twins.reference()
    assert portamento.verify(twins.reference(), port, twins.inputs(), device="cpu,cuda", gradients=True)
    assert port.head.weight.device.type == "cpu"


def test_layers_go_to_disk_past_a_fixed_share_of_memory(monkeypatch):
    monkeypatch.setattr("portamento.verification.spool.MEMORY_BYTES", 2**20)
    model = nnx.Sequential(*(nnx.LayerNorm(64, rngs=nnx.Rngs(0)) for _ in range(20)))
    with Spool() as spool:
        tracemalloc.start()
        kept = [spool.keep(np.full(2**18, n, np.float32)) for n in range(60)]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 5 * 2**20 and [tensor.read()[-1] for tensor in kept] == list(range(60))
    assert portamento.verify(
        model, model, (np.random.default_rng(0).standard_normal((1, 300, 64), np.float32),), vary="none"
    )


def test_the_assertion_says_what_is_wrong():
    with pytest.raises(AssertionError, match="FAILED at 0: constant scale"):
        portamento.assert_same(chain(), altered(chain(), 0, lambda y: 2 * y), (X,))
