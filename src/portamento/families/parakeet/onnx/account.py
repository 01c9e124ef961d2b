"""Where the graphs keep each of a model's weights.

This says again what the builder says, on purpose, and from the other end: it starts from the graph's nodes.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from portamento.backends.onnx.audit import Audit, computed, stacked
from portamento.backends.onnx.patterns import check_windows
from portamento.backends.onnx.wiring import Miswired, Node
from portamento.families.parakeet.config import CTC_HEAD, EMBEDDING, JOINT_HEAD, LSTM, NORM_EPS, SUBSAMPLING, Config
from portamento.tensors import Array


def _in_onnx_order(values: Array) -> Array:
    into, forget, cell, out = np.split(values, 4)
    return np.concatenate([into, out, forget, cell])


class ParakeetAudit:
    def __init__(self, audit: Audit, config: Config) -> None:
        self.audit = audit
        self.wiring = audit.wiring
        self.config = config

    def file(self) -> None:
        """Every weight that a graph of these inputs must have, and no other."""
        inputs = self.wiring.inputs
        if "audio_signal" in inputs:
            self._encoder()
            if self.config.ctc:
                self.audit.linear(CTC_HEAD)
        if "targets" in inputs:
            self._predictor()
        if "encoder_outputs" in inputs:
            for path in ("joint.enc", "joint.pred", JOINT_HEAD):
                self.audit.linear(path)
        self.audit.close()

    def _encoder(self) -> None:
        audit, sizes = self.audit, self.config.encoder
        order = [conv.path for conv in sizes.convs]
        for path in order:
            with audit.layer(path):
                node = self.wiring.only(path, "Conv")
                audit.hold(self.wiring.constant(node, 1), audit.source(f"{path}.weight"))
                audit.hold(self.wiring.constant(node, 2), audit.source(f"{path}.bias"))
        audit.linear(f"{SUBSAMPLING}.out")
        order.append(f"{SUBSAMPLING}.out")
        for layer in range(sizes.layers):
            order += self._block(f"encoder.layers.{layer}")
        audit.in_order(order)
        with audit.layer("positions"):
            self._frequencies()

    def _block(self, block: str) -> list[str]:
        """Returns its layers, in the order that they must run."""
        order = []
        sublayers: dict[str, Callable[[], list[str]]] = {
            "norm_feed_forward1": partial(self._feed_forward, f"{block}.feed_forward1"),
            "norm_self_att": partial(self._attention, f"{block}.self_attn"),
            "norm_conv": partial(self._convolution, f"{block}.conv"),
            "norm_feed_forward2": partial(self._feed_forward, f"{block}.feed_forward2"),
            "norm_out": list,
        }
        for norm, sublayer in sublayers.items():
            self.audit.layer_norm(f"{block}.{norm}")
            order += [f"{block}.{norm}", *sublayer()]
        return order

    def _linears(self, *paths: str) -> list[str]:
        for path in paths:
            self.audit.linear(path)
        return list(paths)

    def _feed_forward(self, path: str) -> list[str]:
        return self._linears(f"{path}.linear1", f"{path}.linear2")

    def _projection_behind(self, node: Node, position: int) -> str:
        return self.wiring.maker(self.wiring.before(node.inputs[position], ["Transpose", "Reshape"])).layer

    def _attention(self, path: str) -> list[str]:
        """Each projection and each bias is known by the product that it goes into."""
        audit, wiring = self.audit, self.wiring
        *_, out = self._linears(*(f"{path}.linear_{part}" for part in ("q", "k", "v", "pos", "out")))
        with audit.layer(path):
            products = {self._projection_behind(node, 1): node for node in wiring.within(path, "MatMul")}
            if set(products) != {f"{path}.linear_{part}" for part in ("k", "pos", "v")}:
                raise Miswired("its products are not with its keys, its positions and its values")
            wiring.maker(products[f"{path}.linear_v"].inputs[0], "Softmax")
            for term, part in (("u", "k"), ("v", "pos")):
                added = wiring.maker(products[f"{path}.linear_{part}"].inputs[0], "Add")
                if self._projection_behind(added, 0) != f"{path}.linear_q":
                    raise Miswired("its queries come from another projection")
                by_head = audit.source(f"{path}.pos_bias_{term}").arranged(lambda values: values[:, None])
                audit.hold(wiring.constant(added, 1), by_head)
        return [out]

    def _convolution(self, path: str) -> list[str]:
        audit, wiring = self.audit, self.wiring
        first, last = self._linears(f"{path}.pointwise_conv1", f"{path}.pointwise_conv2")
        with audit.layer(depthwise := f"{path}.depthwise_conv"):
            taps = audit.source(f"{depthwise}.weight").arranged(lambda values: values.squeeze(1).transpose())
            audit.hold(wiring.term(depthwise, "Mul"), taps)
            audit.hold_bias(next(iter(wiring.terms(depthwise, "Add")), None), audit.bias(depthwise))
            check_windows(wiring, wiring.only(depthwise, "Mul").inputs[0])
        self._conv_norm(f"{path}.batch_norm")
        return [first, depthwise, f"{path}.batch_norm", last]

    def _conv_norm(self, path: str) -> None:
        audit = self.audit
        if self.config.encoder.conv_norm == "layer_norm":
            audit.layer_norm(path)
            return
        weight, bias, mean, variance = (
            audit.source(f"{path}.{name}") for name in ("weight", "bias", "running_mean", "running_var")
        )
        gain = computed(lambda weight, variance: weight / np.sqrt(variance + NORM_EPS), weight, variance)
        with audit.layer(path):
            audit.hold(self.wiring.term(path, "Mul"), gain)
            audit.hold(self.wiring.term(path, "Add"), computed(lambda b, m, g: b - m * g, bias, mean, gain))

    def _frequencies(self) -> None:
        """No source has these, but they are the architecture's."""
        width = self.config.encoder.width
        rates = computed(lambda: np.array([[math.pow(10_000, -step / width)] for step in range(0, width, 2)]))
        sines = [node for node in self.wiring.nodes if node.operator == "Sin"]
        if len(sines) != 1:
            raise Miswired("it has no one table of sines")
        self.audit.hold(self.wiring.constant(self.wiring.maker(sines[0].inputs[0], "Mul"), 1), rates)

    def _predictor(self) -> None:
        audit, wiring, head = self.audit, self.wiring, self.config.transducer
        assert head is not None
        with audit.layer(EMBEDDING):
            audit.hold(wiring.constant(wiring.only(EMBEDDING, "Gather"), 0), audit.source(f"{EMBEDDING}.weight"))
        with audit.layer(LSTM):
            nodes = wiring.within(LSTM, "LSTM")
            if len(nodes) != head.layers:
                raise Miswired(f"it needs {head.layers} layers, and has {len(nodes)}")
            for layer, node in enumerate(nodes):
                by_input, by_state, *biases = (
                    audit.source(f"{LSTM}.lstm.{name}_l{layer}").arranged(_in_onnx_order)
                    for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
                )
                for position, wanted in enumerate((by_input, by_state, stacked(biases)), 1):
                    audit.hold(wiring.constant(node, position), wanted)
