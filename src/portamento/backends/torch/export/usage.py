"""Which of a module's tensors its forward pass never reads. No exporter writes those."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from portamento.backends.export import Exportable
from portamento.backends.torch.export.program import example_of
from portamento.backends.torch.state import memory_of, tensors_in


class _Reading(TorchDispatchMode):
    """Goes by memory, so that a read through `.data` or in a scripted layer counts."""

    def __init__(self, memories: Iterable[Any]) -> None:
        super().__init__()
        self.read = dict.fromkeys(map(id, memories), False)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in tensors_in([*args, *kwargs.values()]):
            if id(memory_of(tensor)) in self.read:
                self.read[id(memory_of(tensor))] = True
        return function(*args, **kwargs)


def tensors_read(exportable: Exportable) -> dict[str, bool]:
    """Whether each parameter and buffer is read on the example, under each of its names."""
    module = exportable.module
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    memories = {name: memory_of(tensor) for name, tensor in named}
    reading = _Reading(memories.values())
    with torch.no_grad(), torch.random.fork_rng([]), reading:
        module(*example_of(exportable))
    return {name: reading.read[id(memory)] for name, memory in memories.items()}
