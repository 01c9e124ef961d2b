"""Give a caller's arrays to a signature's inputs."""

import numpy as np

from portamento.backends.litert.graph import LiteSignature, Subgraph, as_stored, grid_of, listed, text, type_of
from portamento.errors import some
from portamento.model import Arrays, CannotRun
from portamento.model.declared import DeclaredInput
from portamento.model.runner import why_not
from portamento.tensors import Array
from portamento.tensors.dtypes import DTYPES, FLOAT32, as_real


class LiteInterface:
    def __init__(self, graph: Subgraph, signature: LiteSignature) -> None:
        self._tensors, self._inputs = graph.tensors, signature.inputs
        self._by_tensor_name = {text(graph.tensors[index].name): name for name, index in signature.inputs.items()}

    def declared(self) -> dict[str, DeclaredInput]:
        found = {}
        for name, index in self._inputs.items():
            tensor = self._tensors[index]
            if type_of(tensor) not in DTYPES:
                raise CannotRun(f"its input {name} is a {type_of(tensor)}, and only numbers can be given")
            lengths = listed(tensor.shapeSignature) or listed(tensor.shape)
            dtype = FLOAT32 if grid_of(tensor) else DTYPES[type_of(tensor)]
            found[name] = DeclaredInput(tuple(None if length < 0 else length for length in lengths), dtype)
        return found

    def names(self, inputs: Arrays) -> dict[str, str]:
        """By the signature's names or its tensors', and in order where they are neither."""
        known = {name: name if name in self._inputs else self._by_tensor_name.get(name) for name in inputs}
        strangers = [name for name, own in known.items() if own is None]
        unfilled = [name for name in self._inputs if name not in known.values()]
        in_order = dict(zip(strangers, unfilled, strict=True)) if len(strangers) == len(unfilled) else {}
        return {name: own or in_order.get(name, name) for name, own in known.items()}

    def bind(self, inputs: Arrays) -> dict[int, Array]:
        """By the tensor's index, each in its own type."""
        named = {own: np.asarray(inputs[name]) for name, own in self.names(inputs).items()}
        if not set(self._inputs) <= set(named):
            raise CannotRun(f"the graph takes {some(self._inputs)}, and was given {some(inputs)}")
        bound = {}
        for name, declared in self.declared().items():
            values = named[name].reshape(1) if declared.shape == (1,) and not named[name].ndim else named[name]
            if declared.dtype.kind != "c":
                values = as_real(values)
            if len(declared.shape) != values.ndim:
                raise CannotRun(f"its input {name} has {len(declared.shape)} axes, not {values.ndim}")
            if any(want not in (None, have) for want, have in zip(declared.shape, values.shape, strict=True)):
                shape = tuple("any" if length is None else length for length in declared.shape)
                raise CannotRun(f"its input {name} is fixed to the shape {shape}")
            bound[self._inputs[name]] = as_stored(self._tensors[self._inputs[name]], values)
        return bound

    def declines(self, inputs: Arrays) -> str:
        return why_not(self.bind, inputs)
