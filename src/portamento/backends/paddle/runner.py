"""Run a `paddle.nn.Layer`. Every run is on a deep copy, so the caller's layer is never touched."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import paddle

from portamento.backends.modules import Harness, Hooks, ModuleRunner
from portamento.backends.paddle.intercept import shared_noise, widening
from portamento.backends.paddle.tape import taping
from portamento.backends.patches import sources_of
from portamento.backends.recorder import Recorder
from portamento.backends.state import Snapshot
from portamento.errors import PortamentoError
from portamento.model import Arrays, Overrides
from portamento.tensors import Array
from portamento.tensors.dtypes import DTYPES, DType, is_float


def from_paddle(tensor: Any) -> Array:
    values = np.array(tensor.numpy())
    return values.view(DTYPES["bfloat16"]) if values.dtype == np.uint16 else values


def to_paddle(values: Array, place: Any = None) -> Any:
    return paddle.to_tensor(
        np.array(values.view(np.uint16) if values.dtype.name == "bfloat16" else values, order="C"), place=place
    )


def find_place(name: str) -> Any:
    kind, _, index = name.partition(":")
    if kind == "cpu":
        return paddle.CPUPlace()
    if (
        kind not in ("cuda", "gpu")
        or not (index or "0").isdigit()
        or int(index or 0) >= paddle.device.cuda.device_count()
    ):
        raise PortamentoError(
            f"--device {name} needs a CUDA GPU, and paddle {paddle.__version__} has no such device",
            "Use --device cpu, or run `portamento trace` on a machine with a GPU and verify against that file.",
        )
    return paddle.CUDAPlace(int(index or 0))


class PaddleRunner(ModuleRunner):
    framework = "paddle"

    def __init__(self, model: Any, harness: Harness) -> None:
        super().__init__(model, harness, paddle.__version__)
        own = next((tensor.place for tensor in model.parameters()), paddle.CPUPlace())
        self._place = find_place(harness.device) if harness.device else own
        self._on_gpu = "gpu" in str(self._place)
        self.training = any(layer.training for layer in model.sublayers(include_self=True))

    def modules(self, model: Any) -> dict[str, Any]:
        return dict(model.named_sublayers())

    def tensors(self, model: Any) -> dict[str, Any]:
        return dict(model.named_parameters()) | dict(model.named_buffers())

    def dtype_of(self, value: Any) -> DType | None:
        return DTYPES.get(str(value.dtype).rpartition(".")[2]) if isinstance(value, paddle.Tensor) else None

    def to_numpy(self, tensor: Any) -> Array:
        return from_paddle(tensor)

    def from_numpy(self, values: Array) -> Any:
        return to_paddle(values, self._place)

    def assign(self, tensor: Any, values: Array) -> None:
        tensor.set_value(to_paddle(values))

    def inference(self) -> AbstractContextManager[Any]:
        return paddle.no_grad()

    def is_module(self, value: Any) -> bool:
        return isinstance(value, paddle.nn.Layer)

    def recording(self, recorder: Recorder) -> AbstractContextManager[Any]:
        return taping(recorder, sources_of(self._modules.values()))

    def holding(self, tensor: Any, values: Array) -> Any:
        moved = self.from_numpy(values)
        if tensor.stop_gradient:
            return moved
        return paddle.where(paddle.isfinite(tensor), moved + (tensor - tensor.detach()), moved)

    @contextmanager
    def intercepted(self, overrides: Overrides) -> Iterator[Callable[[], bool]]:
        sources = sources_of(self._modules.values())
        with ExitStack() as scope:
            drew_for_itself = scope.enter_context(shared_noise(sources))
            if overrides.dtype and (narrow := self.widened(overrides)):
                scope.enter_context(widening(narrow, overrides.dtype.name, sources))
            yield drew_for_itself

    @contextmanager
    def session(self, hooks: Hooks, overrides: Overrides) -> Iterator[Any]:
        with ExitStack() as undo:
            # A deep copy shares what its classes hold, and the call's arguments.
            snapshot = Snapshot(undo, lambda value: value if isinstance(value, paddle.Tensor) else None)
            snapshot.keep_modules(self.model.sublayers(include_self=True))
            snapshot.keep(self.harness.constants)
            model = copy.deepcopy(self.model)
            if self.harness.device:
                undo.callback(paddle.set_device, paddle.get_device())
                paddle.set_device(self.harness.device.replace("cuda", "gpu"))
                model.to(device=self._place)
            if self._on_gpu:
                switches = ["FLAGS_cublas_allow_tf32", "FLAGS_cudnn_allow_tf32"]
                undo.callback(paddle.set_flags, paddle.get_flags(switches))
                paddle.set_flags(dict.fromkeys(switches, False))
            for path, tensor in self.tensors(model).items():
                name, dtype = self.public_name(path), self.dtype_of(tensor)
                wanted = overrides.dtype if overrides.dtype and dtype and is_float(dtype) else dtype
                if name in overrides.weights or wanted != dtype:
                    values = overrides.weights[name] if name in overrides.weights else from_paddle(tensor)
                    # In place, since layers such as LSTM hold on to their parameters in lists of their own.
                    replacement = self.from_numpy(values.astype(wanted))
                    tensor.get_tensor()._share_data_with(replacement.get_tensor())
            if overrides.evaluate:
                model.eval()
            self.apply_settings(model, overrides)
            for path, layer in self.modules(model).items():
                if hooks.active and path in self.names:
                    self._hook(layer, self.names[path], hooks)
            yield model

    @staticmethod
    def _hook(layer: Any, name: str, hooks: Hooks) -> None:
        call = layer._dygraph_call_func  # not every release gives a pre-hook the keyword arguments

        def entered(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = hooks.before(name, args, kwargs)
            return call(*args, **kwargs)

        layer._dygraph_call_func = entered
        layer.register_forward_post_hook(lambda _, args, result: hooks.after(name, result))

    def differentiate(self, model: Any, losses: Callable[[Any], dict[str, Any]]) -> tuple[Arrays, Arrays]:
        learned = {path: t for path, t in model.named_parameters() if not path.endswith(("._mean", "._variance"))}
        for layer in model.sublayers():
            if isinstance(layer, paddle.nn.layer.rnn.RNNBase):  # which has no backward pass outside training mode
                layer.training, layer.dropout = True, layer.dropout * layer.training
        model.clear_gradients()
        with paddle.enable_grad():
            values = losses(model)
            next(iter(values.values())).backward()
        return {name: from_paddle(value) for name, value in values.items()}, {
            path: from_paddle(paddle.zeros_like(t) if t.grad is None else t.grad) for path, t in learned.items()
        }
