"""Where our graphs keep each of a Whisper model's weights, and what each layer has to read.

This says again what the builder says, on purpose, and from the other end: it starts from the graph's nodes.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from portamento.backends.onnx.audit import Audit
from portamento.backends.onnx.patterns import ProductPattern, check_windows
from portamento.backends.onnx.wiring import Miswired
from portamento.errors import some
from portamento.families.whisper.config import EMBEDDING, OUTPUT_LAYER, Config, Stack
from portamento.families.whisper.onnx_check.flow import GraphFlow
from portamento.families.whisper.onnx_check.optimum import AUDIO, PAST, PRESENT
from portamento.model import Account

_EPSILON = 1e-5
_PARTS = {"k": "key", "v": "value"}
_ACTIVATIONS = {"gelu_new": "tanh Gelu", "gelu_pytorch_tanh": "tanh Gelu", "gelu": "Gelu", "relu": "Relu"}
_ACTIVATIONS |= {"silu": "Sigmoid", "swish": "Sigmoid"}


def _expect(what: str, found: Iterable[str], wanted: Iterable[str]) -> None:
    found, wanted = list(found), list(wanted)
    if missing := [source for source in wanted if source not in found]:
        instead = [source for source in found if source not in wanted]
        raise Miswired(f"{some(missing)} doesn't reach {what}" + (f", and {some(instead)} does" if instead else ""))
    if extra := [source for source in found if source not in wanted]:
        raise Miswired(f"{some(extra)} reaches {what}, and should not")


class _Reader:
    """Of one graph. Each method is told what its layer must read, and gives the layers that make its result."""

    def __init__(self, audit: Audit, config: Config, stacked: bool) -> None:
        """In sherpa-onnx's graphs, the caches of all layers are `stacked` in one input."""
        self.audit, self.wiring, self.config, self.stacked = audit, audit.wiring, config, stacked
        layers = dict.fromkeys(name.rpartition(".")[0] for name in (*config.shapes(), OUTPUT_LAYER))
        self.flow = GraphFlow(self.wiring, layers)

    def reads(self, path: str, sources: Sequence[str]) -> None:
        _expect("it", self.flow.behind(self.wiring.result(path)), sources)

    def gives(self, output: str, sources: Sequence[str]) -> None:
        with self.audit.layer(output):
            found = self.flow.sources(output)
            _expect("it", found, sources)
            if found != list(sources):
                raise Miswired(f"it has {some(found)} in that order")

    def norm(self, path: str, sources: Sequence[str]) -> list[str]:
        self.audit.layer_norm(path)
        with self.audit.layer(path):
            self.reads(path, sources)
            epsilon = self.wiring.only(path, "LayerNormalization").attributes.get("epsilon", _EPSILON)
            if not math.isclose(epsilon, _EPSILON, rel_tol=1e-6):
                raise Miswired(f"its epsilon is {epsilon:.3g}, not {_EPSILON:g}")
        return [path]

    def linear(self, path: str, sources: Sequence[str]) -> ProductPattern | None:
        """A conv's product reads a window's taps, each with all its channels."""
        audit, wiring = self.audit, self.wiring
        with audit.layer(path):
            weight = audit.source(f"{path}.weight").arranged(lambda values: np.moveaxis(values, 1, -1))
            product = audit.product(wiring.before(wiring.result(path), ["Reshape"]), weight, audit.bias(path))
            self.reads(path, sources)
            return product
        return None

    def activation(self, path: str, after: str, kind: str) -> None:
        with self.audit.layer(path):
            readers = self.wiring.readers(self.wiring.result(after))
            readers += [
                later
                for node in readers
                if node.operator == "Reshape"
                for later in self.wiring.readers(node.outputs[0])
            ]
            found = [
                f"tanh {node.operator}" if node.attributes.get("approximate") == b"tanh" else node.operator
                for node in readers
            ]
            if _ACTIVATIONS[kind] not in found:
                raise Miswired(f"its activation is not {kind}")

    def table(self, path: str, name: str) -> str:
        """An int8 table has a column for each entry, and a step for each column."""
        with self.audit.layer(path):
            lookups = [node for node in self.wiring.within(path, "Gather") if self.wiring.operand(node.inputs[0])]
            if len({node.inputs[1] for node in lookups}) != 1:
                raise Miswired("it doesn't look up the entries of one table")
            table, *steps = (self.wiring.constant(node, 0) for node in lookups)
            wanted = self.audit.source(name)
            self.audit.hold(table, wanted.arranged(np.transpose) if lookups[0].attributes.get("axis") else wanted)
            self.audit.claim(step.name for step in steps)
        return path

    def attention(self, path: str, stack: Stack, rows: Sequence[str], sources: dict[str, list[str]]) -> str:
        """`sources` has what its keys and its values come from, by `k` and `v`."""
        self.linear(f"{path}.q_proj", rows)
        with self.audit.layer(path):
            found = self.flow.attentions(path, self.config.width)
            _expect("its keys", (name for one in found for name in self.flow.sources(one.keys)), sources["k"])
            _expect("its values", (name for one in found for name in self.flow.sources(one.values)), sources["v"])
            scale = (self.config.width // stack.heads) ** -0.5
            for one in found:
                _expect("its queries", self.flow.sources(one.queries), [f"{path}.q_proj"])
                if one.heads != stack.heads:
                    raise Miswired(f"it has {one.heads} heads, not {stack.heads}")
                if not math.isclose(one.scale, scale, rel_tol=1e-6):
                    raise Miswired(f"it scales its scores by {one.scale:.4g}, not {scale:.4g}")
        self.linear(f"{path}.out_proj", [f"{path}.q_proj", *sources["k"], *sources["v"]])
        return f"{path}.out_proj"

    def projections(self, path: str, rows: Sequence[str]) -> dict[str, list[str]]:
        for letter in _PARTS:
            self.linear(f"{path}.{letter}_proj", rows)
        return {letter: [f"{path}.{letter}_proj"] for letter in _PARTS}

    def feed_forward(self, layer: str, stream: Sequence[str]) -> str:
        self.linear(f"{layer}.fc1", self.norm(f"{layer}.final_layer_norm", stream))
        self.activation(f"{layer}.activation_fn", f"{layer}.fc1", self.config.activation)
        self.linear(f"{layer}.fc2", [f"{layer}.fc1"])
        return f"{layer}.fc2"

    def encoder(self) -> None:
        stream = list(self.wiring.inputs)
        for path in ("encoder.conv1", "encoder.conv2"):
            if product := self.linear(path, stream):
                with self.audit.layer(path):
                    check_windows(self.wiring, product.rows)
            self.activation(path, path, "gelu")
            stream = [path]
        stream.append(self.table("encoder.embed_positions", "encoder.embed_positions.weight"))
        for layer in (f"encoder.layers.{number}" for number in range(self.config.encoder.layers)):
            path = f"{layer}.self_attn"
            rows = self.norm(f"{path}_layer_norm", stream)
            stream.append(self.attention(path, self.config.encoder, rows, self.projections(path, rows)))
            stream.append(self.feed_forward(layer, stream))
        audio = self.norm("encoder.layer_norm", stream)
        if not self.stacked:
            return self.gives("last_hidden_state", audio)
        paths = [f"decoder.layers.{number}.encoder_attn" for number in range(self.config.decoder.layers)]
        for path in paths:
            self.projections(path, audio)
        for letter, output in zip(_PARTS, self.wiring.outputs, strict=False):
            self.gives(output, [f"{path}.{letter}_proj" for path in paths])
        return None

    def _self_attention(self, number: int, stream: Sequence[str]) -> str:
        path = f"decoder.layers.{number}.self_attn"
        rows = self.norm(f"{path}_layer_norm", stream)
        sources = self.projections(path, rows)
        for letter, part in _PARTS.items():
            cache = f"{number}.decoder.{part}"
            sources[letter].insert(0, f"in_n_layer_self_{letter}_cache[{number}]" if self.stacked else PAST + cache)
            if not self.stacked:
                self.gives(PRESENT + cache, sources[letter])
        return self.attention(path, self.config.decoder, rows, sources)

    def _cross_attention(self, number: int, stream: Sequence[str]) -> str:
        path = f"decoder.layers.{number}.encoder_attn"
        rows = self.norm(f"{path}_layer_norm", stream)
        if self.stacked:
            sources = {letter: [f"n_layer_cross_{letter}[{number}]"] for letter in _PARTS}
        else:
            sources = self.projections(path, [AUDIO])
            for letter, part in _PARTS.items():
                self.gives(f"{PRESENT}{number}.encoder.{part}", sources[letter])
                sources[letter].append(f"{PAST}{number}.encoder.{part}")
        return self.attention(path, self.config.decoder, rows, sources)

    def decoder(self) -> None:
        numbers = range(self.config.decoder.layers)
        stream = [self.table("decoder.embed_tokens", EMBEDDING)]
        stream.append(self.table("decoder.embed_positions", "decoder.embed_positions.weight"))
        for number in numbers:
            stream.append(self._self_attention(number, stream))
            stream.append(self._cross_attention(number, stream))
            stream.append(self.feed_forward(f"decoder.layers.{number}", stream))
        self.linear("proj_out", self.norm("decoder.layer_norm", stream))
        self.gives("logits", ["proj_out"])
        for letter in _PARTS if self.stacked else ():
            new = [f"decoder.layers.{number}.self_attn.{letter}_proj" for number in numbers]
            self.gives(f"out_n_layer_self_{letter}_cache", [f"in_n_layer_self_{letter}_cache", *new])


def account_of(encoder: Audit, decoder: Audit, config: Config, stacked: bool) -> Account:
    _Reader(encoder, config, stacked).encoder()
    _Reader(decoder, config, stacked).decoder()
    encoder.close()
    decoder.close()
    return Account(
        encoder.expected + decoder.expected, encoder.left_out + decoder.left_out, encoder.faults + decoder.faults
    )
