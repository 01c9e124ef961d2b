"""A streaming WeNet encoder as the BPU wants it: static, four axes, and convs within its limits.

A frame sequence is (1, channels, 1, time).
"""

from functools import reduce
from operator import add

import numpy as np

from portamento.backends.onnx.builder import Graph, Value
from portamento.backends.onnx.layers import Precision
from portamento.backends.onnx.xj3 import RULES
from portamento.families.wenet.config import CMVN, Config, Stack
from portamento.families.wenet.family import streaming_of
from portamento.families.wenet.onnx_graph import EncoderPlan
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import FLOAT32

LIMITS = RULES["operators"]["Conv"]


def spans(length: int, most: int) -> list[slice]:
    """The fewest stretches of at most `most`, as even as can be."""
    count = -(-length // most)
    return [slice(length * n // count, length * (n + 1) // count) for n in range(count)]


class BpuGraph(EncoderPlan):
    def __init__(self, config: Config, tensors: Tensors, frames: int, norms_as_convs: bool = False) -> None:
        """`frames` is a chunk's length."""
        super().__init__(Graph(11), tensors, Precision())
        self.config, self._frames, self._norms_as_convs = config, frames, norms_as_convs

    def conv(
        self, name: str, x: Value, weight: Array, bias: Array | None = None, stride: int = 1, groups: int = 1
    ) -> Value:
        """Split along the kernel's width and the input channels until each part is within the limits.

        Splitting a kernel needs a stride of 1, which holds for all that are wider than 7.
        """
        _, channels, height, width = weight.shape
        columns = spans(width, LIMITS["kernel"])
        most = min(LIMITS["channels_a_group"], LIMITS["kernel_elements"] // (height * min(width, LIMITS["kernel"])))
        parts: list[Value] = []
        for rows in spans(channels, most):
            for taps in columns:
                part = x if channels <= most else x.cut(1, rows.start, rows.stop)
                part = part if len(columns) == 1 else part.cut(3, taps.start, taps.stop - width or 2**62)
                kernel = weight[:, rows, :, taps]
                given = [self.graph.constant(f"{name}.kernel{len(parts)}", kernel)]
                given += [self.graph.constant(f"{name}.bias", bias)] if bias is not None and not parts else []
                parts.append(
                    part.apply("Conv", *given, kernel_shape=kernel.shape[2:], strides=[stride] * 2, group=groups)
                )
        return reduce(add, parts)

    def each_channel(self, name: str, x: Value, gain: Array, shift: Array | None = None) -> Value:
        return self.conv(name, x, gain.reshape(-1, 1, 1, 1), shift, groups=len(gain))

    def pointwise(self, path: str, x: Value, outputs: slice = slice(None), inputs: slice = slice(None)) -> Value:
        """Some of a linear layer's outputs, from some of its inputs. The bias goes with the first inputs."""
        weight = self.read(f"{path}.weight")
        bias = self.read(f"{path}.bias")[outputs] if self.has(f"{path}.bias") and not inputs.start else None
        name = f"{path}.{outputs.start or 0}.{inputs.start or 0}"
        return self.conv(name, x, weight.reshape(len(weight), -1, 1, 1)[outputs, inputs], bias)

    def linear(self, path: str, x: Value, matrix: Array | None = None) -> Value:
        with self.graph.layer(path):
            parts = [
                self.pointwise(path, x, some)
                for some in spans(len(self.read(f"{path}.weight")), LIMITS["channels_a_group"])
            ]
            return parts[0] if len(parts) == 1 else self.graph.op("Concat", *parts, axis=1)

    def scaled(self, x: Value, factor: float) -> Value:
        return x * np.full((1, 1, 1, 1), factor, FLOAT32)

    def sigmoid(self, x: Value, channels: int, frames: int) -> Value:
        """A few channels at a time, since a larger one would fall back to the CPU."""
        parts = spans(channels, max(RULES["operators"]["Sigmoid"]["elements"] // frames, 1))
        if len(parts) == 1:
            return x.apply("Sigmoid")
        return self.graph.op("Concat", *(x.cut(1, some.start, some.stop).apply("Sigmoid") for some in parts), axis=1)

    def activated(self, x: Value, kind: str, channels: int) -> Value:
        return x * self.sigmoid(x, channels, self._frames) if kind in ("swish", "silu") else self.activation(x, kind)

    def feed_forward(self, stack: Stack, path: str, x: Value) -> Value:
        if stack.feed_forward <= LIMITS["channels_a_group"]:
            hidden = self.activated(self.linear(f"{path}.w_1", x), stack.activation, stack.feed_forward)
            return self.linear(f"{path}.w_2", hidden)
        # The parts stay apart through the activation, since no tensor may be as wide as their sum.
        parts = []
        for some in spans(stack.feed_forward, LIMITS["channels_a_group"]):
            hidden = self.activated(self.pointwise(f"{path}.w_1", x, some), stack.activation, some.stop - some.start)
            parts.append(self.pointwise(f"{path}.w_2", hidden, inputs=some))
        return reduce(add, parts)

    def norm(self, path: str, x: Value, eps: float) -> Value:
        width = self.config.width
        with self.graph.layer(path):
            if self._norms_as_convs:
                # The BPU can't subtract, nor spread one channel over many. A 1x1 conv can do both.
                def mean(name: str, x: Value, gain: float, shift: float) -> Value:
                    one = self.conv(f"{path}.{name}", x, np.full((1, width, 1, 1), 1 / width, FLOAT32))
                    return self.conv(
                        f"{path}.{name}.spread",
                        one,
                        np.full((width, 1, 1, 1), gain, FLOAT32),
                        np.full(width, shift, FLOAT32),
                    )

                centred = x + mean("mean", x, -1, 0)
                y = centred * mean("variance", centred * centred, 1, eps).apply("Sqrt").apply("Reciprocal")
            else:
                centred = x - x.apply("ReduceMean", axes=[1])
                y = centred / ((centred * centred).apply("ReduceMean", axes=[1]) + eps).apply("Sqrt")
            return self.each_channel(path, y, self.read(f"{path}.weight"), self.read(f"{path}.bias"))

    def embed(self, chunk: Value, window: int, positions: Value | None) -> Value:
        config, graph, x = self.config, self.graph, chunk
        if config.cmvn:
            with graph.layer(CMVN):
                terms = {"minus_mean": -self.read(f"{CMVN}.mean"), "istd": self.read(f"{CMVN}.istd")}
                shift, gain = (graph.constant(f"{CMVN}.{n}", np.tile(v, (1, 1, window, 1))) for n, v in terms.items())
                x = (x + shift) * gain
        with graph.layer("encoder.embed"):
            for index, (_, stride) in enumerate(config.convs):
                path = f"encoder.embed.conv.{2 * index}"
                x = self.conv(path, x, self.read(f"{path}.weight"), self.read(f"{path}.bias"), stride).apply("Relu")
            path = f"encoder.embed.{config.projection}"
            kernel = self.read(f"{path}.weight").reshape(config.width, config.width, 1, -1)
            x = self.conv(path, x, kernel, self.read(f"{path}.bias")).transpose(0, 1, 3, 2)
            if config.positions != "no_pos":
                x = self.scaled(x, config.width**0.5)
            return (
                x + positions.cut(3, -config.subsampled(window)) if positions and config.positions == "abs_pos" else x
            )

    def masked_softmax(self, scores: Value, seen: Value) -> Value:
        """Exact, and with no value outside the scores' own range, since int8 has one scale for a whole tensor.

        Hidden keys get the lowest score, so they can't crowd out the others. Their share is then given back.
        """
        weights = seen.apply("Where", scores, scores.apply("ReduceMin")).apply("Softmax", axis=3)
        return seen.apply("Where", weights, 0.0).apply("LpNormalization", axis=3, p=1)

    def attention(self, path: str, x: Value, cache: Value, seen: Value, positions: Value | None) -> tuple[Value, Value]:
        """`cache` is (1, heads, key then value, time), and `seen` is boolean. Gives the longer cache too."""
        heads, width = self.config.encoder.heads, self.config.width
        depth = width // heads
        query, *new = (self.linear(f"{path}.linear_{letter}", x).reshape(1, heads, depth, -1) for letter in "qkv")
        # The identity conv gives the cache a quantisation scale of its own, as the other part of the join has.
        cache = self.each_channel(f"{path}.cache", cache, np.ones(heads, FLOAT32))
        pairs = self.graph.op("Concat", cache, self.graph.op("Concat", *new, axis=2), axis=3)
        query = query.transpose(0, 1, 3, 2)
        if positions and self.config.relative:
            u, v = (
                self.graph.constant(f"{path}.pos_bias_{n}", self.read(f"{path}.pos_bias_{n}")[None, :, None])
                for n in "uv"
            )
            places = self.linear(f"{path}.linear_pos", positions).reshape(1, heads, depth, -1)
            scores = (query + u) @ pairs.cut(2, 0, depth) + (query + v) @ places
        else:
            scores = query @ pairs.cut(2, 0, depth)
        weights = self.masked_softmax(self.scaled(scores, depth**-0.5), seen)
        mixed = pairs.cut(2, depth) @ weights.transpose(0, 1, 3, 2)
        return mixed.reshape(1, width, 1, -1), pairs

    def convolution(self, path: str, x: Value) -> Value:
        """`x` has the history in front."""
        config, width = self.config, self.config.width
        value, gate = (
            self.pointwise(f"{path}.pointwise_conv1", x, slice(start, start + width)) for start in (0, width)
        )
        y = value * self.sigmoid(gate, width, config.history + self._frames)
        with self.graph.layer(depthwise := f"{path}.depthwise_conv"):
            y = self.conv(
                depthwise, y, self.read(f"{depthwise}.weight")[:, :, None], self.read(f"{depthwise}.bias"), groups=width
            )
        if config.conv_norm == "layer_norm":
            y = self.norm(f"{path}.norm", y, config.conv_eps)
        else:
            with self.graph.layer(f"{path}.norm"):
                y = self.each_channel(f"{path}.norm", y, *self.batch_norm_terms(f"{path}.norm"))
        return self.linear(f"{path}.pointwise_conv2", self.activated(y, config.encoder.activation, width))


def input_shapes(config: Config, chunk_size: int, left_chunks: int) -> dict[str, tuple[int, ...]]:
    stack, cached = config.encoder, chunk_size * left_chunks
    shapes: dict[str, tuple[int, ...]] = {
        "chunk": (1, 1, streaming_of(config).window(chunk_size), config.mels),
        "att_cache": (1, stack.layers * stack.heads, 2 * config.width // stack.heads, cached),
        "cnn_cache": (1, config.width, stack.layers, config.history),
        "att_mask": (1, stack.heads, chunk_size, cached + chunk_size),
    }
    needs_positions = config.relative or config.positions == "abs_pos"
    return shapes | ({"pos_emb": (1, config.width, 1, cached + chunk_size)} if needs_positions else {})


def _describe(graph: Graph, inputs: dict[str, tuple[int, ...]], outputs: list[str]) -> None:
    same = {
        "input_type": "featuremap",
        "norm_type": "no_preprocess",
        "input_layout_train": "NCHW",
        "input_layout_rt": "NCHW",
    }
    graph.metadata |= {key: ";".join([value] * len(inputs)) for key, value in same.items()}
    graph.metadata |= {"input_name": ";".join(inputs), "output_name": ";".join(outputs)}
    graph.metadata["input_shape"] = ";".join("x".join(map(str, shape)) for shape in inputs.values())


def bpu_graphs(config: Config, tensors: Tensors, chunks: tuple[int, int], norms_as_convs: bool) -> dict[str, Graph]:
    built, head = BpuGraph(config, tensors, chunks[0], norms_as_convs), BpuGraph(config, tensors, chunks[0])
    shapes = input_shapes(config, *chunks)
    graph, heads = built.graph, config.encoder.heads
    given = {name: graph.input(name, shape) for name, shape in shapes.items()}
    seen = given["att_mask"].cast(bool)
    pairs, frames = [], []

    def attend(index: int, path: str, x: Value) -> Value:
        cache = given["att_cache"].cut(1, index * heads, (index + 1) * heads)
        mixed, longer = built.attention(path, x, cache, seen, given.get("pos_emb"))
        pairs.append(longer.cut(3, chunks[0]))
        return built.linear(f"{path}.linear_out", mixed)

    def convolve(index: int, path: str, x: Value) -> Value:
        cache = built.each_channel(
            f"{path}.cache", given["cnn_cache"].cut(2, index, index + 1), np.ones(config.width, FLOAT32)
        )
        x = graph.op("Concat", cache, x, axis=3)
        frames.append(x.cut(3, -config.history))
        return built.convolution(path, x)

    hidden = (1, config.width, 1, chunks[0])
    x = built.embed(given["chunk"], shapes["chunk"][2], given.get("pos_emb"))
    graph.output("output", built.encoder_layers(x, attend, convolve), hidden)
    graph.output("r_att_cache", graph.op("Concat", *pairs, axis=1), shapes["att_cache"])
    graph.output("r_cnn_cache", graph.op("Concat", *frames, axis=2), shapes["cnn_cache"])
    _describe(graph, shapes, ["output", "r_att_cache", "r_cnn_cache"])
    head.graph.output(
        "probs", head.linear("ctc.ctc_lo", head.graph.input("hidden", hidden)), (1, config.units, 1, chunks[0])
    )
    _describe(head.graph, {"hidden": hidden}, ["probs"])
    return {"encoder.onnx": graph, "ctc.onnx": head.graph}
