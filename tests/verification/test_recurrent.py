"""Recurrent layers: each framework's packing, in `verify`'s causes and in `match`."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from recurrent_models import UNITS, Flax, Mlx, Paddle, Torch, X, ported, to_flax, to_mlx, to_onnx
from support import all_bits
from torch import nn

import portamento


def found(reference, port):
    verdict = portamento.verify(reference, port, inputs=(X,), vary="none")
    assert not verdict.passed
    (fault,) = verdict.divergences
    return fault.layer, fault.cause


def gates_of_one_cell(state):
    for name in (name for name in state if name.endswith("l1_reverse")):
        gates = state[name].clone().split(UNITS)
        state[name].copy_(torch.cat([gates[n] for n in ((0, 3, 1, 2) if len(gates) == 4 else (1, 0, 2))]))


def directions_of_one_layer(state):
    for name in (name for name in state if name.endswith("l0")):
        forward = state[name].clone()
        state[name].copy_(state[f"{name}_reverse"])
        state[f"{name}_reverse"].copy_(forward)


def second_bias_lost(state):
    for name in (name for name in state if "bias_hh" in name):
        state[name].zero_()


def second_bias_doubled(state):
    for name in (name for name in state if "bias_ih" in name):
        state[name] += state[name.replace("ih", "hh")]


def biases_summed(state):
    second_bias_doubled(state)
    second_bias_lost(state)


CAUSES = {
    gates_of_one_cell: "gate order",
    directions_of_one_layer: "directions swapped",
    second_bias_lost: "lost second bias (left zero)",
    second_bias_doubled: "doubled second bias",
    biases_summed: "second bias outside the GRU reset",
}
PLANTED = [
    *((framework, "GRU", fault) for framework in ("onnx", "mlx") for fault in CAUSES),
    *((framework, "LSTM", fault) for framework in ("torch", "onnx", "mlx") for fault in list(CAUSES)[:4]),
    ("paddle", "GRU", gates_of_one_cell),
    ("coreml", "LSTM", gates_of_one_cell),
    ("coreml", "GRU", second_bias_lost),
]


@pytest.mark.parametrize(("framework", "kind", "fault"), PLANTED)
def test_a_planted_fault_is_named(tmp_path, framework, kind, fault):
    faulty = Torch(kind)
    fault(faulty.rnn.state_dict())
    assert found(Torch(kind), ported(faulty, framework, tmp_path)) == ("rnn", CAUSES[fault])


def test_two_faults_in_one_stack():
    faulty = Torch("LSTM")
    gates_of_one_cell(faulty.rnn.state_dict())
    directions_of_one_layer(faulty.rnn.state_dict())
    assert found(Torch("LSTM"), faulty) == ("rnn", "directions swapped, and gate order")


class Speaker(nn.Module):
    """Uses only the last state, so that is all that an exporter keeps of the layer."""

    def __init__(self, kind, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = kind(6, UNITS, 2, batch_first=True, bidirectional=True, **settings)
        self.head = nn.Linear(settings.get("proj_size", UNITS), 3)
        self.eval()

    def forward(self, x):
        states = self.rnn(x)[1]
        return self.head((states[0] if isinstance(states, tuple) else states)[-1])


def test_a_graph_that_keeps_only_the_last_state(tmp_path):
    faulty = Speaker(nn.LSTM)
    gates_of_one_cell(faulty.rnn.state_dict())
    assert found(Speaker(nn.LSTM), to_onnx(faulty, tmp_path / "a.onnx")) == ("rnn", "gate order")
    path = resetting_first(to_onnx(Speaker(nn.GRU), tmp_path / "b.onnx"), slice(None))
    assert found(Speaker(nn.GRU), path) == ("rnn", "GRU reset before the hidden projection")


def test_an_lstm_with_a_projection():
    faulty = Speaker(nn.LSTM, proj_size=4)
    gates_of_one_cell({name: tensor for name, tensor in faulty.rnn.state_dict().items() if "_hr_" not in name})
    assert found(Speaker(nn.LSTM, proj_size=4), faulty) == ("rnn", "gate order")


def test_the_mended_graph_computes_as_torch_does(tmp_path):
    faulty = Torch("GRU")
    gates_of_one_cell(faulty.rnn.state_dict())
    port = to_onnx(faulty, tmp_path / "a.onnx")
    portamento.verify(Torch("GRU"), port, inputs=(X,), vary="none", fix=tmp_path / "b.onnx")
    (mended,) = onnxruntime.InferenceSession(tmp_path / "b.onnx").run(None, {"x": X.numpy()})
    np.testing.assert_allclose(mended, Torch("GRU")(X).detach(), atol=1e-6)


def test_a_graph_may_be_the_reference(tmp_path):
    faulty = Torch("LSTM")
    gates_of_one_cell(faulty.rnn.state_dict())
    assert found(to_onnx(Torch("LSTM"), tmp_path / "a.onnx"), to_mlx(faulty)) == ("rnn", "gate order")


def test_other_values_get_none_of_these_causes(tmp_path):
    faulty = Torch("GRU")
    faulty.rnn.bias_hh_l1.data += 0.1 * torch.randn(3 * UNITS)
    _, cause = found(Torch("GRU"), to_onnx(faulty, tmp_path / "a.onnx"))
    assert cause not in CAUSES.values() and "GRU" not in cause


def resetting_first(path, layers):
    graph = onnx.load(path)
    for node in [node for node in graph.graph.node if node.op_type == "GRU"][layers]:
        next(one for one in node.attribute if one.name == "linear_before_reset").i = 0
    onnx.save(graph, path)
    return path


@pytest.mark.parametrize("layers", [slice(None), slice(1, None)])
def test_a_graph_that_resets_first(tmp_path, layers):
    path = resetting_first(to_onnx(Torch("GRU"), tmp_path / "a.onnx"), layers)
    assert found(Torch("GRU"), path) == ("rnn", "GRU reset before the hidden projection")
    if layers.start is None:
        assert found(path, Torch("GRU")) == ("rnn", "GRU reset after the hidden projection")


class Stepped(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        states = [x.new_zeros(len(x), UNITS)]
        for frame in x.unbind(1):
            states.append(self.cell(frame, states[-1]))
        return torch.stack(states[1:], 1)


class HandCell(nn.Module):
    def __init__(self, resets_first=False):
        super().__init__()
        self.x2h, self.h2h, self.resets_first = nn.Linear(6, 3 * UNITS), nn.Linear(UNITS, 3 * UNITS), resets_first

    def forward(self, x, h):
        (r, z, n), (hr, hz, hn) = self.x2h(x).chunk(3, -1), self.h2h(h).chunk(3, -1)
        r, z = (r + hr).sigmoid(), (z + hz).sigmoid()
        n = (n + (self.h2h(r * h).chunk(3, -1)[2] if self.resets_first else r * hn)).tanh()
        return (1 - z) * n + z * h


@pytest.mark.parametrize("resets_first", [False, True])
def test_a_hand_written_cell_is_filled_and_its_reset_checked(resets_first):
    torch.manual_seed(0)
    result = portamento.match(Stepped(nn.GRUCell(6, UNITS)).eval(), Stepped(HandCell(resets_first)).eval(), inputs=(X,))
    assert not result.unfilled and result.passed != resets_first
    if resets_first:
        assert result.verdict.first_divergence.cause == "GRU reset before the hidden projection"


@pytest.mark.parametrize(
    ("join", "cause"),
    [
        (lambda forward, backward: [backward, forward], "directions swapped"),
        (lambda forward, backward: [forward, backward.flip(1)], "backward direction left reversed"),
    ],
)
def test_directions_that_are_joined_wrongly(join, cause):
    class Joined(nn.LSTM):
        def forward(self, x):
            return torch.cat(join(*super().forward(x)[0].chunk(2, -1)), -1), None

    port = Torch("LSTM")
    port.rnn.__class__ = Joined
    assert found(Torch("LSTM"), port) == ("rnn", cause)


def replayed(source, target, folder):
    """What the recipe gives, and what it should."""
    result = portamento.match(source, target, folder / "recipe.yaml", force=True)
    assert result.passed and not result.unused
    portamento.convert(source, folder / "again", "safetensors", recipe=folder / "recipe.yaml", force=True)
    wanted = {name: tensor for name, tensor in portamento.open(target).items() if name not in result.unfilled}
    return all_bits(portamento.open(folder / "again")), all_bits(wanted)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("framework", ["onnx", "mlx", "coreml"])
def test_the_recipe_between_two_saves_gives_the_second(tmp_path, framework, kind):
    torch.save(Torch(kind).state_dict(), tmp_path / "a.pt")
    port = ported(Torch(kind), framework, tmp_path)
    if framework == "mlx":
        port.save_weights(str(tmp_path / "b.safetensors"))
        port = tmp_path / "b.safetensors"
    again, wanted = replayed(tmp_path / "a.pt", port, tmp_path)
    assert again == wanted


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_graphs_weights_go_back_to_torch_and_on_to_mlx(tmp_path, kind):
    torch.save(Torch(kind).state_dict(), tmp_path / "b.pt")
    to_mlx(Torch(kind)).save_weights(str(tmp_path / "b.safetensors"))
    graph = to_onnx(Torch(kind), tmp_path / "a.onnx")
    for target in (tmp_path / "b.pt", tmp_path / "b.safetensors"):
        assert portamento.match(graph, target, tmp_path / "recipe.yaml", force=True).passed
        portamento.convert(graph, tmp_path / "again", "safetensors", recipe=tmp_path / "recipe.yaml", force=True)
        assert all_bits(portamento.open(tmp_path / "again")) == all_bits(portamento.open(target))


def test_flax_kernels_and_summed_biases_are_found_by_value():
    result = portamento.match(Torch("LSTM"), to_flax(Torch("LSTM"), "LSTMCell"))
    assert result.passed and result.method == "value" and not result.unused


@pytest.mark.parametrize(("make", "kind"), [(Mlx, "LSTM"), (Mlx, "GRU"), (Paddle, "GRU"), (Flax, "OptimizedLSTMCell")])
def test_an_untrained_twin_is_filled_and_fills_another(make, kind):
    model, twin = Torch("GRU" if kind == "GRU" else "LSTM"), make(kind)
    assert portamento.match(model, twin, inputs=(X,)).passed
    if kind == "LSTM":  # from one bias to two
        again = Torch(kind, seed=1)
        assert portamento.match(twin, again, inputs=(X,)).passed
        np.testing.assert_allclose(again(X).detach(), model(X).detach(), atol=1e-6)


def test_a_twin_with_no_place_for_a_bias_is_told_so():
    """As Flax's GRUCell has none."""
    twin = Mlx("GRU")
    twin.layers[1].forward.bhn = None
    result = portamento.match(Torch("GRU"), twin, inputs=(X,))
    assert not result.passed and "no place for the candidate's hidden bias" in result.ambiguous[0]
    assert result.verdict.first_divergence.cause == "lost second bias (left zero)"
