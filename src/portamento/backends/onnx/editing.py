"""Edit an ONNX file as its author saved it. Nodes are known by their first output, since names may be missing."""

import copy
import shutil
from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from portamento.backends.onnx.attributes import set_attributes
from portamento.backends.onnx.scopes import reads
from portamento.formats.folders import sibling
from portamento.formats.storage import as_bytes
from portamento.tensors import Array

_TYPED_DATA = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")
_PAGE = 4096  # bytes; external data that starts on a page can be mapped into memory


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in (*([attribute.g] if attribute.HasField("g") else []), *attribute.graphs):
                yield from _graphs(inner)


def _place_of(tensor: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _set_place(tensor: Any, place: dict[str, str]) -> None:
    del tensor.external_data[:]
    for key, value in place.items():
        tensor.external_data.add(key=key, value=value)


class OnnxFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._model = onnx.load(path, "protobuf", load_external_data=False)

    def save(self, path: Path) -> None:
        path.write_bytes(self._model.SerializeToString())

    def _nodes(self) -> list[tuple[Any, Any]]:
        """Each with the graph that it is in."""
        return [(node, graph) for graph in _graphs(self._model.graph) for node in graph.node if any(node.output)]

    def nodes(self) -> dict[str, Any]:
        """Without those of functions, which stand for every call at once."""
        return {next(filter(None, node.output)): node for node, _ in self._nodes()}

    def constants(self) -> dict[str, Any]:
        """A tensor for each initialiser, and the attribute that holds the value for each Constant node."""
        found = {tensor.name: tensor for graph in _graphs(self._model.graph) for tensor in graph.initializer}
        for name, node in self.nodes().items():
            if node.op_type == "Constant":
                (attribute,) = node.attribute
                found[name] = attribute.t if attribute.name == "value" else attribute
        return found

    def set_attribute(self, output: str, name: str, value: Any) -> None:
        opsets = {one.domain: one.version for one in self._model.opset_import}
        set_attributes(self.nodes()[output], {name: value}, opsets)

    def set_values(self, name: str, values: Array) -> None:
        """`values` have the constant's dtype and shape. External data is changed at once, in its own file."""
        held = self.constants()[name]
        if isinstance(held, onnx.AttributeProto):
            held.CopyFrom(helper.make_attribute(held.name, values.tolist()))
            return
        data = as_bytes(np.ascontiguousarray(values).reshape(-1)).tobytes()
        if held.data_location != onnx.TensorProto.EXTERNAL:
            for field in _TYPED_DATA:
                held.ClearField(field)
            held.raw_data = data
            return
        place = _place_of(held)
        place.pop("checksum", None)
        _set_place(held, place)
        with sibling(self._path, place["location"]).open("r+b") as file:
            file.seek(int(place.get("offset", 0)))
            file.write(data)

    def _made_from(self, name: str) -> dict[str, Any]:
        """The values that nodes work out from this constant and others alone, each with its node."""
        fixed = set(self.constants())
        made: dict[str, Any] = {}
        for node, _ in self._nodes():
            if node.input and fixed.issuperset(filter(None, node.input)):
                fixed.update(node.output)
                if any(source == name or source in made for source in node.input):
                    made |= dict.fromkeys(node.output, node)
        return made

    def readers(self, name: str) -> list[str]:
        """The nodes that use a constant, as it is or after it has been rearranged."""
        forms = {name, *self._made_from(name)}
        nodes = self.nodes().items()
        return [output for output, node in nodes if output not in forms and not forms.isdisjoint(node.input)]

    def set_values_for(self, outputs: Collection[str], name: str, values: Array) -> None:
        """Give these nodes a copy of a constant that others share. Exporters keep one of several equal weights."""
        made, nodes = self._made_from(name), self.nodes()
        taken = {*self.constants(), *(one for node, _ in self._nodes() for one in (*reads(node), *node.output))}
        suffix = next(f".mended{n}" for n in count(1) if not any(one.endswith(f".mended{n}") for one in taken))
        main = self._model.graph
        main.initializer.append(numpy_helper.from_array(values, name + suffix))
        if self._model.ir_version < 4:  # before which every initialiser is an input too
            main.input.append(
                helper.make_tensor_value_info(name + suffix, main.initializer[-1].data_type, values.shape)
            )
        copies: dict[str, Any] = {}

        def reroute(node: Any) -> None:
            for index, source in enumerate(node.input):
                if source in made and made[source].output[0] not in copies:
                    twin = copies[made[source].output[0]] = copy.deepcopy(made[source])
                    twin.name += suffix
                    twin.output[:] = [output + suffix for output in twin.output]
                    reroute(twin)
                if source == name or source in made:
                    node.input[index] = source + suffix

        for output in outputs:
            reroute(nodes[output])
        for output, twin in copies.items():
            graph = next(graph for node, graph in self._nodes() if node.output[0] == output)
            graph.node.insert([node.output[:1] for node in graph.node].index([output]), twin)

    def gather_external_data(self, path: Path) -> None:
        """Copy all of it into this one file, for a graph that is to be saved beside it."""
        in_attributes = (one.t for node, _ in self._nodes() for one in node.attribute if one.HasField("t"))
        initialisers = (tensor for graph in _graphs(self._model.graph) for tensor in graph.initializer)
        starts: dict[str, int] = {}
        with path.open("wb") as gathered:
            for tensor in (*initialisers, *in_attributes):
                if tensor.data_location != onnx.TensorProto.EXTERNAL:
                    continue
                place = _place_of(tensor)
                source, offset = sibling(self._path, place["location"]), int(place.get("offset", 0))
                if place["location"] not in starts:
                    starts[place["location"]] = gathered.seek(-gathered.tell() % _PAGE, 1)
                    with source.open("rb") as file:
                        shutil.copyfileobj(file, gathered)
                length = place.get("length", str(source.stat().st_size - offset))
                start = starts[place["location"]] + offset
                _set_place(tensor, {"location": path.name, "offset": str(start), "length": length})
