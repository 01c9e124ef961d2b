"""The layers that hold Whisper's large weights. Nothing is read until the graph is saved."""

from portamento.backends.onnx.builder import Graph, Value
from portamento.tensors import Tensor, Tensors, ops
from portamento.tensors.dtypes import FLOAT16, FLOAT32


class FloatWeights:
    def __init__(self, graph: Graph, tensors: Tensors) -> None:
        self.graph = graph
        self._tensors = tensors

    def plain(self, name: str) -> Value:
        """A tensor as the source has it."""
        return self.graph.weight(name, ops.cast(self._tensors[name], FLOAT32, name))

    def _rows(self, path: str) -> Tensor:
        """(outputs, inputs). A conv's inputs are a window's taps, each with all its channels."""
        weight = self._tensors[f"{path}.weight"]
        if len(weight.shape) == 3:
            return ops.reshape(ops.transpose(weight, (0, 2, 1)), (weight.shape[0], -1))
        return weight

    def _large(self, name: str, tensor: Tensor) -> Value:
        return self.graph.weight(name, ops.cast(tensor, FLOAT32, name))

    def _table(self, path: str) -> Value:
        return self._large(f"{path}.weight", self._rows(path))

    def _product(self, path: str, x: Value) -> Value:
        return x @ self._large(f"{path}.matrix", ops.transpose(self._rows(path), (1, 0)))

    def linear(self, path: str, x: Value) -> Value:
        with self.graph.layer(path):
            y = self._product(path, x)
            return y + self.plain(f"{path}.bias") if f"{path}.bias" in self._tensors else y

    def embedded(self, table: str, tokens: Value) -> Value:
        """From (batch, tokens) to (batch, tokens, width)."""
        return self._table(table).apply("Gather", tokens)

    def logits(self, table: str, x: Value) -> Value:
        """Gemm reads the table as it is stored, so a tied model needs it only once."""
        vocabulary, width = self._tensors[f"{table}.weight"].shape
        shape = self.graph.op("Concat", x.apply("Shape", end=2), [vocabulary], axis=0)
        return x.reshape(-1, width).apply("Gemm", self._table(table), transB=1).apply("Reshape", shape)


class Float16Weights(FloatWeights):
    """Half the bytes to download. onnxruntime folds the casts as it loads, so it runs as fast as float32."""

    def _large(self, name: str, tensor: Tensor) -> Value:
        return self.graph.weight(name, ops.cast(tensor, FLOAT16, name)).cast(FLOAT32)
