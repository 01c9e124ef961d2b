"""WeNet's encoder, CTC head and decoders as ONNX nodes, channels last throughout."""

from collections.abc import Callable
from functools import partial

import numpy as np

from portamento.backends.onnx.builder import Graph, Value
from portamento.backends.onnx.layers import Layers, Precision
from portamento.families.wenet.config import CMVN, Config, Stack, frequencies
from portamento.tensors import Tensors
from portamento.tensors.dtypes import FLOAT32

OPSET = 17  # the first with LayerNormalization, and the last that the onnxruntime 1.13.1 of WeNet's runtime takes
HIDDEN = -1e30

Sublayer = Callable[[str, Value], Value]


class EncoderPlan(Layers):
    """The order of an encoder's sublayers. A subclass says how each is computed."""

    config: Config

    def residual(self, stack: Stack, norm: str, path: str, sublayer: Sublayer, x: Value, weight: float = 1.0) -> Value:
        y = self.norm(norm, x, stack.eps) if stack.norm_first else x
        with self.graph.layer(path):
            y = sublayer(path, y)
        x = x + (y if weight == 1 else self.scaled(y, weight))
        return x if stack.norm_first else self.norm(norm, x, stack.eps)

    def scaled(self, x: Value, factor: float) -> Value:
        return x * factor

    def feed_forward(self, stack: Stack, path: str, x: Value) -> Value:
        return self.linear(f"{path}.w_2", self.activation(self.linear(f"{path}.w_1", x), stack.activation))

    def encoder_layers(
        self, x: Value, attend: Callable[[int, str, Value], Value], convolve: Callable[[int, str, Value], Value]
    ) -> Value:
        config, stack = self.config, self.config.encoder
        step, feed = partial(self.residual, stack), partial(self.feed_forward, stack)
        first, last = ("norm_mha", "norm_ff") if config.conformer else ("norm1", "norm2")
        for index in range(stack.layers):
            with self.graph.layer(path := f"encoder.encoders.{index}"):
                if config.macaron:
                    x = step(f"{path}.norm_ff_macaron", f"{path}.feed_forward_macaron", feed, x, 0.5)
                x = step(f"{path}.{first}", f"{path}.self_attn", partial(attend, index), x)
                if config.kernel:
                    x = step(f"{path}.norm_conv", f"{path}.conv_module", partial(convolve, index), x)
                x = step(f"{path}.{last}", f"{path}.feed_forward", feed, x, 0.5 if config.macaron else 1.0)
                if config.kernel:
                    x = self.norm(f"{path}.norm_final", x, stack.eps)
        return self.norm("encoder.after_norm", x, stack.eps) if stack.norm_first else x

    def batch_norm_terms(self, path: str) -> tuple[np.ndarray, np.ndarray]:
        gain = self.read(f"{path}.weight") / np.sqrt(self.read(f"{path}.running_var") + self.config.conv_eps)
        return gain, self.read(f"{path}.bias") - gain * self.read(f"{path}.running_mean")


