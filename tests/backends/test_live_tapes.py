"""Tapes of Flax and Paddle models, whose operations are not heard through any means of the framework's own."""

import sys

import jax
import jax.numpy as jnp
import paddle
import pytest
from backends.tape_models import assert_no_gaps, sources, writers
from flax import nnx
from live_models import X, build, linear, runner_of, tapped
from support import close

from portamento.model import PLAIN, Overrides
from portamento.tensors.dtypes import FLOAT64

F = paddle.nn.functional


def scanned(model, x):
    def step(state, frame):
        state = jnp.tanh(model.first(frame) + state)
        return state, state

    return jax.lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1]


def flax_layers():
    rngs = nnx.Rngs(0)
    cell = nnx.SimpleCell(8, 8, recurrent_kernel_init=nnx.initializers.lecun_normal(), rngs=rngs)
    return nnx.Sequential(nnx.LayerNorm(8, rngs=rngs), nnx.relu, nnx.RNN(cell))


def paddle_layers():
    nn = paddle.nn
    return nn.Sequential(
        nn.Conv1D(5, 5, 3, padding=1),
        nn.BatchNorm1D(5),
        nn.TransformerEncoderLayer(8, 2, 16),
        nn.LSTM(8, 8),
    )


def in_place(model, x):
    y = model.first(x).clone()
    y[:, :2] = x[:, 3:]
    y += x
    y.scale_(0.5).tanh_()
    paddle.assign(y * 2, y)
    return F.leaky_relu_(y)


FORWARDS = {
    "flax operators": lambda m, x: (2 / (1 + abs(-x) ** 2) - x.mT.mT @ m.first.kernel)[..., ::-1].astype(float).sum(1),
    "flax indexing": lambda m, x: jnp.concatenate(jnp.split(x.at[:, 0].set(x[:, 1])[:, jnp.array([1, 0])], 2, -1)),
    "flax jit": lambda m, x: nnx.jit(lambda m, x: m.second(jax.jit(jnp.sin)(m.first(x))))(m, x),
    "flax scan": scanned,
    "flax cond": lambda m, x: jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, m.first(x)),
    "flax vmap": lambda m, x: jax.vmap(lambda row: jax.nn.relu(jnp.convolve(row, row[:3])))(m.first(x)[0]),
    "flax remat": lambda m, x: m.second(jax.checkpoint(lambda x: jnp.sin(x) * x)(m.first(x))),
    "flax spectra": lambda m, x: jnp.einsum("btf,bsf->bts", jnp.abs(jnp.fft.rfft(x)), jax.nn.softmax(x[..., :5])),
    "flax layers": lambda m, x: m.stack(x),
    "paddle operators": lambda m, x: (2 / (1 + abs(-x) ** 2) - x.mT.mT @ m.first.weight)[..., ::-1].double().sum(1),
    "paddle indexing": lambda m, x: paddle.concat(paddle.split(x.data[:, paddle.to_tensor([1, 0])].detach(), 2, -1)),
    "paddle in place": in_place,
    "paddle spectra": lambda m, x: paddle.einsum("btf,bsf->bts", paddle.fft.rfft(x).abs(), F.softmax(x[..., :5])),
    "paddle layers": lambda m, x: m.stack(x)[0],
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_value_is_followed_from_the_input_to_the_output(name):
    framework, _, kind = name.partition(" ")
    extra = {"stack": {"flax": flax_layers, "paddle": paddle_layers}[framework]()} if kind == "layers" else {}
    runner = runner_of(build(framework, FORWARDS[name], **extra))
    heard = tapped(runner, PLAIN)
    tape = runner.tape({"0": X}, ())
    assert_no_gaps(tape, [tensor.read() for tensor in runner.weights().values()])
    assert all(writers(tape, values) for values in heard.values())
    assert tape.inputs["0"] in sources(tape, writers(tape, list(heard.values())[-1])[-1])
    assert {step.operation.file for step in tape.steps if not step.layer} <= {__file__}


def test_a_conv_shows_its_padding_and_a_cells_calls_are_counted():
    runner = runner_of(build("flax", lambda m, x: m.conv(scanned(m, x)), conv=nnx.Conv(8, 8, 3, rngs=nnx.Rngs(0))))
    steps = runner.tape({"0": X}, {"first#2"}).steps
    (conv,) = (step for step in steps if step.operation.name == "conv")
    assert conv.layer == "conv" and conv.operation.arguments["padding"] == "SAME"
    assert [step.layer for step in steps if step.sealed] == ["first#2"]


@pytest.mark.parametrize("framework", ["flax", "paddle"])
def test_a_tape_is_in_the_precision_that_was_asked_for(framework):
    tape = runner_of(build(framework)).tape({"0": X}, (), Overrides(FLOAT64))
    close(tape.values[tape.steps[-1].writes[0]], linear("second", linear("first", X.astype(FLOAT64))), 1e-12)


def test_a_substitute_of_another_shape_goes_into_compiled_code():
    runner = runner_of(build("flax", FORWARDS["flax jit"]))
    *_, plain = tapped(runner, PLAIN).values()
    *_, output = tapped(runner, Overrides(substitute={"first": lambda values: values[:, :3]})).values()
    close(output, plain[:, :3], 1e-5)


def test_a_sealed_layer_reads_what_it_is_given_by_keyword():
    tape = runner_of(build("paddle", lambda m, x: m.first(input=x))).tape({"0": X}, {"first"})
    assert tape.steps[0].reads == (tape.inputs["0"],)


@pytest.mark.parametrize("framework", ["flax", "paddle"])
def test_nothing_stays_changed_when_the_model_raises(framework):
    def state():
        return sys.getprofile(), jax.config.jax_disable_jit, dict(vars(paddle.Tensor)), dict(vars(paddle._C_ops))

    before = state()
    tape = runner_of(build(framework, lambda m, x: m.first(x) @ x)).tape({"0": X}, ())
    assert tape.steps[-1] in writers(tape, linear("first", X)) and state() == before
