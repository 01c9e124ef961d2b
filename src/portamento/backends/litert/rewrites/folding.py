"""Have torch compute whatever doesn't depend on the inputs: masks, positions and windows.

The converter then needs no operator for them, and they are the very values that the model has.
"""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node
from torch.fx.node import map_arg

aten = torch.ops.aten

# Left to the converter, which names a weight for the layer that moved it, and doesn't store a broadcast.
_MOVES = {aten.permute.default, aten.view.default, aten.unsqueeze.default, aten.expand.default}
_ASSERTIONS = {aten._assert_async.msg, aten._assert_async.default, aten._assert_scalar.default}
_UNFILLED = {aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default}


def _draws(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _known_values(program: ExportedProgram) -> dict[Node, Any]:
    stored = program.state_dict | program.constants
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    known: dict[Node, Any] = {}
    for node in program.graph.nodes:
        if node.op == "placeholder" and targets[node.name] in stored:
            known[node] = stored[targets[node.name]].detach()
        elif node.op == "call_function" and not _draws(node) and all(one in known for one in node.all_input_nodes):
            args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
            value = node.target(*args, **kwargs)
            # This process's memory is not for the file.
            known[node] = value.zero_() if node.target in _UNFILLED else value
    return known


def _frontier(known: dict[Node, Any]) -> list[Node]:
    """The known tensors that the rest of the graph reads."""
    read: set[Node] = set()
    for node in reversed(known):
        if any(user not in known or (user in read and user.target in _MOVES) for user in node.users):
            read.add(node)
    return [node for node in known if node in read and node.target not in _MOVES and torch.is_tensor(known[node])]


def fold_constants(program: ExportedProgram) -> None:
    """`program` has no operator that works in place."""
    graph, signature = program.graph, program.graph_signature
    for node in [node for node in graph.nodes if node.target in _ASSERTIONS]:
        graph.erase_node(node)
    graph.eliminate_dead_code()
    known = _known_values(program)
    specs = {spec.arg.name: spec for spec in signature.input_specs}
    first_input = next(node for node in graph.nodes if node.op == "placeholder" and node not in known)
    for node in _frontier(known):
        if node.op == "placeholder":
            continue
        with graph.inserting_before(first_input):
            constant = graph.placeholder(f"folded_{node.name}")
        value = known[node].clone(memory_format=torch.contiguous_format)
        constant.meta["val"] = first_input.meta["val"].fake_mode.from_tensor(value, static_shapes=True)
        program.constants[constant.name] = value
        specs[constant.name] = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(constant.name), constant.name)
        node.replace_all_uses_with(constant)
        for spec in signature.output_specs:
            if spec.arg.name == node.name:
                spec.arg.name = constant.name
    for node in reversed(known):
        if not node.users:
            graph.erase_node(node)
    signature.input_specs = [specs[node.name] for node in graph.nodes if node.op == "placeholder"]
    program.graph_module.recompile()
