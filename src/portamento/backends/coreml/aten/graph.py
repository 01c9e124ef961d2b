"""Walk an exported program, and give each of its nodes to a converter."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.frontend.torch.converter import TranscriptionContext
from coremltools.converters.mil.frontend.torch.internal_graph import InternalTorchIRNode
from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY
from coremltools.converters.mil.frontend.torch.utils import TorchFrontend
from coremltools.converters.mil.mil import Var
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from portamento.backends.coreml.aten import arithmetic, indexing, layers, moving, recurrent, reducing, wide
from portamento.backends.coreml.aten.values import array, conformed, reshaped, type_of
from portamento.backends.export import Stopped
from portamento.formats.coreml.program import COMPUTED

aten = torch.ops.aten

CONVERTERS = {
    name: convert
    for module in (arithmetic, indexing, layers, moving, recurrent, reducing)
    for name, convert in module.CONVERTERS.items()
}

_KEPT_WHOLE = {"group_norm", "layer_norm", "linear", "matmul", "pad", "scaled_dot_product_attention"}
_KEPT_WHOLE |= {"select_scatter", "silu", "softplus", "unfold"}
_ALSO_DECOMPOSED = (
    aten.upsample_bilinear2d,
    aten.upsample_nearest1d,
    aten.upsample_nearest2d,
    aten._upsample_nearest_exact1d,
    aten._fused_rms_norm,
)
_MOVES = "alias cat clone expand getitem permute select slice split_with_sizes squeeze unsqueeze view _to_copy"
_OF_STORAGE = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


def _name_of(target: Any) -> str:
    return str(getattr(target, "overloadpacket", target).__name__)


def decompositions() -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize() | torch._decomp.get_decompositions(_ALSO_DECOMPOSED)
    return {target: rule for target, rule in table.items() if _name_of(target) not in _KEPT_WHOLE}


def _needed(graph: Graph) -> list[Node]:
    """Checks on lengths lead to no output, and nor does what only they read."""
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or node in needed:
            needed.update((node, *node.all_input_nodes))
    return [node for node in graph.nodes if node in needed and node.op != "placeholder"]


def _layer_of(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1]) if paths else ""


def _has_variable(value: Any) -> bool:
    return any(map(_has_variable, value)) if isinstance(value, (list, tuple)) else isinstance(value, (Var, wide.Wide))


class _Translator:
    """A node's value is MIL's variable, or torch's own value if it doesn't depend on the inputs."""

    def __init__(self, reserved: Sequence[str]) -> None:
        self._counts = Counter(reserved)
        self._named: set[int] = set()
        self._constants: dict[Node, Var] = {}
        self.paths: dict[Node, str] = {}
        """Of the weights, and of what is worked out from one."""
        self.stored: set[Node] = set()
        """The weights, also when they have been moved about."""

    def _fresh(self, path: str) -> str:
        stem = re.sub(r"\W+", "_", path, flags=re.ASCII).strip("_")
        stem = stem if stem[:1].isalpha() else f"layer_{stem}"
        self._counts[stem] += 1
        return stem if self._counts[stem] == 1 else f"{stem}_{self._counts[stem]}"

    def variable(self, node: Node, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if node not in self._constants:
            path = self.paths.get(node, node.name)
            name = self._fresh(path if node in self.stored else path + COMPUTED)
            plain = value.detach().float() if value.is_floating_point() else value.detach()
            self._constants[node] = mb.const(val=array(plain.contiguous().numpy(), type_of(value)), name=name)
        return self._constants[node]

    def walk(self, module: torch.fx.GraphModule, given: Sequence[Any]) -> list[Any]:
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        values = dict(zip(placeholders, given, strict=True))
        self._named.update(map(id, given))
        *steps, output = _needed(module.graph)
        for node in steps:
            values[node] = getattr(module, str(node.target)) if node.op == "get_attr" else self._value(node, values)
        return list(map_arg(output.args[0], lambda node: self.variable(node, values[node])))

    def _value(self, node: Node, values: Mapping[Node, Any]) -> Any:
        target: Any = node.target
        arguments, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
        if target is operator.getitem and _has_variable(arguments[0]):
            item = arguments[0][arguments[1]]
            return self._finished(node, item) if isinstance(item, Var) else item
        drawn = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
        unset = _name_of(target).startswith("empty")
        if not (drawn or unset or _has_variable([values[one] for one in node.all_input_nodes])):
            if sources := [self.paths[one] for one in node.all_input_nodes if one in self.paths]:
                self.paths[node] = sources[0]
            if _name_of(target) in _MOVES.split() and self.stored.issuperset(node.all_input_nodes):
                self.stored.add(node)
            return target(*arguments, **keywords)
        result = self._converted(node, values)
        if isinstance(result, wide.Wide):
            return result
        return result if isinstance(result, (list, tuple)) else self._finished(node, result)

    def _converted(self, node: Node, values: Mapping[Node, Any]) -> Any:
        name = _name_of(node.target)
        if node.target is torch.ops.higher_order.cond:
            return self._branch(*map_arg(node.args, values.__getitem__))
        given = {one: self.variable(one, values[one]) for one in node.all_input_nodes}
        if any(getattr(one.meta.get("val"), "ndim", 0) > wide.MOST_AXES for one in (node, *given)):
            return _with_many_axes(node, given)
        if name not in CONVERTERS:
            return _by_coremltools(node, given)
        arguments, keywords = map_arg((node.args, node.kwargs), given.__getitem__)
        return CONVERTERS[name](*arguments, **{key: one for key, one in keywords.items() if key not in _OF_STORAGE})

    def _branch(self, condition: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> list[Var]:
        if not isinstance(condition, Var):
            return self.walk(if_true if condition else if_false, operands)

        def side(module: torch.fx.GraphModule) -> Callable[[], list[Var]]:
            return lambda: [mb.identity(x=result) for result in self.walk(module, operands)]

        results = mb.cond(pred=reshaped(condition, ()), _true_fn=side(if_true), _false_fn=side(if_false))
        return [results] if isinstance(results, Var) else list(results)

    def _finished(self, node: Node, result: Any) -> Any:
        """Named for its layer, which a verdict and Xcode both show."""
        if isinstance(result, int) and not isinstance(node.meta["val"], torch.Tensor):
            return result
        result = conformed(result, node.meta["val"])
        if id(result) not in self._named and result.op is not None and result.val is None:
            self._named.add(id(result))
            source = node.args[0] if node.target is operator.getitem else node
            result.name = self._fresh(f"{_layer_of(node)}_{_name_of(source.target)}")
            result.op.name = result.op.outputs[0].name
        return result


def _with_many_axes(node: Node, given: Mapping[Node, Any]) -> Any:
    if _name_of(node.target) not in wide.CONVERTERS:
        raise Stopped(f"Core ML takes at most {wide.MOST_AXES} axes, and {node.target} is given more")
    x, *settings = map_arg(node.args, given.__getitem__)
    return wide.settled(wide.CONVERTERS[_name_of(node.target)](wide.widened(x), *settings), node.meta["val"].shape)


def _by_coremltools(node: Node, given: Mapping[Node, Any]) -> Any:
    try:
        coremltools_node = InternalTorchIRNode.from_exir_node(node)
    except NotImplementedError as error:
        raise Stopped(f"Core ML has no operator for {node.target}") from error
    context = TranscriptionContext(frontend=TorchFrontend.TORCHEXPORT)
    for one, value in given.items():
        context.add(value if isinstance(value, Var) else mb.const(val=value), one.name)
    _TORCH_OPS_REGISTRY.get_func(coremltools_node.kind)(context, coremltools_node)
    return context[node.name]


def translated(program: ExportedProgram, inputs: Sequence[Var], reserved: Sequence[str]) -> list[Any]:
    """The program's outputs, in MIL's current function. No variable gets one of the `reserved` names."""
    signature = program.graph_signature
    if changed := list(signature.buffers_to_mutate.values()):
        problem = f"the model keeps a state between calls in {changed[0]}: make that an input, and use --state"
        raise Stopped(problem, changed[0].rpartition(".")[0])
    translator = _Translator(reserved)
    stored = program.state_dict | program.constants
    remaining = iter(inputs)
    given = []
    for spec, node in zip(signature.input_specs, program.graph.nodes, strict=False):
        if spec.kind is InputKind.USER_INPUT:
            given.append(next(remaining))
        else:
            given.append(stored[spec.target])
            translator.paths[node] = spec.target
            if spec.kind is not InputKind.CONSTANT_TENSOR:
                translator.stored.add(node)
    with torch.no_grad():
        results = translator.walk(program.graph_module, given)
    specs = zip(signature.output_specs, results, strict=True)
    return [result for spec, result in specs if spec.kind is OutputKind.USER_OUTPUT]
