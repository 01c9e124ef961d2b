"""Each fault once, with its line, and no cause that another case contradicts."""

import copy
import inspect
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import portamento
from portamento.report.data import as_data
from portamento.verification.faults.search import MOST_FAULTS
from testbed.weights import shaken

FEATURES = torch.randn(2, 6, 30, generator=torch.Generator().manual_seed(1))


class Front(nn.Module):
    def forward(self, x):
        x = torch.log10(x.square() + 1e-2)
        return F.pad(x, (2, 2), mode="reflect")


class ZeroPadded(nn.Module):
    def forward(self, x):
        x = torch.log10(x.square() + 1e-2)
        return F.pad(x, (2, 2), mode="constant")


class TwiceWrong(nn.Module):
    def forward(self, x):
        x = torch.log(x.square() + 1e-2)
        return F.pad(x, (2, 2), mode="constant")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.activation = F.silu

    def forward(self, x):
        return x + self.down(self.activation(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, blocks=3):
        super().__init__()
        self.front, self.conv = Front(), nn.Conv1d(6, 8, 5)
        self.blocks = nn.Sequential(*(Block() for _ in range(blocks)))
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.blocks(self.conv(self.front(x)).transpose(1, 2)))


def twins(**sizes):
    torch.manual_seed(0)
    reference = shaken(Net(**sizes))
    return reference, copy.deepcopy(reference)


def faults(reference, port, **options):
    verdict = portamento.verify(reference, port, (FEATURES,), **options)
    assert verdict.first_divergence == verdict.divergences[0]
    return [(one.layer, one.cause) for one in verdict.divergences]


def line_of(kind, text):
    lines, first = inspect.getsourcelines(kind)
    return first + next(number for number, line in enumerate(lines) if text in line)


def with_five_faults(port):
    port.front = ZeroPadded().eval()
    port.blocks[0].up.weight.data = port.blocks[0].up.weight.data.T.contiguous()
    port.blocks[1].norm.eps = 1e-2
    port.blocks[2].activation = F.relu
    port.head.bias.data.zero_()
    return port


FIVE = [
    ("front", "another kind of padding"),
    ("blocks.0.up", "transposed weight"),
    ("blocks.1.norm", "norm epsilon"),
    ("blocks.2", "another activation"),
    ("head", "lost bias (left zero)"),
]


def test_five_faults_are_listed_in_order_and_the_port_is_left_as_it_was():
    reference, port = twins()
    before = copy.deepcopy(with_five_faults(port).state_dict())
    assert faults(reference, port) == FIVE
    assert all(torch.equal(before[name], tensor) for name, tensor in port.state_dict().items())
    assert port.blocks[1].norm.eps == 1e-2


@pytest.mark.filterwarnings("ignore")
def test_five_faults_in_a_graph(tmp_path):
    reference, port = twins()
    torch.onnx.export(with_five_faults(port), (FEATURES,), tmp_path / "port.onnx", dynamo=False)
    verdict = portamento.verify(reference, tmp_path / "port.onnx", (FEATURES,))
    assert [(one.layer, one.cause) for one in verdict.divergences] == FIVE
    node = verdict.first_divergence.operation.port
    assert (node.name, node.file, node.line, node.arguments["mode"]) == ("Pad", "/front/Pad", None, "constant")


def test_the_operation_is_the_planted_line_in_the_result_the_terminal_and_the_report(tmp_path):
    reference, port = twins()
    port.front = ZeroPadded().eval()
    verdict = portamento.verify(reference, port, (FEATURES,), report=tmp_path / "report.html")
    found = json.loads(json.dumps(as_data(verdict)))["divergences"][0]["operation"]
    for side, kind, mode in (("reference", Front, "reflect"), ("port", ZeroPadded, "constant")):
        place = {"name": "pad", "file": __file__, "line": line_of(kind, "F.pad")}
        assert found[side].pop("arguments")["mode"] == mode and found[side] == place
    assert any('pad(mode="reflect")' in row and 'pad(mode="constant")' in row for row in str(verdict).splitlines())
    assert "return F.pad(x, (2, 2), mode=&#34;constant&#34;)" in (tmp_path / "report.html").read_text()


