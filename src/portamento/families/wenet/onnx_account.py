"""Where the ONNX and sherpa-onnx exports keep each of a WeNet model's weights.

This says again what the builder says, on purpose, and from the other end: it starts from the graph's nodes.
"""

import math

import numpy as np

from portamento.backends.onnx.audit import Audit, Wanted, computed
from portamento.backends.onnx.patterns import attention_in, check_windows
from portamento.backends.onnx.wiring import Miswired
from portamento.families.wenet.config import CMVN, Config, Stack
from portamento.tensors import Array


class WenetAudit:
    """A method for each kind of layer, in a channels-last graph."""

    def __init__(self, audit: Audit, config: Config) -> None:
        self.audit = audit
        self.wiring = audit.wiring
        self.config = config

    def file(self, name: str) -> None:
        """Every weight that a file of this name must have, and no other."""
        if name in ("encoder.onnx", "model.onnx", "model-streaming.onnx"):
            self.encoder()
        if name in ("ctc.onnx", "model.onnx", "model-streaming.onnx"):
            self.linear("ctc.ctc_lo")
        if name == "decoder.onnx":
            self.decoders()
        self.sinusoids()
        self.audit.close()

    def encoder(self) -> None:
        config = self.config
        if config.cmvn:
            with self.audit.layer(CMVN):
                self.cmvn()
        with self.audit.layer("encoder.embed"):
            self.subsampling()
        order = ["encoder.embed"]
        for index in range(config.encoder.layers):
            order += self._encoder_layer(f"encoder.encoders.{index}")
        if config.encoder.norm_first:
            self.layer_norm("encoder.after_norm", config.encoder.eps)
            order.append("encoder.after_norm")
        self.audit.in_order(order)

    def _encoder_layer(self, block: str) -> list[str]:
        """Returns its parts, in the order that they must run."""
        config, norms = self.config, {}
        if config.macaron:
            self.feed_forward(f"{block}.feed_forward_macaron")
            norms["feed_forward_macaron"] = "norm_ff_macaron"
        self.attention(f"{block}.self_attn", config.relative)
        norms["self_attn"] = "norm_mha" if config.conformer else "norm1"
        if config.kernel:
            self._conv_module(f"{block}.conv_module")
            norms["conv_module"] = "norm_conv"
        self.feed_forward(f"{block}.feed_forward")
        norms["feed_forward"] = "norm_ff" if config.conformer else "norm2"
        order = self._norms(block, norms, config.encoder)
        if config.kernel:
            self.layer_norm(f"{block}.norm_final", config.encoder.eps)
            order.append(f"{block}.norm_final")
        return order

    def _norms(self, block: str, norms: dict[str, str], stack: Stack) -> list[str]:
        """`norms` has each sublayer's. Returns sublayers and norms, in the order that they must run."""
        order: list[str] = []
        for sublayer, norm in norms.items():
            self.layer_norm(f"{block}.{norm}", stack.eps)
            order += [norm, sublayer] if stack.norm_first else [sublayer, norm]
        return [f"{block}.{name}" for name in order]

    def _conv_module(self, path: str) -> None:
        with self.audit.layer(path):
            self.gated_convs(path)
        norm = f"{path}.norm"
        if self.config.conv_norm == "layer_norm":
            self.layer_norm(norm, self.config.conv_eps)
        else:
            weight, bias, mean, variance = (
                self.audit.source(f"{norm}.{name}") for name in ("weight", "bias", "running_mean", "running_var")
            )
            gain = computed(
                lambda weight, variance: weight / np.sqrt(variance + self.config.conv_eps), weight, variance
            )
            shift = computed(lambda bias, mean, gain: bias - mean * gain, bias, mean, gain)
            with self.audit.layer(norm):
                self.each_channel(norm, gain, shift)
        self.linear(f"{path}.pointwise_conv2")

    def decoders(self) -> None:
        wiring, stack = self.wiring, self.config.decoder
        for output, (root, depth) in zip(("score", "r_score"), self.config.decoders().items(), strict=False):
            assert stack is not None
            with self.audit.layer(root):
                self._embedding(root)
                if wiring.maker(output, "LogSoftmax").inputs[0] != wiring.result(f"{root}.output_layer"):
                    raise Miswired(f"it doesn't give the output {output}")
            order: list[str] = []
            for index in range(depth):
                block = f"{root}.decoders.{index}"
                self.attention(f"{block}.self_attn", relative=False)
                self.attention(f"{block}.src_attn", relative=False)
                self.feed_forward(f"{block}.feed_forward")
                order += self._norms(block, {"self_attn": "norm1", "src_attn": "norm2", "feed_forward": "norm3"}, stack)
            if stack.norm_first:
                self.layer_norm(f"{root}.after_norm", stack.eps)
                order.append(f"{root}.after_norm")
            self.linear(f"{root}.output_layer")
            self.audit.in_order([*order, f"{root}.output_layer"])

    def _embedding(self, root: str) -> None:
        lookups = [node for node in self.wiring.within(root, "Gather") if self.wiring.operand(node.inputs[0])]
        if [node.attributes.get("axis", 0) for node in lookups] != [0]:
            raise Miswired("it doesn't look up the rows of one table")
        self.audit.hold(self.wiring.constant(lookups[0], 0), self.audit.source(f"{root}.embed.0.weight"))

    def attention(self, path: str, relative: bool) -> None:
        audit = self.audit
        with audit.layer(path):
            found = attention_in(self.wiring, path)
            if [len(query.added) for query, _ in found.scores] != ([1, 1] if relative else [0]):
                raise Miswired(f"it should have {'both' if relative else 'no'} position terms")
            query, key = found.scores[0]
            self.projections(
                {f"{path}.linear_q": query.layer, f"{path}.linear_k": key.layer, f"{path}.linear_v": found.value.layer}
            )
            if relative:
                second_query, places = found.scores[1]
                if second_query.layer != query.layer:
                    raise Miswired("its two terms have different queries")
                self.linear(f"{path}.linear_pos", places.layer)
                for name, term in (("pos_bias_u", query), ("pos_bias_v", second_query)):
                    by_head = audit.source(f"{path}.{name}").arranged(lambda values: np.expand_dims(values, 1))
                    audit.hold(term.added[0], by_head)
        self.linear(f"{path}.linear_out")

    def sinusoids(self) -> None:
        """No source has these, but they are the architecture's."""
        width = self.config.width

        def radians_a_frame() -> Array:
            exponents = [np.float32(step) * np.float32(-math.log(10_000) / width) for step in range(0, width, 2)]
            return np.array([[math.exp(exponent)] for exponent in exponents])

        sines = [node for node in self.wiring.nodes if node.operator == "Sin"]
        with self.audit.layer("positions"):
            for operand in {self.wiring.constant(self.wiring.maker(node.inputs[0], "Mul"), 1) for node in sines}:
                self.audit.hold(operand, computed(radians_a_frame))

    def cmvn(self) -> None:
        self.audit.hold(self.wiring.term(CMVN, "Sub"), self.audit.source(f"{CMVN}.mean"))
        self.audit.hold(self.wiring.term(CMVN, "Mul"), self.audit.source(f"{CMVN}.istd"))

    def subsampling(self) -> None:
        """Each product reads channels innermost, where torch's weights have them outermost."""
        audit, wiring, width = self.audit, self.wiring, self.config.width
        for index in range(len(self.config.convs)):
            path = f"encoder.embed.conv.{2 * index}"
            weight = audit.source(f"{path}.weight").arranged(lambda values: np.moveaxis(values, 1, -1))
            check_windows(wiring, audit.product(wiring.result(path), weight, audit.bias(path)).rows)
        path = f"encoder.embed.{self.config.projection}"
        weight = audit.source(f"{path}.weight").arranged(lambda values: values.reshape(width, width, -1).swapaxes(1, 2))
        rows = audit.product(wiring.result(path), weight, audit.bias(path)).rows
        wiring.maker(wiring.before(rows, ["Reshape"]), "Relu")

    def gated_convs(self, path: str) -> None:
        audit, wiring, depthwise = self.audit, self.wiring, f"{path}.depthwise_conv"
        audit.linear(f"{path}.pointwise_conv1")
        readers = wiring.readers(wiring.result(f"{path}.pointwise_conv1"))
        gates = [wiring.readers(node.outputs[-1]) for node in readers if node.operator == "Split"]
        if [node.operator for gate in gates for node in gate] != ["Sigmoid"]:
            raise Miswired("the second half of its first conv is not the gate")
        taps = audit.source(f"{depthwise}.weight").arranged(lambda values: values.squeeze(1).transpose())
        audit.hold(wiring.term(depthwise, "Mul"), taps)
        audit.hold(wiring.term(depthwise, "Add"), audit.source(f"{depthwise}.bias"))
        check_windows(wiring, wiring.only(depthwise, "Mul").inputs[0])

    def each_channel(self, layer: str, gain: Wanted, shift: Wanted) -> None:
        self.audit.hold(self.wiring.term(layer, "Mul"), gain)
        self.audit.hold(self.wiring.term(layer, "Add"), shift)

    def layer_norm(self, path: str, eps: float) -> None:
        self.audit.layer_norm(path)

    def linear(self, path: str, layer: str | None = None) -> None:
        self.audit.linear(path, layer)

    def projections(self, layers: dict[str, str]) -> None:
        self.audit.linears(layers)

    def feed_forward(self, path: str) -> None:
        self.linear(f"{path}.w_1")
        self.linear(f"{path}.w_2")
        self.audit.in_order([f"{path}.w_1", f"{path}.w_2"])
