"""One model in every backend: a linear layer, a block with code of its own around a second, and a third."""

import numpy as np
from backends import onnx_models

from portamento.backends.coreml.runner import MilRunner
from portamento.backends.live import LiveArtifact
from portamento.formats.reading import open_checkpoint

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 5, 8), np.float32)
WEIGHTS = {name: RANDOM.standard_normal((8, 8), np.float32) / 3 for name in ("first", "block.inner", "last")}
BIASES = {name: RANDOM.standard_normal(8, np.float32) / 3 for name in WEIGHTS}


def linear(name, x):
    return x @ WEIGHTS[name] + BIASES[name]


def in_torch():
    import torch
    from torch.nn.functional import gelu, pad

    def layer(name):
        made = torch.nn.Linear(8, 8)
        made.load_state_dict({"weight": torch.tensor(WEIGHTS[name].T), "bias": torch.tensor(BIASES[name])})
        return made

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = layer("block.inner")

        def forward(self, x):
            y = pad(x, (0, 0, 1, 0), mode="reflect")  # torch pad
            y = y * 0.35  # torch mul
            y = gelu(y, approximate="tanh")  # torch gelu
            return self.inner(y)[:, :-1] + x  # torch add

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.block, self.last = layer("first"), Block(), layer("last")

        def forward(self, x):
            return self.last(self.block(self.first(x)))

    return Model().eval()


def in_flax():
    import jax.numpy as jnp
    from flax import nnx
    from jax.nn import gelu

    def layer(name):
        made = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        made.kernel.set_value(jnp.asarray(WEIGHTS[name]))
        made.bias.set_value(jnp.asarray(BIASES[name]))
        return made

    class Block(nnx.Module):
        def __init__(self):
            self.inner = layer("block.inner")

        def __call__(self, x):
            y = jnp.pad(x, ((0, 0), (1, 0), (0, 0)), mode="reflect")  # flax pad
            y = y * 0.35  # flax mul
            y = gelu(y, approximate=True)  # flax gelu
            return self.inner(y)[:, :-1] + x  # flax add

    class Model(nnx.Module):
        def __init__(self):
            self.first, self.block, self.last = layer("first"), Block(), layer("last")

        def __call__(self, x):
            return self.last(self.block(self.first(x)))

    return Model()


def in_paddle():
    import paddle
    from paddle.nn.functional import gelu

    def layer(name):
        made = paddle.nn.Linear(8, 8)
        made.set_state_dict({"weight": WEIGHTS[name], "bias": BIASES[name]})
        return made

    class Block(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.inner = layer("block.inner")

        def forward(self, x):
            y = paddle.nn.functional.pad(x, [1, 0], mode="reflect", data_format="NLC")  # paddle pad
            y = y * 0.35  # paddle mul
            y = gelu(y, approximate=True)  # paddle gelu
            return self.inner(y)[:, :-1] + x  # paddle add

    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.block, self.last = layer("first"), Block(), layer("last")

        def forward(self, x):
            return self.last(self.block(self.first(x)))

    model = Model()
    model.eval()
    return model


def in_onnx(folder):
    return onnx_models.exported(in_torch(), folder / "model.onnx", X, opset_version=20)


def in_coreml(folder):
    import coremltools as ct
    from coremltools.converters.mil import Builder as mb

    def layer(name, x):
        return mb.linear(x=x, weight=WEIGHTS[name].T.copy(), bias=BIASES[name], name=name.replace(".", "_"))

    @mb.program(input_specs=[mb.TensorSpec(X.shape)], opset_version=ct.target.iOS17)
    def program(x):
        x = layer("first", x)
        y = mb.pad(x=x, pad=[1, 0, 0, 0], mode="reflect", name="padded")
        y = mb.gelu(x=mb.mul(x=y, y=0.35), mode="TANH_APPROXIMATION")
        y = mb.slice_by_index(x=layer("block.inner", y), begin=[0, 0, 0], end=[0, -1, 0], end_mask=[True, False, True])
        return layer("last", mb.add(x=y, y=x, name="block"))

    how = {"minimum_deployment_target": ct.target.iOS17, "compute_precision": ct.precision.FLOAT32}
    converted = ct.convert(program, skip_model_load=True, pass_pipeline=ct.PassPipeline.EMPTY, **how)
    converted.save(str(folder / "model.mlpackage"))
    return folder / "model.mlpackage"


def runner_in(backend, folder):
    if backend == "onnx":
        return onnx_models.opened(in_onnx(folder)).load().runner
    if backend == "coreml":
        taps = {name: name.replace(".", "_") for name in ("first", "block.inner", "block", "last")}
        return MilRunner(open_checkpoint(in_coreml(folder)), taps=taps)
    model = {"torch": in_torch, "flax": in_flax, "paddle": in_paddle}[backend]()
    return LiveArtifact(model, {}).load().runner


def assert_no_gaps(tape, stored):
    """Whatever a step reads is an input, an earlier step's result, one of the `stored` arrays, or tiny."""
    written = set(tape.inputs.values())
    sorted_values = [np.sort(values, None) for values in stored]
    for step in tape.steps:
        for key in set(step.reads) - written:
            found = np.sort(tape.values[key], None)
            tiny = found.size == 1 or (found.dtype.kind in "iub" and found.size <= 16)
            assert tiny or any(np.array_equal(found, values) for values in sorted_values), step
        assert written.isdisjoint(step.writes)
        written.update(step.writes)


def writers(tape, values):
    def is_it(found):
        return found.shape == values.shape and np.allclose(found, values, 1e-5, 1e-5)

    return [step for step in tape.steps if any(is_it(tape.values[key]) for key in step.writes)]


def sources(tape, step):
    """The keys of all that a step depends on."""
    found = set(step.reads)
    for earlier in reversed(tape.steps):
        if found.intersection(earlier.writes):
            found.update(earlier.reads)
    return found
