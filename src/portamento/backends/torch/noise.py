"""Give a torch model its random numbers from `Draws`."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from portamento.backends.patches import SEED
from portamento.model.randomness import Distribution, Draws


def name_of(function: Any) -> str:
    """The same for a function, a method and an operator's overload."""
    return str(getattr(function, "__name__", "")).partition(".")[0]


def _noise(draws: Draws, distribution: Distribution, like: torch.Tensor) -> torch.Tensor:
    """In float32 at least, so that a half model rounds the same numbers once."""
    if like.is_complex():
        parts = _noise(draws, distribution, torch.view_as_real(like))
        return torch.view_as_complex(parts) * (math.sqrt(0.5) if distribution == "normal" else 1)
    drawn = torch.from_numpy(draws.draw(distribution, tuple(like.shape)))
    return drawn.to(like.device, torch.promote_types(like.dtype, torch.float32))


def _fill(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return tensor.copy_(values)


def _new(distribution: Distribution, empty: Callable[..., Any], draws: Draws, *args: Any, **kwargs: Any) -> Any:
    tensor = empty(*args, **kwargs)
    return _fill(tensor, _noise(draws, distribution, tensor))


def _normal_in_place(draws: Draws, tensor: torch.Tensor, mean: Any = 0.0, std: Any = 1.0) -> torch.Tensor:
    return _fill(tensor, mean + std * _noise(draws, "normal", tensor))


def _uniform_in_place(draws: Draws, tensor: torch.Tensor, a: float = 0.0, b: float = 1.0, **named: float) -> Any:
    low, high = named.get("from", a), named.get("to", b)
    return _fill(tensor, low + (high - low) * _noise(draws, "uniform", tensor))


def _exponential_in_place(draws: Draws, tensor: torch.Tensor, lambd: float = 1.0) -> torch.Tensor:
    return _fill(tensor, -torch.log1p(-_noise(draws, "uniform", tensor)) / lambd)


def _bernoulli_in_place(draws: Draws, tensor: torch.Tensor, p: Any = 0.5) -> torch.Tensor:
    return _fill(tensor, _noise(draws, "uniform", tensor) < p)


def _normal(draws: Draws, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> torch.Tensor:
    if size is not None:
        return _normal_in_place(draws, torch.empty(size, **options), mean, std)
    like = (mean + std).detach()
    return _normal_in_place(
        draws, like.new_empty(like.shape) if options.get("out") is None else options["out"], mean, std
    )


def _bernoulli(draws: Draws, input: torch.Tensor, p: Any = None, out: Any = None) -> torch.Tensor:
    return _bernoulli_in_place(draws, torch.empty_like(input) if out is None else out, input if p is None else p)


def _dropout(
    axes: Callable[[int], int],
    draws: Draws,
    input: torch.Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> Any:
    """`axes` gives how many of a tensor's leading axes the mask varies along."""
    if not (training and train and 0 < p < 1):
        return NotImplemented
    varying = axes(input.ndim)
    mask = input.new_empty((*input.shape[:varying], *[1] * (input.ndim - varying)))
    mask = _bernoulli_in_place(draws, mask, 1 - p) / (1 - p)
    return input.mul_(mask) if inplace else input * mask


_SAMPLERS: dict[str, Callable[..., Any]] = {
    "randn": partial(_new, "normal", torch.empty),
    "rand": partial(_new, "uniform", torch.empty),
    "randn_like": partial(_new, "normal", torch.empty_like),
    "rand_like": partial(_new, "uniform", torch.empty_like),
    "normal": _normal,
    "normal_": _normal_in_place,
    "uniform_": _uniform_in_place,
    "exponential_": _exponential_in_place,
    "bernoulli": _bernoulli,
    "bernoulli_": _bernoulli_in_place,
    "dropout": partial(_dropout, lambda ndim: ndim),
    "dropout_": partial(_dropout, lambda ndim: ndim, inplace=True),
    "dropout1d": partial(_dropout, lambda ndim: ndim - 1),
    "dropout2d": partial(_dropout, lambda ndim: 2),
    "dropout3d": partial(_dropout, lambda ndim: ndim - 3),
}


def is_random(name: str) -> bool:
    return (name in _SAMPLERS and not name.startswith("dropout")) or name.startswith(("rand", "multinomial"))


def _supply(draws: Draws, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    kwargs = kwargs or {}
    if "generator" in kwargs:
        # What isn't supplied here comes from the global generator, which is seeded, watched and put back.
        kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
    sampler = _SAMPLERS.get(name_of(function))
    result = sampler(draws, *args, **kwargs) if sampler else NotImplemented
    return function(*args, **kwargs) if result is NotImplemented else result


class _EagerNoise(TorchFunctionMode):
    """Any such mode also keeps torch's attention layers off their fused path, as taps and exporters do."""

    def __init__(self, draws: Draws) -> None:
        super().__init__()
        self._draws = draws

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _supply(self._draws, function, args, kwargs)


class _ScriptedNoise(TorchDispatchMode):
    """Several times as slow, but TorchScript's operators pass through it."""

    def __init__(self, draws: Draws) -> None:
        super().__init__()
        self._draws = draws

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _supply(self._draws, function, args, kwargs)


def draws_in_script(module: torch.nn.Module) -> bool:
    """Whether the model has TorchScript in it that draws noise."""
    if isinstance(module, torch.jit.ScriptModule) and module._c._has_method("forward"):
        operators = "rand|normal|uniform|bernoulli|exponential" + ("|dropout" if module.training else "")
        return re.search(f"aten::({operators})", str(module.inlined_graph)) is not None
    return any(map(draws_in_script, module.children()))


@contextmanager
def shared_noise(device: torch.device, scripted: bool) -> Iterator[Callable[[], bool]]:
    """Around one call. Afterwards torch's generators are where they were."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index or 0])
    draws = Draws()
    with ExitStack() as undo:
        for generator in generators:
            undo.callback(generator.set_state, generator.get_state())
        seeded = [generator.manual_seed(SEED).get_state() for generator in generators]
        undo.enter_context(_EagerNoise(draws))
        if scripted:
            undo.enter_context(_ScriptedNoise(draws))
        yield lambda: not all(map(torch.equal, seeded, (generator.get_state() for generator in generators)))
