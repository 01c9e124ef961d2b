"""One heard run, which leaves the model as it was."""

import dis
import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from portamento.backends.modules import in_precision
from portamento.backends.patches import seeded_python
from portamento.backends.paths import Path, Site
from portamento.backends.structure import attributes, call_with, leaves
from portamento.backends.torch.export.hearing.listener import CutShort, OperationListener, Origin
from portamento.backends.torch.export.hearing.sketch import MOST_REAL_VALUES, NeedsValues, Sketch
from portamento.backends.torch.export.tracing import plain_layers
from portamento.backends.torch.runner import to_torch
from portamento.backends.torch.state import swap_tensors
from portamento.errors import raise_if_out_of_memory
from portamento.model import Arrays
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32


@dataclass(frozen=True)
class Hearing:
    model: torch.nn.Module
    constants: Mapping[str, Any]
    """The call's arguments that aren't arrays."""

    def run(self, inputs: Arrays, most_operations: int, forced: Mapping[Site, Any] | None = None) -> Path:
        """At the sites that are `forced`, Python is told that instead of the truth."""
        listener = OperationListener(most_operations, None, {}, dict(forced or {}))
        return self._heard(listener, {name: _real(values) for name, values in inputs.items()})

    def sketch(self, inputs: Arrays, most_operations: int, signals: Collection[str], like: Path) -> Path:
        """With only the shapes of `signals` and of large inputs. Questions about them are answered as in `like`."""
        answers = {reading.site: reading.outcome for reading in like.readings[::-1] if reading.outcome is not None}
        fed = {
            name: _shape_of(values) if name in signals or values.size > MOST_REAL_VALUES else _real(values)
            for name, values in inputs.items()
        }
        return self._heard(OperationListener(most_operations, Sketch(), answers, {}), fed)

    def _heard(self, listener: OperationListener, fed: Mapping[str, torch.Tensor]) -> Path:
        path = listener.path
        for name, tensor in fed.items():
            listener.origins[tensor] = Origin(hash(name), None, frozenset({name}))
        with self._borrowed(listener):
            held = self._held_tensors()
            for name, tensor in held.items():
                listener.origins[tensor] = Origin(hash(name))
            listener.outermost = sys._getframe()
            try:
                with listener:
                    result = call_with(self.model, self.model.forward, {**fed, **self.constants})
            except CutShort:
                path.end = "cut short"
            except NeedsValues:
                path.end = "needs values"
            except Exception as error:  # a model may raise anything
                raise_if_out_of_memory(error)
                path.end = "refused" if error is not listener.failure and _is_raised_on_purpose(error) else "failed"
            else:
                _keep_what_counts(listener, result)
                path.outgrown = _outgrown(held, self._held_tensors())
            finally:
                listener.outermost = None
        path.operations = len(listener.operations)
        return path

    def _held_tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"{path}.{name}": value
            for path, module in self.model.named_modules()
            for name, value in (*vars(module).items(), *module._parameters.items(), *module._buffers.items())
            if isinstance(value, torch.Tensor)
        }

    @contextmanager
    def _borrowed(self, listener: OperationListener) -> Iterator[None]:
        """As it is exported: on the CPU, in float32, and in evaluation mode."""

        def place(tensor: torch.Tensor) -> tuple[torch.device, torch.dtype]:
            return torch.device("cpu"), torch.float32 if tensor.is_floating_point() else tensor.dtype

        def leave(*_: Any) -> None:
            listener.layers.pop()

        with ExitStack() as undo:
            swap_tensors(self.model, self.constants, {}, place, undo)
            self.model.eval()
            for path, module in self.model.named_modules():
                if path and not isinstance(module, torch.jit.ScriptModule):
                    enter = module.register_forward_pre_hook(lambda *_, path=path: listener.layers.append(path))
                    undo.callback(enter.remove)
                    undo.callback(module.register_forward_hook(leave).remove)
            if "torch._dynamo" in sys.modules:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            undo.enter_context(seeded_python())
            undo.enter_context(torch.random.fork_rng([]))
            torch.default_generator.manual_seed(0)
            undo.enter_context(plain_layers())
            yield


def _real(values: Array) -> torch.Tensor:
    return to_torch(in_precision(values, FLOAT32).copy())


def _shape_of(values: Array) -> torch.Tensor:
    return torch.empty(values.shape, dtype=_real(values.flat[:1]).dtype, device="meta")


def _outgrown(before: Mapping[str, torch.Tensor], after: Mapping[str, torch.Tensor]) -> int:
    grown = (old for name, old in before.items() if name in after and after[name].numel() != old.numel())
    return max((size for old in grown for size in old.shape), default=0)


def _is_raised_on_purpose(error: BaseException) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _results(result: Any, depth: int = 2) -> Iterator[Any]:
    """An object that is returned, such as a cache, may hold tensors."""
    for _, leaf in leaves(result):
        if isinstance(leaf, (torch.Tensor, int, float)):
            yield leaf
        elif depth and not isinstance(leaf, torch.nn.Module):
            yield from _results(attributes(leaf), depth - 1)


def _keep_what_counts(listener: OperationListener, result: Any) -> None:
    """What is computed only for a check or a warning is no part of the path."""
    returned = list(_results(result))
    listener.record("return", returned, [], [])
    operations, path = listener.operations, listener.path
    if listener.sketch is None:
        tensors = (one.real.double() for one in returned if isinstance(one, torch.Tensor))
        path.outputs = [(tuple(one.shape), float(one.sum()), float(one.square().sum())) for one in tensors]
    live = {len(operations) - 1} | {index for index, operation in enumerate(operations) if operation.writes}
    for index in reversed(range(len(operations))):
        if index in live:
            live.update(operations[index].parents)
    path.steps = [(index, operations[index].step) for index in sorted(live)]
    path.whole = frozenset(step for index, step in path.steps if operations[index].whole)
    numbers, lengths = defaultdict(list), defaultdict(list)
    for index, step in path.steps:
        numbers[step].append(operations[index].numbers)
        lengths[step].append(operations[index].lengths)
    path.numbers, path.lengths = numbers, lengths
