"""Whisper's network, channels last. Each runtime's graphs wrap it in their own inputs, outputs and caches."""

from collections.abc import Callable
from functools import partial

import numpy as np

from portamento.backends.onnx.builder import Value
from portamento.families.whisper.config import DECODER_POSITIONS, ENCODER_POSITIONS, Config
from portamento.families.whisper.onnx_export.weights import FloatWeights

_NORM_EPS = 1e-5
_CONV_TAPS = 3

Remember = Callable[[int, Value, Value], tuple[Value, Value]]
"""From a layer's number and its new keys and values, (batch, tokens, width), to all of them so far, by head."""
Listen = Callable[[int, Value], Value]
"""From a layer's number and its queries, by head, to what they gather from the audio."""


def _gelu(x: Value, approximate: str = "none") -> Value:
    # The reshape keeps onnxruntime from fusing the bias in, which makes GELU three times slower.
    return x.apply("Reshape", x.apply("Shape")).apply("Gelu", approximate=approximate)


def _silu(x: Value) -> Value:
    return x * x.apply("Sigmoid")


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "gelu": _gelu,
    "gelu_new": partial(_gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(_gelu, approximate="tanh"),
    "relu": lambda x: x.apply("Relu"),
    "silu": _silu,
    "swish": _silu,
}


def attend(queries: Value, keys: Value, values: Value, mask: Value | None = None) -> tuple[Value, Value]:
    """All are (batch, heads, time, head width), and the queries are scaled. Also gives the attention's weights."""
    scores = queries @ keys.transpose(0, 1, 3, 2)  # onnxruntime folds the transpose into the product
    weights = (scores if mask is None else scores + mask).apply("Softmax", axis=-1)
    return weights @ values, weights


class Network:
    def __init__(self, config: Config, weights: FloatWeights) -> None:
        self.config = config
        self.graph = weights.graph
        self._weights = weights

    def by_head(self, x: Value, heads: int) -> Value:
        """From (batch, time, width) to (batch, heads, time, head width)."""
        return x.reshape(0, 0, heads, self.config.width // heads).transpose(0, 2, 1, 3)

    def _norm(self, path: str, x: Value) -> Value:
        with self.graph.layer(path):
            gain, bias = (self._weights.plain(f"{path}.{part}") for part in ("weight", "bias"))
            return x.apply("LayerNormalization", gain, bias, epsilon=_NORM_EPS)

    def _queries(self, path: str, x: Value, heads: int) -> Value:
        scale = (self.config.width // heads) ** -0.5
        return self.by_head(self._weights.linear(f"{path}.q_proj", x), heads) * scale

    def _keys_and_values(self, path: str, x: Value) -> tuple[Value, Value]:
        return self._weights.linear(f"{path}.k_proj", x), self._weights.linear(f"{path}.v_proj", x)

    def _out(self, path: str, gathered: Value) -> Value:
        return self._weights.linear(f"{path}.out_proj", gathered.transpose(0, 2, 1, 3).reshape(0, 0, self.config.width))

    def _feed_forward(self, layer: str, x: Value) -> Value:
        hidden = self._weights.linear(f"{layer}.fc1", self._norm(f"{layer}.final_layer_norm", x))
        return self._weights.linear(f"{layer}.fc2", ACTIVATIONS[self.config.activation](hidden))

    def _conv(self, path: str, x: Value, stride: int) -> Value:
        """As a matrix product, which int8 kernels can run."""
        starts = self.graph.op("Range", 0, x.length(1), stride).reshape(-1, 1)
        windows = x.apply("Pad", [0, 1, 0, 0, 1, 0]).apply("Gather", starts + np.arange(_CONV_TAPS), axis=1)
        return _gelu(self._weights.linear(path, windows.reshape(0, 0, -1)))

    def _encoder_attention(self, path: str, x: Value) -> Value:
        heads = self.config.encoder.heads
        with self.graph.layer(path):
            queries = self._queries(path, x, heads)
            keys, values = (self.by_head(part, heads) for part in self._keys_and_values(path, x))
            return self._out(path, attend(queries, keys, values)[0])

    def encoder(self, features: Value) -> Value:
        """From (batch, mels, frames) to (batch, frames / 2, width)."""
        graph = self.graph
        with graph.layer("encoder"):
            x = self._conv("encoder.conv1", features.transpose(0, 2, 1), stride=1)
            x = self._conv("encoder.conv2", x, stride=2)
            with graph.layer("encoder.embed_positions"):
                places = self._weights.plain(ENCODER_POSITIONS).apply("Gather", graph.op("Range", 0, x.length(1), 1))
            x = x + places
            for layer in (f"encoder.layers.{number}" for number in range(self.config.encoder.layers)):
                with graph.layer(layer):
                    x = x + self._encoder_attention(
                        f"{layer}.self_attn", self._norm(f"{layer}.self_attn_layer_norm", x)
                    )
                    x = x + self._feed_forward(layer, x)
            return self._norm("encoder.layer_norm", x)

    def audio_keys_and_values(self, number: int, audio: Value) -> tuple[Value, Value]:
        """Of one layer of the decoder. All are (batch, frames, width)."""
        return self._keys_and_values(f"decoder.layers.{number}.encoder_attn", audio)

    def _decoder_layer(self, number: int, x: Value, mask: Value, remember: Remember, listen: Listen) -> Value:
        heads = self.config.decoder.heads
        layer = f"decoder.layers.{number}"
        with self.graph.layer(layer):
            path = f"{layer}.self_attn"
            y = self._norm(f"{path}_layer_norm", x)
            with self.graph.layer(path):
                queries = self._queries(path, y, heads)
                keys, values = remember(number, *self._keys_and_values(path, y))
                y = self._out(path, attend(queries, keys, values, mask)[0])
            x = x + y

            path = f"{layer}.encoder_attn"
            y = self._norm(f"{path}_layer_norm", x)
            with self.graph.layer(path):
                y = self._out(path, listen(number, self._queries(path, y, heads)))
            x = x + y
            return x + self._feed_forward(layer, x)

    def decoder(self, tokens: Value, seen: Value, remember: Remember, listen: Listen) -> Value:
        """From (batch, tokens) to their logits. `seen` is a scalar: how many tokens came before them."""
        graph = self.graph
        with graph.layer("decoder"):
            total = seen + tokens.length(1)
            places = graph.op("Range", seen, total, 1)
            visible = graph.op("Range", 0, total, 1).apply("LessOrEqual", places.reshape(-1, 1))
            mask = visible.apply("Where", 0.0, -np.inf)
            with graph.layer("decoder.embed_tokens"):
                x = self._weights.embedded("decoder.embed_tokens", tokens)
            with graph.layer("decoder.embed_positions"):
                positions = self._weights.plain(DECODER_POSITIONS).apply("Gather", places)
            x = x + positions
            for number in range(self.config.decoder.layers):
                x = self._decoder_layer(number, x, mask, remember, listen)
            x = self._norm("decoder.layer_norm", x)
        with graph.layer("proj_out"):
            return self._weights.logits("decoder.embed_tokens" if self.config.tied else "proj_out", x)