class WenetGraph(EncoderPlan):
    def __init__(self, config: Config, tensors: Tensors, precision: Precision) -> None:
        super().__init__(Graph(OPSET), tensors, precision)
        self.config = config

    def sinusoids(self, start: Value | int, stop: Value) -> Value:
        """(1, frames, width), with no table and so no last position."""
        steps = self.graph.op("Range", start, stop, 1).cast(FLOAT32).reshape(-1, 1, 1)
        angles = steps * self.graph.constant("frequencies", frequencies(self.config.width)[:, None])
        return self.graph.op("Concat", angles.apply("Sin"), angles.apply("Cos"), axis=2).reshape(
            1, -1, self.config.width
        )

    def embed(self, feats: Value, offset: Value | int) -> Value:
        config, graph = self.config, self.graph
        if config.cmvn:
            with graph.layer(CMVN):
                feats = (feats - self.weight(f"{CMVN}.mean")) * self.weight(f"{CMVN}.istd")
        with graph.layer("encoder.embed"):
            x, bins, channels = feats.reshape(0, 0, 0, 1), config.mels, 1
            for index, (kernel, stride) in enumerate(config.convs):
                across = np.arange(0, bins - kernel + 1, stride)[:, None, None] + np.arange(kernel)
                places = self.windows(x.length(1), kernel, stride).reshape(-1, 1, kernel, 1) * bins + across
                patches = (
                    x.reshape(0, -1, channels).apply("Gather", places, axis=1).reshape(0, 0, 0, kernel**2 * channels)
                )
                matrix = (
                    self.read(f"encoder.embed.conv.{2 * index}.weight").transpose(2, 3, 1, 0).reshape(-1, config.width)
                )
                x, bins, channels = (
                    self.linear(f"encoder.embed.conv.{2 * index}", patches, matrix).apply("Relu"),
                    len(across),
                    config.width,
                )
            matrix = (
                self.read(f"encoder.embed.{config.projection}.weight")
                .reshape(-1, channels, bins)
                .T.reshape(-1, config.width)
            )
            x = self.linear(f"encoder.embed.{config.projection}", x.reshape(0, 0, bins * channels), matrix)
            if config.positions != "no_pos":
                x = x * config.width**0.5
            return x + self.sinusoids(offset, x.length(1) + offset) if config.positions == "abs_pos" else x

    def _by_head(self, x: Value, heads: int) -> Value:
        return x.reshape(0, 0, heads, self.config.width // heads).transpose(0, 2, 1, 3)

    def attention(
        self,
        stack: Stack,
        path: str,
        query: Value,
        key: Value,
        value: Value,
        mask: Value | None,
        positions: Value | None = None,
    ) -> Value:
        """All (batch, heads, time, head width). `mask` is added to the scores."""
        if positions is None:
            scores = query @ key.transpose(0, 1, 3, 2)
        else:
            u, v = (
                self.graph.constant(f"{path}.pos_bias_{name}", self.read(f"{path}.pos_bias_{name}")[:, None])
                for name in "uv"
            )
            places = self._by_head(self.linear(f"{path}.linear_pos", positions), stack.heads)
            scores = (query + u) @ key.transpose(0, 1, 3, 2) + (query + v) @ places.transpose(0, 1, 3, 2)
        scores = scores * (self.config.width // stack.heads) ** -0.5
        mixed = (scores if mask is None else scores + mask).apply("Softmax", axis=-1) @ value
        return self.linear(f"{path}.linear_out", mixed.transpose(0, 2, 1, 3).reshape(0, 0, self.config.width))

    def projected(self, stack: Stack, path: str, x: Value) -> list[Value]:
        parts = self.together(f"{path}.qkv", [f"{path}.linear_{letter}" for letter in "qkv"], x)
        return [self._by_head(part, stack.heads) for part in parts]

    def positions(self, start: Value | int, stop: Value) -> Value | None:
        if not self.config.relative:
            return None
        return self.sinusoids(start, stop) * 0.0 if self.config.positions == "no_pos" else self.sinusoids(start, stop)

    def convolution(self, path: str, x: Value, taps: Value) -> Value:
        """`x` has the history in front. `taps` are the depthwise conv's windows."""
        config, graph = self.config, self.graph
        value, gate = self.split(self.linear(f"{path}.pointwise_conv1", x), -1, 2)
        y = value * gate.apply("Sigmoid")
        with graph.layer(depthwise := f"{path}.depthwise_conv"):
            y = y if config.causal else y.apply("Pad", [0, config.kernel // 2, 0] * 2)
            # onnxruntime runs a grouped Conv one tiny product at a time, which is slower than this.
            y = y.apply("Gather", taps, axis=1) * graph.constant(
                f"{depthwise}.taps", self.read(f"{depthwise}.weight")[:, 0].T
            )
            y = y.apply("ReduceSum", [2], keepdims=0) + self.weight(f"{depthwise}.bias")
        if config.conv_norm == "layer_norm":
            y = self.norm(f"{path}.norm", y, config.conv_eps)
        else:
            with graph.layer(f"{path}.norm"):
                gain, shift = self.batch_norm_terms(f"{path}.norm")
                y = y * graph.constant(f"{path}.norm.gain", gain) + graph.constant(f"{path}.norm.shift", shift)
        return self.linear(f"{path}.pointwise_conv2", self.activation(y, config.encoder.activation))

    def step(
        self, chunk: Value, offset: Value, required: Value, att_cache: Value, cnn_cache: Value, att_mask: Value | None
    ) -> list[Value]:
        """One chunk of a stream: the output, and both caches. `offset` and `required` are scalars."""
        config, graph, stack = self.config, self.graph, self.config.encoder
        x = self.embed(chunk, offset)
        total = att_cache.length(2) + x.length(1)
        positions = self.positions(offset - att_cache.length(2), offset + x.length(1))
        # The runtime sends a whole chunk's mask with a short last chunk too.
        mask = att_mask and att_mask.cut(2, 0, total.reshape(1)).apply("Where", 0.0, HIDDEN)
        old_pairs, pairs, frames = self.split(att_cache, 0, stack.layers), [], []
        start = required.apply("Less", 0).apply("Where", 0, (total - required).apply("Max", 0)).reshape(1)
        old_frames = (
            self.split(cnn_cache.reshape(0, config.width, config.history).transpose(0, 2, 1), 0, stack.layers)
            if config.history
            else []
        )
        taps = self.windows(x.length(1) + (config.kernel - 1), config.kernel) if config.kernel else x

        def attend(index: int, path: str, x: Value) -> Value:
            query, *new = self.projected(stack, path, x)
            joined = graph.op("Concat", old_pairs[index], graph.op("Concat", *new, axis=3), axis=2)
            pairs.append(joined.cut(2, start))
            key, value = self.split(joined, 3, 2)
            return self.attention(stack, path, query, key, value, mask, positions)

        def convolve(index: int, path: str, x: Value) -> Value:
            if config.history:
                x = graph.op("Concat", old_frames[index], x, axis=1)
                frames.append(x.cut(1, -config.history))
            return self.convolution(path, x, taps)

        x = self.encoder_layers(x, attend, convolve)
        if frames:
            cnn_cache = (
                graph.op("Concat", *frames, axis=0).transpose(0, 2, 1).reshape(0, 1, config.width, config.history)
            )
        return [x, graph.op("Concat", *pairs, axis=0), cnn_cache]

    def whole(self, feats: Value, lengths: Value) -> tuple[Value, Value]:
        """A padded batch: the output, and each item's frames."""
        config, graph, stack = self.config, self.graph, self.config.encoder
        x = self.embed(feats, 0)
        ahead = config.stride - 1 if config.mask_rule == "old" else config.stride - config.right_context - 1
        counts, steps = (
            ((lengths + ahead) / config.stride).apply("Min", x.length(1)),
            graph.op("Range", 0, x.length(1), 1),
        )
        seen = steps.apply("Less", counts.reshape(-1, 1, 1, 1))
        keep = seen.cast(FLOAT32).reshape(0, -1, 1)
        if config.static_chunk > 0 and not config.dynamic_chunk:
            seen = seen.apply(
                "And", (steps / config.static_chunk).apply("LessOrEqual", (steps / config.static_chunk).reshape(-1, 1))
            )
        mask, positions = seen.apply("Where", 0.0, HIDDEN), self.positions(0, x.length(1))
        taps = self.windows(x.length(1) + (config.kernel - 1), config.kernel) if config.kernel else x

        def attend(index: int, path: str, x: Value) -> Value:
            query, key, value = self.projected(stack, path, x)
            return self.attention(stack, path, query, key, value, mask, positions)

        def convolve(index: int, path: str, x: Value) -> Value:
            return self.convolution(path, (x * keep).apply("Pad", [0, config.history, 0, 0, 0, 0]), taps) * keep

        return self.encoder_layers(x, attend, convolve), counts

    def ctc(self, hidden: Value) -> Value:
        with self.graph.layer("ctc"):
            return self.linear("ctc.ctc_lo", hidden).apply("LogSoftmax", axis=-1)

    def decoder(self, root: str, depth: int, tokens: Value, memory: Value) -> Value:
        """Log-probabilities. The causal mask alone keeps a hypothesis's padding from its real steps."""
        graph, stack = self.graph, self.config.decoder
        assert stack is not None
        steps = graph.op("Range", 0, tokens.length(1), 1)
        mask = steps.apply("LessOrEqual", steps.reshape(-1, 1)).apply("Where", 0.0, HIDDEN)

        def own(path: str, x: Value) -> Value:
            query, key, value = self.projected(stack, path, x)
            return self.attention(stack, path, query, key, value, mask)

        def source(path: str, x: Value) -> Value:
            query = self._by_head(self.linear(f"{path}.linear_q", x), stack.heads)
            key, value = (self._by_head(self.linear(f"{path}.linear_{letter}", memory), stack.heads) for letter in "kv")
            return self.attention(stack, path, query, key, value, None)

        with graph.layer(root):
            x = self.weight(f"{root}.embed.0.weight").apply("Gather", tokens) * self.config.width**0.5
            x = x + self.sinusoids(0, tokens.length(1))
            for path in (f"{root}.decoders.{index}" for index in range(depth)):
                with graph.layer(path):
                    parts: dict[str, Callable[[str, Value], Value]] = {
                        "self_attn": own,
                        "src_attn": source,
                        "feed_forward": partial(self.feed_forward, stack),
                    }
                    for number, (name, sublayer) in enumerate(parts.items(), 1):
                        x = self.residual(stack, f"{path}.norm{number}", f"{path}.{name}", sublayer, x)
            x = self.linear(
                f"{root}.output_layer", self.norm(f"{root}.after_norm", x, stack.eps) if stack.norm_first else x
            )
        return x.apply("LogSoftmax", axis=-1)
