"""Core ML programs that Portamento didn't write: traced by coremltools, or compiled by Apple and given weights."""

import re
import struct
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

_BLOB = re.compile(r"tensor<(\w+), \[([\d, ]*)\]>\(BLOBFILE\(path = [^,]*, offset = uint64\((\d+)\)")


def traced(model, path, samples, precision="float32", int8=False, target="iOS18", forward=None, mask=False):
    """The usual way: trace, convert, and quantise. `samples` is a length, or the least, most and default."""
    import coremltools as ct
    import torch
    from coremltools.converters.mil.frontend.torch import ops
    from coremltools.optimize import coreml as optimize

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = model

        def forward(self, *inputs):
            return forward(self.net, *inputs) if forward else self.net(*inputs)[0].log_softmax(-1)

    def cast(context, node, dtype, name):
        """Under NumPy 2.4, coremltools' own fails on a length that is an array of one number."""
        known = context[node.inputs[0]].val
        if known is None:
            return original(context, node, dtype, name)
        return context.add(ops.mb.const(val=dtype(np.ravel(known)[0]), name=node.name), node.name)

    original, fixed = ops._cast, isinstance(samples, int)
    example, shape = torch.randn(1, samples if fixed else samples[2]), (1, samples if fixed else ct.RangeDim(*samples))
    inputs = [ct.TensorType("audio", shape, np.float32), *[ct.TensorType("attention_mask", shape, np.int32)] * mask]
    with warnings.catch_warnings(action="ignore"), mock.patch.object(ops, "_cast", cast), torch.no_grad():
        program = ct.convert(
            torch.jit.trace(Wrapper().eval(), (example, *[torch.ones_like(example).int()] * mask), check_trace=False),
            inputs=inputs,
            outputs=[ct.TensorType("logprobs")],
            minimum_deployment_target=getattr(ct.target, target),
            compute_precision=getattr(ct.precision, precision.upper()),
            skip_model_load=True,
        )
        if int8:
            config = optimize.OpLinearQuantizerConfig(mode="linear_symmetric", weight_threshold=int8)
            program = optimize.linear_quantize_weights(program, optimize.OptimizationConfig(config))
    program.save(str(path))
    return path


def with_random_weights(program: Path, folder: Path) -> dict[str, np.ndarray]:
    """Copy a compiled int8 program that has no weights, and fill its blobs. Returns its weights by name."""
    text, random, weights, count = (program / "model.mil").read_text(), np.random.default_rng(0), {}, 0
    (folder / "weights").mkdir(parents=True)
    (folder / "model.mil").write_text(text)
    with (folder / "weights/weight.bin").open("wb") as file:
        for line in text.splitlines():
            name = line.partition(" = ")[0].rpartition(" ")[2]
            for dtype, axes, offset in _BLOB.findall(line):
                shape = tuple(map(int, axes.split(",")))
                if dtype == "int8":
                    values = random.integers(-127, 128, shape, np.int8)
                elif name in weights:
                    values = np.float32(random.uniform(0.7, 1.3, shape) / 74 / weights[name][0].size ** 0.5)
                else:
                    values = np.float32(random.normal(name.endswith(("norm_weight", "const")), 0.1, shape))
                weights[name], count = weights.get(name, 1) * values, count + 1
                file.seek(int(offset))
                file.write(
                    struct.pack("<IIQQ40x", 0xDEADBEEF, 4 if dtype == "int8" else 2, values.nbytes, int(offset) + 64)
                )
                file.write(values.tobytes())
            if inline := re.search(r"^ *tensor<fp32, \[([\d, ]+)\]> net_.*val = [^(]*\((\[.*\])\)", line):
                values = [float.fromhex(word) for word in re.findall(r"[^][, ]+", inline[2])]
                weights[name] = np.array(values, np.float32).reshape(list(map(int, inline[1].split(","))))
        file.seek(0)
        file.write(struct.pack("<II", count, 2))
    return weights
