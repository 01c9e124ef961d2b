"""The wav2vec2 family as an ONNX graph, channels last throughout."""

import numpy as np

from portamento.backends.onnx.builder import Graph, Value
from portamento.backends.onnx.layers import Layers, Precision
from portamento.families.wav2vec2.config import EXTRACTOR_EPS, POSITIONS, Config
from portamento.tensors import Tensors
from portamento.tensors.dtypes import FLOAT32, FLOAT64, DType


class Wav2Vec2Graph(Layers):
    def __init__(
        self,
        config: Config,
        tensors: Tensors,
        precision: Precision,
        dtype: DType = FLOAT32,
        padded: bool = False,
        eps: float | None = None,
    ) -> None:
        """`tensors` are canonical, with weight norm folded. With `eps`, the graph normalises its input."""
        super().__init__(Graph(), tensors, precision)
        self._config, graph = config, self.graph
        audio = graph.input("audio", ["batch", "samples"])
        self._lengths = graph.input("lengths", ["batch"], np.int64) if padded else None
        if eps is not None:
            audio = self._normalised(audio, eps)
        with graph.layer("feature_extractor"):
            x = self._first_conv(audio, dtype)
            for index in range(1, len(config.kernels)):
                x = self._conv(index, x)
        if config.projection_norm:
            x = self.norm("feature_projection.layer_norm", x, config.layer_norm_eps)
        x = self.linear("feature_projection.projection", x)
        with graph.layer("encoder"):
            x = self._encoder(x)
        x = self.linear("head", x) if config.head else x
        shape: list[int | str] = ["batch", "frames", config.labels or config.width]
        graph.output("logits" if config.head else "hidden", x if dtype == FLOAT32 else x.cast(FLOAT32), shape)
        if padded:
            graph.output("frame_lengths", self._frames(len(config.kernels)), ["batch"], np.int64)

    def _frames(self, convs: int) -> Value:
        assert self._lengths is not None
        frames = self._lengths
        for kernel, stride in zip(self._config.kernels[:convs], self._config.strides, strict=False):
            frames = (frames - kernel) / stride + 1
        return frames

    def _valid(self, x: Value, convs: int) -> Value:
        """(batch, time, 1), true on the frames of `x` that aren't padding."""
        return (
            self.graph.op("Range", 0, x.length(1), 1)
            .reshape(1, -1, 1)
            .apply("Less", self._frames(convs).reshape(-1, 1, 1))
        )

    def _centred(self, x: Value, convs: int) -> tuple[Value, Value]:
        """(batch, time, channels) less its mean over time, and zero on padding; and each item's count. In float64."""
        x = x.cast(FLOAT64)
        if self._lengths is None:
            return x - x.apply("ReduceMean", [1]), x.length(1).cast(FLOAT64)
        valid, count = self._valid(x, convs), self._frames(convs).reshape(-1, 1, 1).cast(FLOAT64)
        mean = valid.apply("Where", x, np.float64(0)).apply("ReduceSum", [1]) / count
        return valid.apply("Where", x - mean, np.float64(0)), count

    def _normalised(self, audio: Value, eps: float) -> Value:
        centred, count = self._centred(audio.reshape(0, 0, 1), 0)
        spread = ((centred * centred).apply("ReduceSum", [1]) / count + np.float64(eps)).apply("Sqrt")
        return (centred / spread).cast(FLOAT32).reshape(0, 0)

    def _first_conv(self, audio: Value, dtype: DType) -> Value:
        """Always in float32: it is small, and reads the raw waveform."""
        config, graph, path = self._config, self.graph, "feature_extractor.conv_layers.0"
        with graph.layer(path):
            windows = audio.apply("Gather", self.windows(audio.length(1), config.kernels[0], config.strides[0]), axis=1)
            matrix = graph.constant(f"{path}.conv.matrix", self.read(f"{path}.conv.weight")[:, 0].T)
            if config.extractor_norm == "layer":
                with graph.layer(f"{path}.conv"):
                    x = windows @ matrix + self.weight(f"{path}.conv.bias") if config.conv_bias else windows @ matrix
                x = self.norm(f"{path}.layer_norm", x, EXTRACTOR_EPS)
            else:
                # A conv is linear, so its channels' variances follow from its windows' small covariance matrix.
                # That spares three passes over the largest tensor in the model.
                with graph.layer(f"{path}.layer_norm"):
                    (centred, count), wide = self._centred(windows, 1), matrix.cast(FLOAT64)
                    variance = ((centred.transpose(0, 2, 1) @ centred / count @ wide) * wide).apply("ReduceSum", [1])
                    scaled = (wide / (variance + np.float64(EXTRACTOR_EPS)).apply("Sqrt")).cast(FLOAT32)
                    x = self._affine(centred.cast(FLOAT32), scaled * self.weight(f"{path}.layer_norm.weight"), path)
            x = self.activation(x, config.conv_activation, after_bias=False)
            graph.dtype = dtype
            return x if dtype == FLOAT32 else x.cast(dtype)

    def _affine(self, windows: Value, matrix: Value, path: str) -> Value:
        """One product that adds the norm's bias too, laid out as the next conv will want it."""
        bias = self.weight(f"{path}.layer_norm.bias").reshape(1, 1, -1) + matrix.cut(1, 0, 1) * 0.0
        matrix, windows = self.graph.op("Concat", matrix, bias, axis=1), windows.apply("Pad", [0, 0, 0, 0, 0, 1], 1.0)
        if self.stays_float("feature_extractor.conv_layers.1.conv"):
            return (matrix.transpose(0, 2, 1) @ windows.transpose(0, 2, 1)).transpose(0, 2, 1)
        return windows @ matrix

    def _conv(self, index: int, x: Value) -> Value:
        config, path = self._config, f"feature_extractor.conv_layers.{index}"
        with self.graph.layer(path):
            if self.stays_float(f"{path}.conv"):
                with self.graph.layer(f"{path}.conv"):
                    x = self._convolved(f"{path}.conv", x, config.strides[index])
            else:
                starts = self.windows(x.length(1), config.kernels[index], config.strides[index])
                weight, windows = self.read(f"{path}.conv.weight"), x.apply("Gather", starts, axis=1)
                windows = windows.reshape(0, 0, weight[0].size)
                x = self.linear(f"{path}.conv", windows, weight.T.reshape(-1, len(weight)))
            if config.extractor_norm == "layer":
                x = self.norm(f"{path}.layer_norm", x, EXTRACTOR_EPS)
            return self.activation(x, config.conv_activation, after_bias=False)

    def _convolved(self, path: str, x: Value, stride: int = 1, groups: int = 1) -> Value:
        """A float conv on channels-last values. onnxruntime cancels the transposes between two of them."""
        weight = self.read(f"{path}.weight").T
        # Stored as the matrix that int8 would round, so that every export has the same weights to check.
        matrix = self.graph.constant(f"{path}.matrix", weight.reshape(-1, weight.shape[2]))
        given = [matrix.reshape(*weight.shape).transpose(2, 1, 0)]
        given += [self.weight(f"{path}.bias")] if self.has(f"{path}.bias") else []
        if groups == 1:
            return x.transpose(0, 2, 1).apply("Conv", *given, strides=[stride]).transpose(0, 2, 1)
        # The 2-D kernel is the faster with groups, but on the extractor's long rows it outgrows the cache.
        given[0], x = given[0].apply("Unsqueeze", [2]), x.apply("Unsqueeze", [1]).transpose(0, 3, 1, 2)
        return x.apply("Conv", *given, strides=[1, stride], group=groups).transpose(0, 2, 3, 1).apply("Squeeze", [1])

    def _encoder(self, x: Value) -> Value:
        config, graph, mask, relative = self._config, self.graph, None, None
        if self._lengths is not None:
            valid = self._valid(x, len(config.kernels))
            x, mask = valid.apply("Where", x, 0.0), valid.apply("Where", 0.0, -np.inf).reshape(0, 1, 1, -1)
        if config.architecture == "wavlm":
            reach, steps = config.max_distance, graph.op("Range", 0, x.length(1), 1)
            table = self.read("encoder.layers.0.attention.rel_attn_embed.weight")[config.bucket_table(reach + 1)].T
            offsets = (steps - steps.reshape(-1, 1)).apply("Clip", -reach, reach) + reach
            relative = graph.constant("encoder.relative_bias", table).apply("Gather", offsets, axis=1)
        with graph.layer("encoder.pos_conv_embed"):
            padded = x.apply("Pad", [0, config.position_kernel // 2, 0, 0, (config.position_kernel - 1) // 2, 0])
            places = self._convolved(POSITIONS, padded, groups=config.position_groups)
            places = self.activation(places, config.conv_activation)
        x = x + places
        if not config.norm_first:
            x = self.norm("encoder.layer_norm", x, config.layer_norm_eps)
        for path in (f"encoder.layers.{index}" for index in range(config.layers)):
            with graph.layer(path):
                for norm, part in ((f"{path}.layer_norm", "attention"), (f"{path}.final_layer_norm", "feed_forward")):
                    y = self.norm(norm, x, config.layer_norm_eps) if config.norm_first else x
                    with graph.layer(f"{path}.{part}"):
                        y = (
                            self._attention(f"{path}.{part}", y, mask, relative)
                            if part == "attention"
                            else self._feed_forward(f"{path}.{part}", y)
                        )
                    x = x + y if config.norm_first else self.norm(norm, x + y, config.layer_norm_eps)
        return self.norm("encoder.layer_norm", x, config.layer_norm_eps) if config.norm_first else x

    def _feed_forward(self, path: str, x: Value) -> Value:
        return self.linear(
            f"{path}.output_dense",
            self.activation(self.linear(f"{path}.intermediate_dense", x), self._config.activation),
        )

    def _attention(self, path: str, x: Value, mask: Value | None, relative: Value | None) -> Value:
        heads, width = self._config.heads, self._config.width
        parts = self.together(f"{path}.qkv", [f"{path}.{letter}_proj" for letter in "qkv"], x)
        query, key, value = (part.reshape(0, 0, heads, width // heads) for part in parts)
        # Scaled before the product, which in float16 could overflow first.
        scale = self.graph.constant(f"{path}.scale", np.array((width // heads) ** -0.5))
        scores = (query.transpose(0, 2, 1, 3) * scale) @ key.transpose(0, 2, 3, 1)
        if relative is not None:
            # Each gate is the sum of four outputs, so the four rows can be summed first.
            gate = f"{path}.gru_rel_pos_linear"
            weight, bias = (self.read(f"{gate}.{part}").reshape(2, 4, -1).sum(axis=1).T for part in ("weight", "bias"))
            by_head = x.reshape(0, 0, heads, width // heads).transpose(0, 2, 1, 3)
            gates = (
                by_head @ self.graph.constant(f"{gate}.matrix", weight) + self.graph.constant(f"{gate}.bias", bias)
            ).apply("Sigmoid")
            first, second = self.split(gates, -1, 2)
            scores = scores + (first * (second * self.weight(f"{path}.gru_rel_pos_const") - 1.0) + 2.0) * relative
        weights = (scores if mask is None else scores + mask).apply("Softmax", axis=-1)
        return self.linear(
            f"{path}.out_proj", (weights @ value.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3).reshape(0, 0, width)
        )
