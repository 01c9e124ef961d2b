"""Any float32 ONNX graph in a lower precision."""

from portamento.backends.export import Lowered, Lowering
from portamento.backends.onnx.graph import read_graph
from portamento.backends.onnx.halving import to_float16
from portamento.backends.onnx.int8 import to_int8
from portamento.backends.onnx.twin import twin_of
from portamento.errors import PortamentoError
from portamento.formats.reading import read_file


def lower(lowering: Lowering) -> Lowered:
    graph = read_graph(read_file(lowering.source))
    if scheme := twin_of(graph).scheme:
        raise PortamentoError(
            f"{lowering.source.name} is {scheme} already, in whole or in part",
            "Give the float32 graph, or the model that it was made from.",
        )
    if lowering.scheme == "float16":
        return to_float16(lowering)
    return to_int8(graph, lowering)
