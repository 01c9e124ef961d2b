"""Start onnxruntime on a file, or on a graph that is only in memory."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from portamento.backends.onnx.graph import OnnxGraph
from portamento.errors import PortamentoError
from portamento.model.residency import make_room, return_freed_memory, shares_memory
from portamento.model.runner import Arrays, model_errors
from portamento.tensors import Array

_SMALL = 256  # elements; onnxruntime has to see shapes and axes when it loads a graph
_LARGE_BYTES = 2**26  # of weights


def open_session(
    model: Path | bytes,
    device: str | None = None,
    optimise: bool = True,
    threads: int = 0,
    external: dict[str, Array] | None = None,
    one_of_many: bool = False,
) -> Any:
    """`external` are the values of initialisers that the model says are stored elsewhere.

    A session that is `one_of_many` holds on to neither memory nor a core between its runs.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if one_of_many:
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.force_spinning_stop", "1")
    lent = [onnxruntime.OrtValue.ortvalue_from_numpy(values) for values in (external or {}).values()]
    if external:
        options.add_external_initializers(list(external), lent)
    providers: list[Any] = ["CPUExecutionProvider"]
    if device not in (None, "cpu"):
        kind, _, index = str(device).partition(":")
        if kind not in ("cuda", "gpu") or "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise PortamentoError(
                f"--device {device} needs a CUDA GPU, and this onnxruntime has none",
                "Use --device cpu, or install onnxruntime-gpu on a machine with one.",
            )
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": index or "0", "use_tf32": "0"}))
    session = onnxruntime.InferenceSession(model if isinstance(model, bytes) else str(model), options, providers)
    if len(session.get_providers()) < len(providers):
        raise PortamentoError(
            f"--device {device} needs a CUDA GPU, and onnxruntime can't start one", "Use --device cpu."
        )
    session.lent = lent  # onnxruntime may go on reading them
    return session


def passes_as_array(constant: ir.Value) -> bool:
    """Whether NumPy has a constant's type, so that onnxruntime can be handed it apart from the graph."""
    return constant.const_value is None and constant.dtype is not None and constant.dtype.numpy().isbuiltin == 1


def is_small(graph: OnnxGraph, name: str) -> bool:
    return graph.tensors[name].size <= _SMALL


def embedded(graph: OnnxGraph, name: str) -> Any:
    """A constant as a TensorProto."""
    constant = graph.model.graph.initializers[name]
    if constant.const_value is not None:  # text
        return ir.to_proto(constant.const_value)
    assert constant.dtype is not None
    values = np.asarray(graph.tensors[name].read(), constant.dtype.numpy(), order="C")
    return ir.to_proto(ir.Tensor(values, constant.dtype, name=name))


def _in_memory(graph: OnnxGraph, device: str | None, threads: int) -> Any:
    """Large constants go to onnxruntime as arrays, so no file is written and protobuf's 2 GB don't bind."""
    model = graph.model.clone()
    model.graph.initializers.clear()
    proto, external = ir.to_proto(model), {}
    for name, constant in graph.model.graph.initializers.items():
        if not constant.uses():
            continue
        if not passes_as_array(constant) or is_small(graph, name):
            proto.graph.initializer.append(embedded(graph, name))
            continue
        external[name] = graph.tensors[name].read()
        proto.graph.initializer.add(
            name=name,
            dims=external[name].shape,
            data_type=constant.dtype,
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[{"key": "location", "value": "memory"}],
        )
    return open_session(proto.SerializeToString(), device, threads=threads, external=external)


class WholeSession:
    """A graph optimised as its users will run it."""

    def __init__(self, path: Path, graph: OnnxGraph, device: str | None, threads: int) -> None:
        self._path, self._graph, self._device, self._threads = path, graph, device, threads
        self._nbytes = sum(tensor.nbytes for tensor in graph.tensors.values())
        self._session: Any = None

    def open(self) -> Any:
        make_room(self._nbytes, self)
        if self._session is None:
            with model_errors():
                if self._graph.as_stored:
                    self._session = open_session(self._path, self._device, threads=self._threads)
                else:
                    self._session = _in_memory(self._graph, self._device, self._threads)
            if self._nbytes > _LARGE_BYTES:
                return_freed_memory()
        return self._session

    def unload(self) -> None:
        self._session = None

    def run(self, inputs: Arrays) -> list[Any]:
        options = onnxruntime.RunOptions()
        if shares_memory() and self._nbytes > _LARGE_BYTES:
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        with model_errors():
            return list(self.open().run(None, inputs, options))
