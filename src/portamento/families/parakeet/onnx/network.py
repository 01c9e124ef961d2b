"""The encoder and the heads as ONNX nodes, channels last. A float weight is not read until its graph is saved."""

import math

import numpy as np

from portamento.backends.onnx.builder import Graph, Value
from portamento.backends.onnx.layers import Layers, Precision
from portamento.families.parakeet.config import CTC_HEAD, EMBEDDING, JOINT_HEAD, LSTM, NORM_EPS, SUBSAMPLING, Config
from portamento.tensors import Array, Tensor, Tensors, ops
from portamento.tensors.dtypes import FLOAT16, FLOAT32

OPSET = 17

_HIDDEN_SCORE = -1e30
_ONNX_GATES = [0, 3, 1, 2]  # torch's are input, forget, cell, output, and ONNX's input, output, forget, cell


class Network(Layers):
    def __init__(self, config: Config, tensors: Tensors, precision: Precision, halved: bool = False) -> None:
        """`halved` matrices are stored in float16. onnxruntime widens them as it loads."""
        super().__init__(Graph(OPSET), tensors, precision)
        self.config = config
        self._halved = halved

    def _large(self, name: str, tensor: Tensor) -> Value:
        stored = self.graph.weight(name, ops.cast(tensor, FLOAT16 if self._halved else FLOAT32, name))
        return stored.cast(FLOAT32) if self._halved else stored

    def linear(self, path: str, x: Value, matrix: Array | None = None) -> Value:
        if not self.stays_float(path):
            return super().linear(path, x, matrix)
        weight = self._tensors[f"{path}.weight"]
        rows = ops.reshape(weight, (weight.shape[0], -1))
        with self.graph.layer(path):
            return self._with_bias(path, x @ self._large(f"{path}.matrix", ops.transpose(rows, (1, 0))))

    def _with_bias(self, path: str, x: Value) -> Value:
        return x + self.weight(f"{path}.bias") if self.has(f"{path}.bias") else x

    def _real(self, lengths: Value, frames: Value) -> Value:
        """(batch, frames), true where an item is no padding."""
        return self.graph.op("Range", 0, frames, 1).apply("Less", lengths.reshape(-1, 1))

    def _subsample(self, feats: Value, lengths: Value) -> tuple[Value, Value]:
        sizes = self.config.encoder
        x = feats.apply("Unsqueeze", [1])  # (batch, channels, frames, bins)
        for conv in sizes.convs:
            shape: dict[str, object] = {}
            if conv.kind != "pointwise":
                x = x * self._real(lengths, x.length(2)).cast(FLOAT32).apply("Unsqueeze", [1, 3])
                lengths = (lengths + 1) / 2
                shape = {"strides": [2, 2], "pads": [1] * 4, "group": sizes.channels if conv.kind == "depthwise" else 1}
            with self.graph.layer(conv.path):
                x = x.apply("Conv", self.weight(f"{conv.path}.weight"), self.weight(f"{conv.path}.bias"), **shape)
            if conv.kind != "depthwise":
                x = x.apply("Relu")
        return self.linear(f"{SUBSAMPLING}.out", x.transpose(0, 2, 1, 3).reshape(0, 0, -1)), lengths

    def _positions(self, frames: Value) -> Value:
        """(1, 2 * frames - 1, width), with no table and so no longest input."""
        width = self.config.encoder.width
        exponents = np.arange(0, width, 2, dtype=FLOAT32) * np.float32(-math.log(10_000) / width)
        rates = self.graph.constant("frequencies", np.exp(exponents.astype(np.float64))[:, None])
        angles = self.graph.op("Range", frames - 1, frames.apply("Neg"), -1).cast(FLOAT32).reshape(-1, 1, 1) * rates
        return self.graph.op("Concat", angles.apply("Sin"), angles.apply("Cos"), axis=2).reshape(1, -1, width)

    def _by_head(self, x: Value) -> Value:
        return x.reshape(0, 0, self.config.encoder.heads, -1).transpose(0, 2, 1, 3)

    def _by_key(self, by_distance: Value, frames: Value) -> Value:
        """From (batch, heads, queries, distances) to (batch, heads, queries, keys).

        Cut into rows that are one shorter, each query's row starts one distance earlier than the last one's.
        """
        count = frames.reshape(1)
        flat = by_distance.apply("Pad", [0, 0, 0, 0, 0, 0, 0, 1]).reshape(0, 0, -1)
        shape = self.graph.op("Concat", [0, 0], count, count * 2 - 1, axis=0)
        return flat.cut(2, count - 1, count * count * 2 - 1).apply("Reshape", shape).cut(3, 0, count)

    def _attention(self, path: str, x: Value, positions: Value, mask: Value, frames: Value) -> Value:
        sizes = self.config.encoder
        with self.graph.layer(path):
            query, key, value = (self._by_head(self.linear(f"{path}.linear_{part}", x)) for part in "qkv")
            places = self._by_head(self.linear(f"{path}.linear_pos", positions))
            biases = (f"{path}.pos_bias_{term}" for term in "uv")
            u, v = (self.graph.constant(name, self.read(name)[:, None]) for name in biases)
            by_content = (query + u) @ key.transpose(0, 1, 3, 2)
            by_distance = (query + v) @ places.transpose(0, 1, 3, 2)
            scores = (by_content + self._by_key(by_distance, frames)) * (sizes.width // sizes.heads) ** -0.5 + mask
            gathered = scores.apply("Softmax", axis=-1) @ value
            return self.linear(f"{path}.linear_out", gathered.transpose(0, 2, 1, 3).reshape(0, 0, -1))

    def _conv_norm(self, path: str, x: Value) -> Value:
        if self.config.encoder.conv_norm == "layer_norm":
            return self.norm(path, x, NORM_EPS)
        gain = self.read(f"{path}.weight") / np.sqrt(self.read(f"{path}.running_var") + NORM_EPS)
        shift = self.read(f"{path}.bias") - gain * self.read(f"{path}.running_mean")
        with self.graph.layer(path):
            return x * self.graph.constant(f"{path}.gain", gain) + self.graph.constant(f"{path}.shift", shift)

    def _convolution(self, path: str, x: Value, keep: Value, windows: Value) -> Value:
        reach = self.config.encoder.kernel // 2
        with self.graph.layer(path):
            value, gate = self.split(self.linear(f"{path}.pointwise_conv1", x), -1, 2)
            # onnxruntime's Sigmoid is exact only to 1e-7, and the norm after a shut gate may have a gain of 1,000.
            x = value * keep / (gate.apply("Neg").apply("Exp") + 1.0)
            with self.graph.layer(depthwise := f"{path}.depthwise_conv"):
                # onnxruntime runs a grouped Conv one tiny product at a time, which is slower than this.
                taps = self.graph.constant(f"{depthwise}.taps", self.read(f"{depthwise}.weight")[:, 0].T)
                x = x.apply("Pad", [0, reach, 0] * 2).apply("Gather", windows, axis=1) * taps
                x = self._with_bias(depthwise, x.apply("ReduceSum", [2], keepdims=0))
            x = self.activation(self._conv_norm(f"{path}.batch_norm", x), "silu")
            return self.linear(f"{path}.pointwise_conv2", x)

    def _feed_forward(self, block: str, half: str, x: Value) -> Value:
        x = self.norm(f"{block}.norm_{half}", x, NORM_EPS)
        with self.graph.layer(path := f"{block}.{half}"):
            return self.linear(f"{path}.linear2", self.activation(self.linear(f"{path}.linear1", x), "silu"))

    def encoder(self, feats: Value, lengths: Value) -> tuple[Value, Value]:
        """From (batch, frames, mels) to (batch, fewer frames, width), with each item's frames."""
        sizes = self.config.encoder
        x, lengths = self._subsample(feats, lengths)
        if sizes.scales_input:
            x = x * math.sqrt(sizes.width)
        frames = x.length(1)
        real = self._real(lengths, frames)
        mask = real.apply("Unsqueeze", [1, 2]).apply("Where", 0.0, _HIDDEN_SCORE)
        keep = real.cast(FLOAT32).apply("Unsqueeze", [2])
        positions = self._positions(frames)
        windows = self.windows(frames + (sizes.kernel - 1), sizes.kernel)
        for block in (f"encoder.layers.{layer}" for layer in range(sizes.layers)):
            with self.graph.layer(block):
                x = x + self._feed_forward(block, "feed_forward1", x) * 0.5
                y = self.norm(f"{block}.norm_self_att", x, NORM_EPS)
                x = x + self._attention(f"{block}.self_attn", y, positions, mask, frames)
                x = x + self._convolution(f"{block}.conv", self.norm(f"{block}.norm_conv", x, NORM_EPS), keep, windows)
                x = x + self._feed_forward(block, "feed_forward2", x) * 0.5
                x = self.norm(f"{block}.norm_out", x, NORM_EPS)
        return x, lengths

    def ctc(self, encoded: Value) -> Value:
        return self.linear(CTC_HEAD, encoded).apply("LogSoftmax", axis=-1)

    def _gates(self, name: str) -> Array:
        values = self.read(f"{LSTM}.lstm.{name}")
        return values.reshape(4, -1, *values.shape[1:])[_ONNX_GATES].reshape(1, *values.shape)

    def predictor(self, targets: Value, h: Value, c: Value) -> tuple[Value, Value, Value]:
        """From (batch, steps) to (batch, steps, width). The states are (layers, batch, width)."""
        head, graph = self.config.transducer, self.graph
        assert head is not None
        with graph.layer(EMBEDDING):
            x = self._large(f"{EMBEDDING}.weight", self._tensors[f"{EMBEDDING}.weight"]).apply("Gather", targets)
        states = []
        with graph.layer(LSTM):
            x = x.transpose(1, 0, 2)
            for layer in range(head.layers):
                biases = np.concatenate([self._gates(f"bias_{side}_l{layer}") for side in ("ih", "hh")], axis=1)
                arrays = {"W": self._gates(f"weight_ih_l{layer}"), "R": self._gates(f"weight_hh_l{layer}"), "B": biases}
                weights = [graph.constant(f"{LSTM}.{layer}.{name}", values) for name, values in arrays.items()]
                before = [state.cut(0, layer, layer + 1) for state in (h, c)]
                x, *after = graph.several("LSTM", 3, x, *weights, None, *before, hidden_size=head.width)
                x = x.apply("Squeeze", [1])
                states.append(after)
            x = x.transpose(1, 0, 2)
        new_h, new_c = (graph.op("Concat", *layers, axis=0) for layers in zip(*states, strict=True))
        return x, new_h, new_c

    def joint(self, encoded: Value, predicted: Value) -> Value:
        """From (batch, frames, width) and (batch, steps, width) to raw logits of (batch, frames, steps, logits)."""
        assert self.config.transducer is not None
        heard = self.linear("joint.enc", encoded).apply("Unsqueeze", [2])
        said = self.linear("joint.pred", predicted).apply("Unsqueeze", [1])
        return self.linear(JOINT_HEAD, self.activation(heard + said, self.config.transducer.activation))
