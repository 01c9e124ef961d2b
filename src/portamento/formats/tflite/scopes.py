"""Which of the source model's layers each operator came from, going by its tensors' names.

litert-torch writes `pkg.Net/pkg.Block_0/torch.nn.modules.linear.Linear_q;2`, and TensorFlow `model/dense/MatMul`.
An operator that stands for several has all their names, with semicolons between them and in no fixed order.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

_TORCH_ROOT = re.compile(r"[\w.<>]+\._?[A-Z]\w*")
_TORCH_MODULE = re.compile(r"(?:[\w<>]+\.)*?(_*[A-Z][^_.]*)_(.+)")
# TensorFlow's functions that open a scope of their own.
_COMPOSITE = re.compile(r"(Tensordot|convolution|Conv\dD|depthwise|moments|batchnorm|BiasAdd|Gelu|einsum|while)(_\d+)?")
_ACTIVATION = re.compile(r"relu|tanh|clamp|clip", re.IGNORECASE)
_FOLDABLE = re.compile(r"norm|bias", re.IGNORECASE)


@dataclass(frozen=True)
class Level:
    name: str
    kind: str = ""
    """Its class, where the file says."""
    operation: bool = False
    """It is one of TensorFlow's operations, and the level before it is a layer."""


Scope = tuple[Level, ...]


def dotted(scope: Scope) -> str:
    return ".".join(level.name for level in scope)


def plain(name: str) -> str:
    """Without the marks that have a meaning in a layer's name."""
    return re.sub(r"[#<>;/]+", "_", name).strip("_")


def _module(written: str) -> Level:
    found = _TORCH_MODULE.fullmatch(written)
    return Level(plain(found[2]), found[1]) if found else Level(plain(written))


def _in_tensorflow(names: list[str]) -> Scope:
    last = len(names) - 1 - (names[-1] == "ReadVariableOp")
    depth = next((depth for depth in range(1, last) if _COMPOSITE.fullmatch(names[depth])), last)
    return (*map(Level, names[:depth]), Level(names[depth], operation=True))


def scopes_in(name: str) -> list[Scope]:
    """The model's own code has the empty scope."""
    found = []
    for part in name.split(";"):
        root, *inner = part.split("/")
        if _TORCH_ROOT.fullmatch(root) and ";" in name:
            found.append(tuple(map(_module, inner)))
        elif inner:
            found.append(_in_tensorflow([plain(level) or "_" for level in (root, *inner)]))
    return list(dict.fromkeys(found))


def _says(pattern: re.Pattern[str], scope: Scope) -> bool:
    return bool(scope and pattern.search(scope[-1].kind or scope[-1].name))


@dataclass(frozen=True)
class Named:
    """What an operator's tensors are called."""

    output: str
    constants: Sequence[str]
    weighted: bool
    """It is a conv or a product with a weight, into which other layers get folded."""
    fusing: bool
    """It is of a kind that can have an activation fused into it."""


def _owner(operator: Named, seen: set[Scope]) -> Scope | None:
    # A graph's output is renamed, and then only the operator's weights say where it came from.
    options = scopes_in(operator.output) or [scope for name in operator.constants for scope in scopes_in(name)]
    if not options:
        return None
    if operator.fusing:
        options = [scope for scope in options if not _says(_ACTIVATION, scope)] or options
    # A layer that has run already is only named for a reshape or a gain that it left to this operator.
    new = [scope for scope in options if scope not in seen]
    if operator.weighted:
        return min(new or options, key=lambda scope: (_says(_FOLDABLE, scope), -len(scope)))
    return max(new, key=len) if new else min(options, key=len)


def _shared(a: Scope, b: Scope) -> Scope:
    return tuple(level for level, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))


def owners(operators: Sequence[Named]) -> list[Scope]:
    """One that names no scope is in whatever both its neighbours are in, or else is a layer by itself."""
    seen: set[Scope] = set()
    found: list[Scope | None] = []
    for operator in operators:
        found.append(owner := _owner(operator, seen))
        seen.update((owner or ())[:depth] for depth in range(len(owner or ()) + 1))
    settled = []
    for operator, before, own, after in zip(operators, [None, *found], found, [*found[1:], None], strict=False):
        around = _shared(before or (), after or ())
        settled.append(own if own is not None else around or (Level(plain(operator.output) or "operator"),))
    return settled


def activation_scope(output: str, owner: Scope, function: str) -> Scope:
    """Where an activation that was fused into an operator of `owner` came from."""
    options = [scope for scope in scopes_in(output) if scope != owner]
    named = [scope for scope in options if _says(_ACTIVATION, scope)]
    around = [scope for scope in options if owner[: len(scope)] == scope]
    if named or around:
        return (named or around)[0]
    if scopes_in(output) and (not owner or owner[-1].kind):
        return owner
    last = owner[-1] if owner else Level("output")
    return (*owner[:-1], replace(last, name=f"{last.name}_{function}"))