def test_two_faults_before_one_layer_each_get_their_line():
    reference, port = twins()
    port.front = TwiceWrong().eval()
    found = portamento.verify(reference, port, (FEATURES,)).divergences
    assert [(one.cause, one.operation.port.line) for one in found] == [
        ("log base", line_of(TwiceWrong, "torch.log")),
        ("another kind of padding", line_of(TwiceWrong, "F.pad")),
    ]


def test_a_wrong_input_and_a_wrong_weight_of_one_layer_are_two_faults():
    reference, port = twins()
    port.blocks[1].activation = F.relu
    port.blocks[1].down.bias.data.zero_()
    assert faults(reference, port) == [("blocks.1", "another activation"), ("blocks.1.down", "lost bias (left zero)")]


@pytest.mark.parametrize("lost", [1, 4])
def test_one_mistake_in_every_block_is_one_fault_and_hides_no_other(lost):
    reference, port = twins(blocks=5)
    for block in port.blocks:
        block.activation = F.relu
    port.blocks[lost].down.bias.data.zero_()
    assert faults(reference, port) == [
        ("blocks.0", "another activation"),
        (f"blocks.{lost}.down", "lost bias (left zero)"),
    ]


def test_a_search_that_stops_says_so():
    reference, _ = twins(blocks=5)
    verdict = portamento.verify(reference, Net(blocks=5).eval(), (FEATURES,), vary="none")
    assert len(verdict.divergences) == MOST_FAULTS
    assert any("There may be more faults" in note for note in verdict.notes)


@pytest.mark.parametrize("missing", [0, 2])
def test_a_block_that_is_left_out_is_the_place(missing):
    reference, port = twins()
    del port.blocks[missing]
    assert faults(reference, port) == [(f"blocks.{missing}", "layer left out (skipped)")]


def test_two_blocks_in_each_others_place_are_one_fault():
    reference, port = twins()
    port.blocks[0], port.blocks[2] = port.blocks[2], port.blocks[0]
    assert faults(reference, port) == [("blocks.0.norm", "swapped tensors (blocks in another order)")]


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(-1)


class Sum(nn.Module):
    def forward(self, x):
        return x.sum(-1)


def test_a_factor_that_depends_on_the_length_is_no_constant_scale():
    torch.manual_seed(0)
    conv = nn.Conv1d(6, 8, 3)
    reference, port = nn.Sequential(conv, Mean()).eval(), nn.Sequential(conv, Sum()).eval()
    assert faults(reference, port, vary="none") == [("1", "constant scale")]
    found = portamento.verify(reference, port, (FEATURES,)).first_divergence
    assert (found.cause, found.operation.reference.name, found.operation.port.name) == ("unknown", "mean", "sum")
    assert any("It looks like constant scale, but not on" in line for line in found.evidence)


class Attending(nn.Module):
    def __init__(self, hidden, need_weights):
        super().__init__()
        self.attention = nn.MultiheadAttention(30, 2, batch_first=True)
        self.hidden, self.need_weights = hidden, need_weights

    def forward(self, x):
        places = torch.arange(x.shape[1])
        mask = self.hidden(places[:, None], places)
        return self.attention(x, x, x, attn_mask=mask, need_weights=self.need_weights)[0]


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    ("hidden", "cause", "fix"),
    [
        (lambda query, key: key > query + 1, "causal mask", "all earlier keys and 1 later"),
        (lambda query, key: key // 3 > query // 3, "attention mask (its chunks or windows)", "the reference's mask"),
    ],
)
def test_a_mask_in_torchs_own_attention_is_called_a_band_only_if_it_is_one(hidden, cause, fix, need_weights):
    torch.manual_seed(0)
    reference = shaken(Attending(hidden, need_weights))
    port = copy.deepcopy(reference)
    port.hidden = lambda query, key: key > query
    found = portamento.verify(reference, port, (FEATURES,), vary="batch").first_divergence
    assert found.cause == cause and fix in found.fix.partition(", not")[0]


class InPlace(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.first, self.second = nn.Conv1d(6, 6, 1), nn.Conv1d(6, 6, 1)
        self.leaky = lambda x: F.leaky_relu(x, 0.1, in_place)

    def forward(self, x):
        x = self.first(x)
        return self.second(self.leaky(x)) + x


def test_an_activation_in_place_is_not_taken_for_another_activation():
    reference, port = shaken(InPlace(False)), InPlace(True).eval()
    port.load_state_dict(reference.state_dict())
    assert faults(reference, port) == [("output/output", "residual taken across an activation (as one in place does)")]
