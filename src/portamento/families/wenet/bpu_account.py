"""Where the BPU's graphs keep each of a WeNet model's weights: in convs, some of them cut into pieces.

A piece's place in the source's weight is read from the slices that feed it and the joins that follow it.
"""

from dataclasses import dataclass, replace

import numpy as np

from portamento.backends.onnx.audit import Wanted, computed, filled
from portamento.backends.onnx.wiring import Miswired, Node, Operand, Wiring
from portamento.families.wenet.config import CMVN
from portamento.families.wenet.onnx_account import WenetAudit


@dataclass(frozen=True)
class ConvPiece:
    """One Conv node, and the first output, input channel and tap that it stands for."""

    kernel: Operand
    bias: Operand | None
    reads: str
    """The value that its input is cut from."""
    output: int = 0
    channel: int = 0
    tap: int = 0

    @property
    def place(self) -> tuple[slice, ...]:
        starts = (self.output, self.channel, 0, self.tap)
        return tuple(slice(start, start + length) for start, length in zip(starts, self.kernel.shape, strict=True))


class BpuWiring(Wiring):
    """Shows a softmax and the masking around it as one node, from the scores to the weights."""

    def only(self, layer: str, operator: str) -> Node:
        node = super().only(layer, operator)
        if operator != "Softmax" or not self.within("", "Cast"):
            return node
        seen, scores, lowest = self.maker(node.inputs[0], "Where").inputs
        if self.maker(seen, "Cast").inputs != ("att_mask",) or self.maker(lowest, "ReduceMin").inputs != (scores,):
            raise Miswired("the keys that att_mask hides don't get the lowest score")
        shares = super().only(layer, "LpNormalization")
        mask, weights, hidden = self.maker(shares.inputs[0], "Where").inputs
        if (
            (mask, weights) != (seen, node.outputs[0])
            or hidden not in self.checkpoint
            or self.checkpoint[hidden].read().any()
        ):
            raise Miswired("the keys that att_mask hides keep a weight")
        if shares.attributes != {"axis": 3, "p": 1}:
            raise Miswired("its weights don't add up to 1 over the keys")
        return replace(node, inputs=(scores,), outputs=shares.outputs)


