"""Run a `.tflite` file in LiteRT.

Outputs come from the file as it is, with the delegate that its users get. Layers come from a second run, one node at
a time. A graph that draws noise, or that has been changed, has only that run.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from portamento.backends.litert.building import interpreter_of, invoke
from portamento.backends.litert.graph import DRAWS, MOVES, LiteProgram, LiteSignature, as_real, type_of
from portamento.backends.litert.interface import LiteInterface
from portamento.backends.litert.layers import stretches_of
from portamento.backends.litert.settings import as_written, epsilon_of, options_of
from portamento.backends.litert.tape import record
from portamento.backends.litert.walk import Kernels, LiteWalk, Values, called_graphs, replacing
from portamento.errors import PortamentoError, first_line, raise_if_out_of_memory
from portamento.model import PLAIN, Arrays, CannotRun, Overrides, Runner, Tap
from portamento.model.declared import DeclaredInput
from portamento.model.runner import model_errors
from portamento.model.tape import Tape
from portamento.silence import silenced
from portamento.tensors import Held, Tensors
from portamento.tensors.dtypes import FLOAT32, is_float


def open_interpreter(path: Path, threads: int = 0) -> Any:
    try:
        with silenced():  # it announces its delegate
            interpreter = Interpreter(model_path=str(path), num_threads=threads or None)
            interpreter.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        advice = "Export it again, with LiteRT's built-in operators only."
        raise PortamentoError(f"LiteRT can't load {path} ({first_line(error)})", advice) from error
    return interpreter


def is_opaque(program: LiteProgram, signature: LiteSignature) -> bool:
    """Whether its nodes pass on what is no array, such as a variable's handle, and so can't be run one by one."""
    return any(type_of(one) in ("resource", "variant", "string") for one in program.graphs[signature.graph].tensors)


class LiteRtRunner(Runner):
    framework = "litert"

    def __init__(self, path: Path, program: LiteProgram, signature: LiteSignature, threads: int = 0) -> None:
        self.description = f"LiteRT {version('ai-edge-litert')} {path.name}"
        self._path, self._program, self._signature, self._threads = path, program, signature, threads
        self._graph = program.graphs[signature.graph]
        self._whole = open_interpreter(path, threads) if program.as_stored else None
        self._interface = LiteInterface(self._graph, signature)
        self._opaque = is_opaque(program, signature)
        self._stretches = {one.name: one for one in (() if self._opaque else stretches_of(self._graph))}
        self.layers = {name: stretch.layer for name, stretch in self._stretches.items()}
        self._kernels = Kernels(program, self._graph, threads)
        self._draws = any(node.kind in DRAWS for node in self._graph.nodes)

    def declared_inputs(self) -> dict[str, DeclaredInput]:
        return self._interface.declared()

    def input_names(self, inputs: Arrays) -> dict[str, str]:
        return self._interface.names(inputs)

    def declines(self, inputs: Arrays) -> str:
        return self._interface.declines(inputs)

    def weights(self) -> Tensors:
        return dict(self._program.weights)

    @cached_property
    def _floats_of(self) -> dict[str, Tensors]:
        """The float constants that each layer's own nodes read."""
        graph, weights = self._graph, self._program.weights
        innermost = {index: name for name, one in reversed(self._stretches.items()) for index in one.nodes}
        found: dict[str, Tensors] = {}
        for index, node in enumerate(graph.nodes):
            read = [graph.names.get(graph.origins.get(tensor, tensor)) for tensor in node.reads]
            read += [name for called in node.calls for name in self._program.graphs[called].names.values()]
            own = {name: weights[name] for name in read if name and is_float(weights[name].dtype)}
            found.setdefault(innermost.get(index, ""), {}).update(own)
        return found

    def _floats(self, layer: str) -> Tensors:
        return self._floats_of.get("" if layer.startswith("output/") else layer, {})

    def weights_of(self, layer: str) -> list[str]:
        return [name for name, tensor in self._floats(layer).items() if tensor.shape]

    def scalars_of(self, layer: str) -> Arrays:
        return {name: tensor.read() for name, tensor in self._floats(layer).items() if tensor.size == 1}

    def settings(self, layer: str) -> dict[str, Any]:
        graph, stretch = self._graph, self._stretches.get(layer)
        if stretch is None or not stretch.layer.leaf:
            return {}
        if epsilon := epsilon_of(graph, stretch):
            value = self._program.weights[graph.names[graph.origins.get(epsilon[1], epsilon[1])]].read().item()
            return {"eps": as_written(value)} | ({"folded": True} if stretch.folded else {})
        working = [graph.nodes[index] for index in stretch.nodes if graph.nodes[index].kind not in MOVES]
        options = options_of(working[0]) if len(working) == 1 else {}
        return {key: value for key, value in options.items() if type(value) in (int, float, bool, str)}

    def constants(self, inputs: Arrays) -> Tensors:
        graph, found = self._graph, {}
        fixed = [node for node in graph.nodes if node.kind not in MOVES and graph.carried.isdisjoint(node.writes)]
        wanted = {tensor for node in fixed for tensor in node.writes if graph.is_real(tensor)}
        if wanted and not self._opaque:
            values = self._interface.bind(inputs)
            with model_errors():
                for _, node, _ in self._walk(None, PLAIN).steps(values):
                    for tensor in wanted.intersection(node.writes):
                        found[f"tensor {tensor}"] = as_real(graph.tensors[tensor], values[tensor])
        return {name: Held(values) for name, values in found.items()}

    def _walk(self, tap: Tap | None, overrides: Overrides) -> LiteWalk:
        if overrides.dtype is not None and overrides.dtype != FLOAT32:
            raise CannotRun("a graph computes in its own types")
        return LiteWalk(self._kernels, list(self._stretches.values()), tap, overrides)

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        walk, bound = self._walk(tap, overrides), self._interface.bind(inputs)
        altered = replace(overrides, dtype=None, evaluate=False, careful=False).alters
        as_filed = self._whole is not None and not altered
        with model_errors():
            if self._opaque:
                values = self._from_its_first_state(bound, overrides, as_filed)
            else:
                values = dict(bound)
                if tap or self._draws or not as_filed:
                    deque(walk.steps(values), maxlen=0)
                    if overrides.until in self.layers:
                        return {}
                if as_filed and not self._draws:
                    values = self._invoke(self._whole, bound, self._signature.key)
        return {name: self._output(index, values) for name, index in self._signature.outputs.items()}

    def _output(self, index: int, values: Values) -> Any:
        if index not in values:
            return self._program.weights[self._graph.names[index]].read()
        return as_real(self._graph.tensors[index], values[index])

    def _invoke(self, interpreter: Any, bound: Values, key: str) -> Values:
        graph, signature = self._graph, self._signature
        if not key:
            return dict(zip(graph.outputs, invoke(interpreter, [bound[index] for index in graph.inputs]), strict=True))
        interpreter.reset_all_variables()
        results = interpreter.get_signature_runner(key)(**{name: bound[at] for name, at in signature.inputs.items()})
        return {index: np.asarray(results[name]) for name, index in signature.outputs.items()}

    def _from_its_first_state(self, bound: Values, overrides: Overrides, as_filed: bool) -> Values:
        """Only a new interpreter has its resource variables as they were."""
        if as_filed:
            interpreter, key = open_interpreter(self._path, self._threads), self._signature.key
        else:
            main = replace(self._graph, data={**self._graph.data, **replacing(self._graph, overrides.weights)})
            others = called_graphs(self._program, overrides.weights)
            interpreter, key = interpreter_of(main, others, {}, self._threads), ""
        for earlier in overrides.earlier:
            self._invoke(interpreter, self._interface.bind(earlier), key)
        return self._invoke(interpreter, bound, key)

    def tape(self, inputs: Arrays, agreed: Collection[str], overrides: Overrides = PLAIN) -> Tape:
        if self._opaque:
            return super().tape(inputs, agreed, overrides)
        places, values = self._signature.inputs, self._interface.bind(inputs)
        entered = {name: places[own] for name, own in self.input_names(inputs).items() if own in places}
        weights = self.weights() | {name: Held(values) for name, values in overrides.weights.items()}
        last = overrides.until or ""
        sealed = {name for name in (*agreed, *overrides.substitute) if not last.startswith(f"{name}.")}
        return record(self._walk(None, overrides), weights, entered, values, sealed)
