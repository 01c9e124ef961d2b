from collections import deque
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from live_models import X, build, chain, in_every_framework, linear, runner_of, tapped
from support import all_bits, close
from torch import nn

from portamento.model import PLAIN, CannotRun, Overrides
from portamento.model.randomness import nudged
from portamento.tensors.dtypes import FLOAT64

TWICE_BEFORE = Overrides(earlier=({"0": X[:1]}, {"0": X}))


def counts(model):
    held = model.held
    return [
        model.calls,
        len(model.history),
        len(model.cache["keys"]),
        len(held.queue),
        int(held.array[0]),
        len(type(model).everyones),
    ]


def counting(self, x):
    self.calls += 1
    self.history.append(1)
    self.cache["keys"].append(2)
    self.held.queue.append(3)
    self.held.array += 1
    self.everyones.append(4)
    self.added = True
    return chain(self, x), counts(self)


@in_every_framework
def test_state_shows_after_earlier_calls_and_outlives_no_run(framework):
    held = SimpleNamespace(queue=deque(), array=np.zeros(1))
    model = build(framework, counting, calls=0, history=[], cache={"keys": []}, held=held)
    type(model).everyones = []
    runner = runner_of(model)
    for overrides, calls in ((PLAIN, 1), (TWICE_BEFORE, 3), (PLAIN, 1)):
        values = tapped(runner, overrides)
        assert list(values) == ["first", "second", "0", "1"] and values["1"].tolist() == [calls] * 6
    runner.run({"0": X}, lambda *_: None, Overrides(until="first"))
    assert counts(model) == [0] * 6 and not hasattr(model, "added")


def test_an_nnx_variable_is_state():
    def forward(self, x):
        self.total[...] += 1
        return self.total[...]

    model = build("flax", forward, total=nnx.Variable(jnp.zeros(())))
    assert runner_of(model).run({"0": X}, None, TWICE_BEFORE)["output"] == 3 and model.total[...] == 0


@in_every_framework
def test_an_earlier_call_that_raises(framework):
    with pytest.raises(CannotRun):
        runner_of(build(framework)).run({"0": X}, None, Overrides(earlier=({"0": X[..., :3]},)))


@pytest.mark.parametrize("overrides", [PLAIN, Overrides(dtype=FLOAT64)])
@pytest.mark.parametrize("size", [4, 100_000])
def test_in_place_code_reaches_no_tensor_of_the_callers(size, overrides):
    def forward(self, x, cache):
        self.learned.data[1:].add_(1)
        self.buffer += 1
        self.states[0][0].add_(1)
        cache["past"].add_(1)
        return x.zero_(), [float(one[-1]) for one in (self.learned, self.buffer, self.states[0][0], cache["past"])]

    model = build("torch", forward, learned=nn.Parameter(torch.zeros(size)), states=[(torch.zeros(size),)])
    model.register_buffer("buffer", torch.zeros(size))
    cache, x = {"past": torch.zeros(size)}, X.copy()
    tensors = [model.learned, model.buffer, model.states[0][0], cache["past"]]
    assert runner_of(model, {"1": cache}).run({"0": x}, None, overrides)["1"].tolist() == [1] * 4
    assert list(map(id, tensors)) == list(map(id, [model.learned, model.buffer, model.states[0][0], cache["past"]]))
    assert not any(tensor.any() or tensor._version for tensor in tensors) and np.array_equal(x, X)


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.total, self.history = 0, torch.zeros(1), [0]

    def forward(self, x):
        self.calls += 1
        self.total.add_(1)
        self.history.append(1)
        return [self.calls, int(self.total), len(self.history) - 1]


def test_torchscript_keeps_no_state():
    model = torch.jit.script(Scripted())
    assert runner_of(model).run({"0": X}, None, TWICE_BEFORE)["output"].tolist() == [3] * 3
    assert (model.calls, float(model.total), model.history) == (0, 0, [0])


@in_every_framework
def test_a_nudge_moves_one_call_and_all_that_reads_it(framework):
    runner = runner_of(build(framework, lambda self, x: (self.first(x), self.second(self.first(x)))))
    plain, moved = tapped(runner, PLAIN), tapped(runner, Overrides(nudge={"first#2": 0.5}))
    assert np.array_equal(moved["0"], plain["0"]) and np.array_equal(moved["first#2"], nudged(plain["first#2"], 0.5))
    close(moved["1"], linear("second", moved["first#2"]))
    assert np.array_equal(runner.run({"0": X}, None, Overrides(nudge={"first#2": 0.5}))["1"], moved["1"])


def test_a_nudge_reaches_into_a_tuple_and_a_library_output():
    from transformers.modeling_outputs import BaseModelOutput

    def forward(self, x):
        return self.rnn(x)[0], self.inner(x).last_hidden_state

    inner = build("torch", lambda self, x: BaseModelOutput(last_hidden_state=x * 2))
    runner = runner_of(build("torch", forward, rnn=nn.GRU(8, 8), inner=inner))
    plain, moved = tapped(runner, PLAIN), tapped(runner, Overrides(nudge={"rnn": 1.0, "inner": 1.0}))
    assert all(np.array_equal(moved[name], nudged(plain[name], 1.0)) for name in "01")


def test_jitted_layers_are_tapped_and_nudged_after_earlier_calls():
    runner = runner_of(build("flax", nnx.jit(chain)))
    values = tapped(runner, Overrides(nudge={"first": 0.5}, earlier=({"0": X},)))
    assert list(values) == ["first", "second", "output"]
    close(values["output"], linear("second", nudged(linear("first", X), 0.5)))


@in_every_framework
def test_jitter_moves_values_and_gradients_by_about_an_ulp(framework):
    runner = runner_of(build(framework))
    plain, one, again, other = (tapped(runner, Overrides(jitter=seed)) for seed in (None, 0, 0, 1))
    assert all_bits(one) == all_bits(again) != all_bits(other)
    assert 0 < np.abs(one["first"] / plain["first"] - 1).max() < 3e-7
    gradients, moved = (runner.gradients({"0": X}, Overrides(jitter=seed))[1] for seed in (None, 0))
    assert 0 < max(np.abs(moved[name] - gradients[name]).max() for name in gradients) < 1e-6


def test_jitter_leaves_a_mask_whole():
    model = build("torch", lambda self, x: (1 - self.mask(x)) * -1e9, mask=build("torch", lambda _, x: (x > 0).float()))
    assert set(runner_of(model).run({"0": X}, None, Overrides(jitter=0))["output"].flat) == {0, -1e9}


def test_lack_of_memory_is_not_the_models_fault():
    with pytest.raises(MemoryError):
        runner_of(build("torch", lambda self, x: torch.empty(2**60))).run({"0": X})