class BpuAudit(WenetAudit):
    def _piece(self, node: Node) -> ConvPiece:
        wiring, value, starts = self.wiring, node.inputs[0], {}
        while wiring.made_by(value, "Slice") and wiring.maker(value).layer == node.layer:
            cut = wiring.maker(value)
            starts[wiring.integers(cut.inputs[3])[0]] = wiring.integers(cut.inputs[1])[0]
            value = cut.inputs[0]
        kernel = wiring.constant(node, 1)
        if len(kernel.shape) != 4:
            raise Miswired(f"{node.name} is not a 2-D conv")
        bias = wiring.constant(node, 2) if len(node.inputs) > 2 else None
        return ConvPiece(kernel, bias, value, channel=starts.get(1, 0), tap=starts.get(3, 0))

    def _pieces(self, value: str) -> list[ConvPiece]:
        """The convs that are added up, or joined by channel, to give this value."""
        node = self.wiring.maker(value, "Conv", "Add", "Concat")
        if node.operator == "Conv":
            return [self._piece(node)]
        pieces: list[ConvPiece] = []
        for given in node.inputs:
            first = max((piece.place[0].stop for piece in pieces), default=0) if node.operator == "Concat" else 0
            pieces += [replace(piece, output=first + piece.output) for piece in self._pieces(given)]
        return pieces

    def _hold(self, pieces: list[ConvPiece], weight: Wanted, bias: Wanted | None) -> None:
        """`weight` is (outputs, channels, height, taps). Each of its values, and of the bias's, must be used once."""
        uses = np.zeros(weight.shape, np.int8)
        bias_uses = np.zeros(weight.shape[0], np.int8)
        for piece in pieces:
            self._hold_piece(piece, weight, bias)
            uses[piece.place] += 1
            if piece.bias:
                bias_uses[piece.place[0]] += 1
        if (uses != 1).any():
            raise Miswired("its convs don't use each of the weight's values once")
        if bias and (bias_uses != 1).any():
            raise Miswired("its convs don't add each of the bias's values once")

    def _hold_piece(self, piece: ConvPiece, weight: Wanted, bias: Wanted | None) -> None:
        self.audit.hold(piece.kernel, weight.arranged(lambda values: values[piece.place]))
        if piece.bias:
            self.audit.hold_bias(piece.bias, bias and bias.arranged(lambda values: values[piece.place[0]]))

    def _pointwise(self, pieces: list[ConvPiece], path: str) -> None:
        weight = self.audit.source(f"{path}.weight")
        self._hold(
            pieces, weight.arranged(lambda values: values.reshape(*values.shape[:2], 1, 1)), self.audit.bias(path)
        )

    def _conv_before(self, value: str) -> list[ConvPiece]:
        return [self._piece(self.wiring.upstream(value, "Conv"))]

    def _identity(self, node: Node, channels: int) -> None:
        self._hold([replace(self._piece(node), channel=0)], filled((channels, 1, 1, 1), 1), None)

    def linear(self, path: str, layer: str | None = None) -> None:
        with self.audit.layer(path):
            self._pointwise(self._pieces(self.wiring.result(layer or path)), path)

    def projections(self, layers: dict[str, str]) -> None:
        for path, layer in layers.items():
            self.linear(path, layer)

    def attention(self, path: str, relative: bool) -> None:
        super().attention(path, relative)
        with self.audit.layer(path):
            self._identity(self.wiring.only(path, "Conv"), self.config.encoder.heads)  # on the cache

    def feed_forward(self, path: str) -> None:
        """A wide one runs as several narrow ones, each with the next share of the hidden channels."""
        with self.audit.layer(path):
            first: list[ConvPiece] = []
            second: list[ConvPiece] = []
            hidden = 0
            for piece in self._pieces(self.wiring.result(path)):
                first += [replace(one, output=hidden) for one in self._conv_before(piece.reads)]
                second.append(replace(piece, channel=hidden))
                hidden += piece.kernel.shape[1]
            self._pointwise(first, f"{path}.w_1")
            self._pointwise(second, f"{path}.w_2")

    def gated_convs(self, path: str) -> None:
        wiring, depthwise, width = self.wiring, f"{path}.depthwise_conv", self.config.width
        pieces = self._pieces(wiring.result(depthwise))
        taps = self.audit.source(f"{depthwise}.weight").arranged(lambda values: np.expand_dims(values, 2))
        self._hold(pieces, taps, self.audit.bias(depthwise))
        value, opened = wiring.maker(pieces[0].reads, "Mul").inputs
        gate = self._conv_before(wiring.maker(wiring.before(opened, ["Concat"]), "Sigmoid").inputs[0])
        halves = [*self._pieces(value), replace(gate[0], output=width)]
        self._pointwise(halves, f"{path}.pointwise_conv1")
        self._identity(wiring.upstream(halves[0].reads, "Conv"), width)  # on the cache

    def each_channel(self, layer: str, gain: Wanted, shift: Wanted) -> None:
        kernel = gain.arranged(lambda values: values[:, None, None, None])
        self._hold(self._pieces(self.wiring.result(layer)), kernel, shift)

    def layer_norm(self, path: str, eps: float) -> None:
        audit, width = self.audit, self.config.width
        with audit.layer(path):
            self.each_channel(path, audit.source(f"{path}.weight"), audit.source(f"{path}.bias"))
            statistics = [self._piece(node) for node in self.wiring.within(path, "Conv")[:-1]]
            if not statistics:
                return
            # Minus the mean, and then the variance plus epsilon: each is averaged, and spread over the channels.
            average = filled((1, width, 1, 1), 1 / width), None
            minus = filled((width, 1, 1, 1), -1), filled((width,), 0)
            plus_eps = filled((width, 1, 1, 1), 1), filled((width,), eps)
            steps = (average, minus, average, plus_eps)
            if len(statistics) != len(steps):
                raise Miswired(f"its statistics take {len(steps)} convs, and it has {len(statistics)}")
            for piece, (weight, bias) in zip(statistics, steps, strict=True):
                self._hold([piece], weight, bias)

    def cmvn(self) -> None:
        """The BPU spreads nothing over time, so each frame of a chunk has its own copy."""
        shift, gain = self.wiring.term(CMVN, "Add"), self.wiring.term(CMVN, "Mul")
        minus_mean = computed(np.negative, self.audit.source(f"{CMVN}.mean"))
        frames = max(shift.shape[-2:-1], default=1)
        for operand, row in ((shift, minus_mean), (gain, self.audit.source(f"{CMVN}.istd"))):
            self.audit.hold(operand, row.arranged(lambda values: np.broadcast_to(values, (frames, len(values)))))

    def subsampling(self) -> None:
        """From the last conv back to the first. The projection is a conv as wide as the bins that are left."""
        audit, wiring, width = self.audit, self.wiring, self.config.width
        path = f"encoder.embed.{self.config.projection}"
        pieces = self._pieces(wiring.only("encoder.embed", "Transpose").inputs[0])
        weight = audit.source(f"{path}.weight").arranged(lambda values: values.reshape(width, width, 1, -1))
        self._hold(pieces, weight, audit.bias(path))
        for index in reversed(range(len(self.config.convs))):
            path = f"encoder.embed.conv.{2 * index}"
            pieces = self._pieces(wiring.maker(pieces[0].reads, "Relu").inputs[0])
            self._hold(pieces, audit.source(f"{path}.weight"), audit.bias(path))

    def encoder(self) -> None:
        super().encoder()
        if not self.wiring.within("", "Cast"):  # the first revision made a term of the scores, by taking 1 away
            with self.audit.layer("att_mask"):
                operand = self.wiring.term("", "Add")
                self.audit.hold(operand, filled(operand.shape, -1))
