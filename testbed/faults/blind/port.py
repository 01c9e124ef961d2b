"""What a case is, and how far apart its two models are when each runs in its own framework."""

import copy
import math
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from testbed.weights import shaken

Inputs = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Port:
    reference: Any
    port: Any
    inputs: Inputs | dict[str, torch.Tensor] | None
    """None for folders, which are run on speech."""
    right: bool
    apart: Callable[[], float]
    """Error over signal in the worst output. For a lossy port, that of the float model it was made from."""


class Cases(list[Callable[[], Port]]):
    def add(self, build: Callable[[], Port]) -> Callable[[], Port]:
        self.append(build)
        return build


def right(reference: Any, port: Any, inputs: Inputs) -> Port:
    return Port(reference, port, inputs, True, partial(distance, reference, port, inputs))


def wrong(reference: Any, port: Any, inputs: Inputs, witness: Inputs | None = None) -> Port:
    """`witness` shows the fault where `inputs` don't."""
    return Port(reference, port, inputs, False, partial(distance, reference, port, witness or inputs))


def seeded(build: Callable[..., nn.Module], *arguments: Any, **options: Any) -> Any:
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return shaken(build(*arguments, **options))


def rewritten(module: nn.Module, subclass: type[nn.Module]) -> Any:
    """A copy of the module that runs the subclass's code."""
    port = copy.deepcopy(module)
    port.__class__ = subclass
    return port


def normal(*shape: int, seed: int = 11) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))


def voice(items: int, samples: int) -> torch.Tensor:
    """Vowel-like sound at 16 kHz, within full scale, with another pitch and level in each item."""
    seconds = torch.arange(samples) / 16_000
    rank = torch.arange(items)[:, None]
    cycles = (140 + 45 * rank) * seconds + 0.4 * torch.sin(31 * seconds)
    sawtooth = 2 * (cycles % 1) - 1
    syllables = 0.55 + 0.45 * torch.cos(19 * seconds)
    return (0.4 * sawtooth * syllables + 0.03 * normal(items, samples)) * 0.6**rank


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="blind-ports-")


def new_folder() -> Path:
    """An empty folder that lasts as long as the process."""
    return Path(tempfile.mkdtemp(dir=_scratch().name))


def arrays(result: Any) -> list[np.ndarray]:
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, tuple | list):
        return [array for item in result for array in arrays(item)]
    if isinstance(result, torch.Tensor):
        result = result.double()
    return [np.asarray(result, dtype=np.float64)]


def run(model: Any, inputs: Inputs) -> list[np.ndarray]:
    """The outputs of a torch, ONNX, Paddle or Flax model. Torch draws the same noise on every run."""
    if isinstance(model, nn.Module):
        with torch.no_grad(), torch.random.fork_rng():
            torch.manual_seed(3)
            return arrays(model(*inputs))
    values = [tensor.numpy() for tensor in inputs]
    if isinstance(model, Path):
        import onnxruntime

        session = onnxruntime.InferenceSession(model)
        names = [declared.name for declared in session.get_inputs()]
        return arrays(session.run(None, dict(zip(names, values, strict=True))))
    if hasattr(model, "sublayers"):
        import paddle

        return arrays(model(*map(paddle.to_tensor, values)).numpy())
    return arrays(model(*values))


def error(expected: list[np.ndarray], found: list[np.ndarray]) -> float:
    """Error over signal in the worst output, paired by position. Infinite if one is missing, misshapen or NaN."""
    if [array.shape for array in expected] != [array.shape for array in found]:
        return math.inf
    if any(np.isnan(array).any() for array in found):
        return math.inf
    return max(float(np.linalg.norm(a - b) / (np.linalg.norm(a) or 1)) for a, b in zip(expected, found, strict=True))


def distance(reference: Any, port: Any, inputs: Inputs) -> float:
    return error(run(reference, inputs), run(port, inputs))
