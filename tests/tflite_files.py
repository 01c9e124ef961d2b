"""Write and edit `.tflite` files with the schema that LiteRT ships."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpacked(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)


def made(kind, **fields):
    table = getattr(schema, f"{kind}T")()
    assert fields.keys() <= vars(table).keys()
    vars(table).update(fields)
    return table


def edited(source, target, change, operator, position, nth=0):
    """A copy in which `change` has been applied to a constant input of the nth operator of a kind."""
    model = unpacked(source)
    graph, code = model.subgraphs[0], getattr(schema.BuiltinOperator, operator)
    node = [node for node in graph.operators if model.operatorCodes[node.opcodeIndex].builtinCode == code][nth]
    tensor = graph.tensors[node.inputs[position]]
    dtype = {schema.TensorType.FLOAT32: np.float32, schema.TensorType.INT32: np.int32}[tensor.type]
    buffer = model.buffers[tensor.buffer]
    values = change(buffer.data.view(dtype).reshape(tensor.shape))
    buffer.data = np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8)
    target.write_bytes(packed(model))
    return target


class File:
    def __init__(self):
        self.model = made("Model", version=3, subgraphs=[], operatorCodes=[], buffers=[made("Buffer")])
        self.new_graph()

    def new_graph(self):
        self.graph = made("SubGraph", tensors=[], operators=[], inputs=[], outputs=[])
        self.model.subgraphs.append(self.graph)

    def tensor(self, name, shape, kind="FLOAT32", **fields):
        """A length of -1 is free."""
        fixed = [abs(length) for length in shape]
        tensor = made("Tensor", name=name, shape=fixed, shapeSignature=list(shape), **fields)
        tensor.type = getattr(schema.TensorType, kind)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, name, shape, kind="FLOAT32"):
        self.graph.inputs.append(self.tensor(name, shape, kind))
        return self.graph.inputs[-1]

    def constant(self, values, name="const", kind=None, shape=None, **fields):
        values = np.asarray(values, order="C")
        self.model.buffers.append(made("Buffer", data=values.reshape(-1).view(np.uint8)))
        kind, shape = kind or values.dtype.name.upper(), shape or values.shape
        return self.tensor(name, shape, kind, buffer=len(self.model.buffers) - 1, **fields)

    def node(self, operator, reads, writes, options=None, **fields):
        code = getattr(schema.BuiltinOperator, operator)
        self.model.operatorCodes.append(made("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127)))
        node = made("Operator", opcodeIndex=len(self.model.operatorCodes) - 1, inputs=reads, outputs=writes)
        if options:
            node.builtinOptionsType, node.builtinOptions = (
                getattr(schema.BuiltinOptions, options),
                made(options, **fields),
            )
        self.graph.operators.append(node)

    def apply(self, operator, reads, name, shape, options=None, kind="FLOAT32", **fields):
        result = self.tensor(name, shape, kind)
        self.node(operator, reads, [result], options, **fields)
        return result

    def sign(self, key, inputs, outputs):
        self.graph.outputs = list(outputs.values())
        sides = {
            side: [made("TensorMap", name=name, tensorIndex=index) for name, index in sorted(ends.items())]
            for side, ends in (("inputs", inputs), ("outputs", outputs))
        }
        signature = made("SignatureDef", signatureKey=key, subgraphIndex=len(self.model.subgraphs) - 1, **sides)
        self.model.signatureDefs = [*(self.model.signatureDefs or []), signature]

    def save(self, path, *outputs):
        self.graph.outputs = list(outputs) or self.graph.outputs
        path.write_bytes(packed(self.model))
        return path
