"""What a graph's nodes should have for attributes and constants, where no cause has said."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from portamento.backends.onnx.artifact import OnnxArtifact
from portamento.backends.onnx.attributes import attributes_of, shared_out
from portamento.backends.onnx.editing import OnnxFile
from portamento.backends.onnx.graph import OnnxGraph
from portamento.backends.onnx.graph_set import GraphSet
from portamento.backends.structure import attributes
from portamento.backends.tree import ModuleTree
from portamento.model import Artifact, Divergence, Overrides
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import FLOAT64, is_float
from portamento.tensors.size import size_of
from portamento.verification.compare import Options
from portamento.verification.layout import aligned
from portamento.verification.networks import Models
from portamento.verification.probe import Probe
from portamento.verification.recording import tapped
from portamento.verification.streams import without_chunk
from portamento.verification.verdict import Verdict

Attribute = tuple[str, str, Any]
"""A node's first output, the attribute's name, and its value."""

_WINDOWS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_NORMS = ("LayerNormalization", "BatchNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization")
# Each attribute: the operators that take it, and what frameworks call it.
_SPELLINGS = {
    "epsilon": ((*_NORMS, "SkipLayerNormalization", "SimplifiedLayerNormalization"), ("eps", "epsilon")),
    "alpha": (("LeakyRelu", "Elu", "Celu"), ("negative_slope", "alpha")),
    "approximate": (("Gelu",), ("approximate",)),
    "axis": (("Softmax", "LogSoftmax"), ("dim", "axis")),
    "dilations": (_WINDOWS, ("dilation", "kernel_dilation")),
    "strides": (_WINDOWS, ("stride", "strides")),
    "pads": (_WINDOWS, ("padding",)),
}
_DEFAULTS = {"Gemm": {"alpha": 1.0, "beta": 1.0}, "LeakyRelu": {"alpha": 0.01}, "Elu": {"alpha": 1.0}}
_MOST_CONSTANTS = 16
_STEPS = 10
_FITS = 1e-3  # the share of the error that a right constant leaves, at most


def _stated(reference: Artifact, fault: Divergence) -> dict[str, Any]:
    """All that the reference says about the faulty step: its layer's attributes, and its operation's arguments."""
    runner, layer = reference.load().runner, without_chunk(fault.layer).partition("#")[0]
    stated = runner.settings(layer)
    if isinstance(runner, ModuleTree):
        modules = {runner.names.get(path): module for path, module in runner.modules(runner.model).items()}
        stated = attributes(modules.get(layer)) | stated
    if fault.operation and fault.operation.reference:
        stated = stated | fault.operation.reference.arguments
    return {key.strip("_"): value for key, value in stated.items()}


def _translated(name: str, value: Any, spatial_axes: int) -> Any:
    """None for a value that ONNX has no such attribute for, as with a padding of `same`."""
    if name not in ("dilations", "strides", "pads"):
        return value if type(value) in (int, float, str) else None
    counts = [value] * spatial_axes if type(value) is int else value
    if not isinstance(counts, (tuple, list)) or not all(type(count) is int for count in counts):
        return None
    return [*counts, *counts] if name == "pads" and len(counts) == spatial_axes else list(counts)


def _same(a: Any, b: Any) -> bool:
    return math.isclose(a, b, rel_tol=1e-6) if isinstance(a, float) and isinstance(b, float) else bool(a == b)


def attribute_guesses(
    reference: Artifact, fault: Divergence, nodes: Mapping[str, Any], graph: OnnxGraph
) -> Iterator[list[Attribute]]:
    """For each node: the reference's attributes, and then each default that it doesn't have."""
    stated, twins = _stated(reference, fault), _nodes_of(reference)
    for output, node in nodes.items():
        own = attributes_of(node, graph.model.opset_imports)
        kernel = graph.tensors.get(node.input[1]) if len(node.input) > 1 else None
        spatial_axes = len(own.get("kernel_shape", kernel.shape[2:] if kernel else ()))
        wanted = {
            name: _translated(name, stated[key], spatial_axes)
            for name, (operators, spellings) in _SPELLINGS.items()
            for key in (*spellings, name)
            if node.op_type in operators and key in stated
        }
        if output in twins and twins[output].op_type == node.op_type:
            wanted = attributes_of(twins[output], graph.model.opset_imports)
        wanted = shared_out([node], wanted, graph.model.opset_imports)[0]
        defaults = _DEFAULTS.get(node.op_type, {})
        unlike = [{name: value} for name, value in defaults.items() if name not in wanted]
        for values in (wanted, *unlike):
            changes = [(output, name, value) for name, value in values.items() if value is not None]
            if changes := [change for change in changes if not _same(own.get(change[1]), change[2])]:
                yield changes


def _nodes_of(reference: Artifact) -> dict[str, Any]:
    """By their first output, if it is a graph too."""
    return OnnxFile(reference.files[0]).nodes() if isinstance(reference, (OnnxArtifact, GraphSet)) else {}


def fitted_constants(
    reference: Artifact, port: Artifact, constants: Tensors, verdict: Verdict, probe: Probe, options: Options
) -> Iterator[Overrides]:
    """A scalar such as a scale or an epsilon has no twin to copy, so it is solved for, on the first wrong layer."""
    scalars = {name: tensor for name, tensor in constants.items() if tensor.size == 1 and is_float(tensor.dtype)}
    row = next((row for row in verdict.layers if not row.passed), None)
    if not scalars or row is None:
        return
    models = Models(reference, port, probe, options.evaluate)
    inputs = next((case.inputs for case in models.cases if case.name == row.case), models.cases[0].inputs)
    wanted = tapped(models.reference.runner, inputs, {row.name}, Overrides(until=row.name)).get(row.name)
    if wanted is None:
        return
    for name, tensor in list(scalars.items())[:_MOST_CONSTANTS]:

        def mend(value: float, name: str = name, shape: tuple[int, ...] = tensor.shape) -> Overrides:
            return Overrides(weights={name: np.full(shape, value, FLOAT64)}, until=row.port_name)

        def error(value: float, mend: Callable[[float], Overrides] = mend) -> Array | None:
            found = tapped(models.port.runner, inputs, {row.port_name}, mend(value)).get(row.port_name)
            found = None if found is None else aligned(found, wanted)
            return None if found is None or not np.isfinite(found).all() else found.astype(FLOAT64) - wanted

        if (value := _solved(error, float(tensor.read().item()))) is not None:
            yield mend(value)


def _solved(error: Callable[[float], Array | None], start: float) -> float | None:
    """The plainest number that removes the error, by secant steps on its least squares."""

    def size(value: float) -> float:
        left = error(value)
        return math.inf if left is None else size_of(left).rms

    # A scale may be off by any factor, and an epsilon by several powers of ten.
    starts = [start * factor for factor in (1, 0.5, 2, 1e-1, 1e1, 1e-2, 1e2, 1e-4, 1e4, -1)] if start else [0.0, 1.0]
    sizes = {value: size(value) for value in starts}
    best = min(sizes, key=sizes.__getitem__)
    previous, value = best, best * 1.05 or 1e-3
    before = error(previous)
    for _ in range(_STEPS):
        now = error(value)
        if before is None or now is None or not (change := now - before).any():
            break
        sizes[value] = size_of(now).rms
        step = float(np.vdot(change, now) / np.vdot(change, change)) * (value - previous)
        previous, before, value = value, now, value - step
    best = min(sizes, key=sizes.__getitem__)
    if not sizes[best] < _FITS * sizes[start]:
        return None
    roots = [math.copysign(max(round(abs(best) ** power), 1) ** (1 / power), best) for power in (-1, 2, -2, -4) if best]
    digits = [float(f"{best:.{count}g}") for count in range(1, 7)]
    plainest = (0.0, *digits[:3], *roots, *digits[3:])
    return next((value for value in plainest if size(value) <= 1.5 * sizes[best]), best)
