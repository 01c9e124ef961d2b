"""Build an ONNX graph from plain arithmetic, with every node named after the layer that it belongs to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from portamento.backends.onnx.saving import save_model
from portamento.tensors import Array, Held, Tensors
from portamento.tensors.dtypes import FLOAT32, DType
from portamento.tensors.tensor import Tensor

MARK = "portamento"
"""The metadata key of a graph that we built. Its value is JSON: what is needed to drive the graph."""
EMBEDDED_BYTES = 2**31 - 2**27  # a protobuf can't pass 2 GiB

Dimensions = Sequence[int | str]


class Value:
    def __init__(self, graph: "Graph", name: str) -> None:
        self.graph, self.name = graph, name

    def __add__(self, other: Any) -> "Value":
        return self.graph.op("Add", self, other)

    def __sub__(self, other: Any) -> "Value":
        return self.graph.op("Sub", self, other)

    def __mul__(self, other: Any) -> "Value":
        return self.graph.op("Mul", self, other)

    def __truediv__(self, other: Any) -> "Value":
        return self.graph.op("Div", self, other)

    def __matmul__(self, other: Any) -> "Value":
        return self.graph.op("MatMul", self, other)

    def apply(self, kind: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.op(kind, self, *others, **attributes)

    def reshape(self, *shape: int) -> "Value":
        return self.apply("Reshape", shape)

    def transpose(self, *axes: int) -> "Value":
        return self.apply("Transpose", perm=axes)

    def cut(self, axis: int, start: Any, stop: Any = 2**62) -> "Value":
        """`start` and `stop` are numbers, or values of shape (1,)."""
        return self.apply("Slice", *([end] if isinstance(end, int) else end for end in (start, stop)), [axis])

    def length(self, axis: int) -> "Value":
        """As a scalar."""
        return self.apply("Shape").apply("Gather", axis)

    def cast(self, dtype: Any) -> "Value":
        return self.apply("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Graph:
    def __init__(self, opset: int = 20) -> None:
        self.opset, self.dtype = opset, FLOAT32
        self.constants: dict[str, Array] = {}
        self.weights: Tensors = {}
        """Constants that are not read until the graph is saved, and then one at a time."""
        self.data_suffix = ".data"
        """After the graph's own file name, for the file of weights that are too large to go inside."""
        self.metadata: dict[str, Any] = {}
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._scopes: list[str] = []
        self._small: dict[tuple[Any, ...], Value] = {}
        self._domains: set[str] = set()
        self._count = 0

    @contextmanager
    def layer(self, path: str) -> Iterator[None]:
        """The last node made inside must give what the model's own layer of this path returns."""
        self._scopes.append(path)
        yield
        self._scopes.pop()

    def constant(self, name: str, values: Array, dtype: DType | None = None) -> Value:
        self.constants[name] = np.asarray(
            values, dtype or (self.dtype if values.dtype.kind == "f" else None), order="C"
        )
        return Value(self, name)

    def weight(self, name: str, tensor: Tensor) -> Value:
        self.weights[name] = tensor
        return Value(self, name)

    def _value(self, given: Any) -> Value:
        """Python floats take the graph's dtype, and integers are int64."""
        if isinstance(given, Value):
            return given
        values = np.asarray(given)
        if values.dtype.kind == "f" and not isinstance(given, (np.ndarray, np.generic)):
            values = values.astype(self.dtype)
        key = (values.dtype, values.shape, values.tobytes())
        if key not in self._small:
            self._small[key] = self.constant(f"constant_{len(self._small)}", values, values.dtype)
        return self._small[key]

    def several(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[Value]:
        self._count += 1
        if "domain" in attributes:
            self._domains.add(attributes["domain"])
        # Named as torch's exporter names nodes, so that tools which know that form can group them too.
        steps = [path.removeprefix(f"{outer}.") for outer, path in zip(["", *self._scopes], self._scopes, strict=False)]
        name = "/".join(["", *steps, f"{kind}_{self._count}"])
        outputs = [f"{name}_output_{index}" for index in range(count)]
        names = ["" if given is None else self._value(given).name for given in inputs]
        self._nodes.append(helper.make_node(kind, names, outputs, name, **attributes))
        return [Value(self, output) for output in outputs]

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        """A reduction's axes may be given as its second input, whatever the opset."""
        if kind.startswith("Reduce") and len(inputs) == 2 and self.opset < (13 if kind == "ReduceSum" else 18):
            return self.several(kind, 1, inputs[0], axes=inputs[1], **attributes)[0]
        return self.several(kind, 1, *inputs, **attributes)[0]

    def branch(self, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        return self.branches(condition, lambda: [then()], lambda: [otherwise()])[0]

    def branches(
        self, condition: Value, then: Callable[[], list[Value]], otherwise: Callable[[], list[Value]]
    ) -> list[Value]:
        outer, bodies = self._nodes, []
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        for build in (then, otherwise):
            self._nodes = []
            results = [helper.make_tensor_value_info(value.name, kind, None) for value in build()]
            bodies.append(helper.make_graph(self._nodes, "branch", [], results))
        self._nodes = outer
        return self.several("If", len(results), condition, then_branch=bodies[0], else_branch=bodies[1])

    def input(self, name: str, shape: Dimensions, dtype: Any = FLOAT32) -> Value:
        self._inputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        )
        return Value(self, name)

    def output(self, name: str, value: Value, shape: Dimensions | None, dtype: Any = FLOAT32) -> None:
        if not any(value.name in node.output for node in self._nodes):
            value = value.apply("Identity")
        for node in self._nodes:
            for names in (node.input, node.output):
                if value.name in names:
                    names[:] = [name if old == value.name else old for old in names]
        value.name = name
        self._outputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        )

    def _tensors(self) -> Tensors:
        return {name: Held(values) for name, values in self.constants.items()} | self.weights

    @property
    def needs_data_file(self) -> bool:
        return sum(tensor.nbytes for tensor in self._tensors().values()) > EMBEDDED_BYTES

    def save(self, path: Path) -> None:
        data = path.with_name(path.name + self.data_suffix) if self.needs_data_file else None
        save_model(self.proto(), self._tensors(), path, data)

    def proto(self) -> Any:
        """The model, without its constants."""
        graph = helper.make_graph(self._nodes, "graph", self._inputs, self._outputs)
        opsets = [helper.make_opsetid("", self.opset)]
        others = [helper.make_opsetid(domain, 1) for domain in sorted(self._domains)]
        model = helper.make_model(graph, opset_imports=opsets + others, producer_name="portamento")
        model.ir_version = helper.find_min_ir_version_for(opsets)
        helper.set_model_props(model, {key: str(value) for key, value in self.metadata.items()})
        return model
