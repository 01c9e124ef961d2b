"""Loops, branches and lists, as coremltools makes them of torch's recurrent layers and scripts."""

import copy

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil import Builder as mb
from support import close
from torch import nn

import portamento
from portamento.backends.coreml.mil import machine
from portamento.backends.coreml.runner import MilRunner
from portamento.formats.reading import open_checkpoint
from portamento.model import CannotRun

X = torch.randn(1, 7, 6, generator=torch.Generator().manual_seed(0))


class Recurrent(nn.Module):
    def __init__(self, kind, layers, both):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = kind(6, 8, layers, batch_first=True, bidirectional=both)
        self.head = nn.Linear(16 if both else 8, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


def converted(model, path, precision="FLOAT32", **settings):
    ct.convert(model, compute_precision=ct.precision[precision], skip_model_load=True, **settings).save(str(path))
    return path


def traced(model, path, precision):
    free = [ct.TensorType("x", (1, ct.RangeDim(1, 40, 7), 6))]
    return converted(torch.jit.trace(model, X), path, precision, inputs=free, convert_to="mlprogram")


def run(path, **inputs):
    return list(MilRunner(open_checkpoint(path)).run(inputs).values())


@pytest.mark.parametrize(
    ("kind", "layers", "both", "precision"),
    [(nn.GRU, 2, True, "FLOAT16"), (nn.GRU, 1, False, "FLOAT32"), (nn.LSTM, 2, True, "FLOAT16")],
)
def test_converted_recurrent_layers_verify_at_every_length(tmp_path, kind, layers, both, precision):
    model = Recurrent(kind, layers, both).eval()
    path = traced(model, tmp_path / "a.mlpackage", precision)
    for frames in (1, 23):
        x = torch.randn(1, frames, 6)
        close(run(path, x=x.numpy())[0], model(x).detach(), 1e-5 if precision == "FLOAT32" else 5e-3)
    verdict = portamento.verify(model, path, inputs=(X,))
    assert verdict.passed and (verdict.levels.weights, verdict.levels.outputs) == ("passed", "passed")


def test_a_fault_inside_a_loop_is_not_excused_as_rounding(tmp_path):
    model = Recurrent(nn.GRU, 1, False).eval()
    faulty = copy.deepcopy(model)
    faulty.rnn.bias_hh_l0.data[-1] += 0.01
    verdict = portamento.verify(model, traced(faulty, tmp_path / "a.mlpackage", "FLOAT16"), inputs=(X,))
    assert verdict.levels.outputs == "failed"


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        for _ in range(4):
            x = self.up(x) + 1 if x.mean() < 0 else self.down(x) - 1
        return x


def test_a_scripted_branch_inside_a_loop(tmp_path):
    torch.manual_seed(0)
    model = Scripted().eval()
    path = converted(torch.jit.script(model), tmp_path / "a.mlpackage", inputs=[ct.TensorType("x", X.shape)])
    assert {"cond", "while_loop"} <= set(portamento.open(path).settings["operators"])
    for x in (X + 1, X - 1):
        close(run(path, x=x.numpy())[0], model(x).detach(), 1e-5)


def test_lists_grow_and_keep_what_a_loop_writes(tmp_path):
    @mb.program(input_specs=[mb.TensorSpec((4, 3))], opset_version=ct.target.iOS16)
    def running_sums(x):
        rows = mb.list_scatter(ls=mb.make_list(init_length=4, elem_shape=(3,)), indices=[3, 2, 1, 0], value=x)

        def body(step, total, sums):
            total = mb.add(x=total, y=mb.list_read(ls=rows, index=step))
            return mb.add(x=step, y=1), total, mb.list_write(ls=sums, index=step, value=total)

        start = mb.const(val=0), mb.const(val=np.zeros(3, "f4")), mb.make_list(init_length=1, elem_shape=(3,))
        *_, sums = mb.while_loop(
            _cond=lambda step, *_: mb.less(x=step, y=mb.list_length(ls=rows)), _body=body, loop_vars=start
        )
        return mb.list_gather(ls=sums, indices=[0, 1, 2, 3])

    path = converted(running_sums, tmp_path / "a.mlpackage", minimum_deployment_target=ct.target.iOS16)
    x = X[0, :4, :3].numpy()
    close(run(path, x=x)[0], x[::-1].cumsum(0), 1e-6)


def compiled(folder, step):
    """Three turns, of which the first doubles and the others add. Both branches call their constant `w`."""
    folder.mkdir()
    (folder / "model.mil").write_text(f"""program(1.3)
{{
    func main<ios18>(tensor<fp32, [2]> x) {{
        int32 zero = const()[name = string("zero"), val = int32(0)];
        list<tensor<fp32, [2]>, ?> unused = make_list(init_length = int32(1))[name = string("unused")];
        int32 turns, tensor<fp32, [2]> y = while_loop(loop_vars = (zero, x))[name = string("loop")]
            (int32 i, tensor<fp32, [2]> h) {{
                bool more = less(x = i, y = int32(3))[name = string("more")];
            }} -> (more)
            (int32 i, tensor<fp32, [2]> h) {{
                bool first = equal(x = i, y = zero)[name = string("first")];
                tensor<fp32, [2]> chosen = cond(pred = first)[name = string("chosen")]
                    () {{
                        tensor<fp32, [2]> w = const()[name = string("w"), val = tensor<fp32, [2]>([2, 2])];
                        tensor<fp32, [2]> product = mul(x = h, y = w)[name = string("product")];
                    }} -> (product)
                    () {{
                        tensor<fp32, [2]> w = const()[name = string("w"), val = tensor<fp32, [2]>([10, 20])];
                        tensor<fp32, [2]> sum = add(x = h, y = w)[name = string("sum")];
                    }} -> (sum);
                int32 next = add(x = i, y = int32({step}))[name = string("next")];
            }} -> (next, chosen);
    }} -> (y);
}}""")
    return folder


def test_nested_blocks_in_a_compiled_model(tmp_path):
    path = compiled(tmp_path / "a.mlmodelc", step=1)
    assert run(path, x=np.array([1, 2], "f4"))[0].tolist() == [22, 44]
    assert sorted(np.asarray(one).tolist() for one in portamento.open(path).values()) == [[2, 2], [10, 20]]
    assert set(MilRunner(open_checkpoint(path)).weights_of("y")) == set(portamento.open(path))


def test_an_endless_loop_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_MOST_BLOCKS", 100)
    with pytest.raises(CannotRun, match="the loop doesn't end"):
        run(compiled(tmp_path / "a.mlmodelc", step=0), x=np.zeros(2, "f4"))
