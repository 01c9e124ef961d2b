"""EMA weights that were saved without their names: LitEma removes the dots, and others keep only a list."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from portamento.errors import PortamentoError, some
from portamento.tensors import Checkpoint, Shape
from portamento.tensors.dtypes import is_float

Names = Mapping[str, str]
"""From a tensor's name in the file to its name in the model."""

_STATISTICS = ("running_mean", "running_var")


def is_nameless(shadows: Names) -> bool:
    return not any("." in name for name in shadows.values()) or all(map(_is_numbered, shadows.values()))


def with_names(checkpoint: Checkpoint, shadows: Names, plain: Names) -> dict[str, str] | None:
    """The shadows under the plain weights' names, with the plain tensors that have no shadow. None if they don't fit.

    Such an EMA follows only what is trained, and takes buffers and frozen weights from the model itself.
    """
    if all(map(_is_numbered, shadows.values())):
        prefix, twins = "", _by_order(checkpoint, shadows, plain)
    else:
        prefix, twins = _by_spelling(checkpoint, shadows, plain)
    if len(twins) < len(shadows):
        return None
    shadow_of = {twin: shadow for shadow, twin in twins.items()}
    inside = {stored: name for stored, name in plain.items() if name.startswith(prefix)}
    return {shadow_of.get(stored, stored): name.removeprefix(prefix) for stored, name in inside.items()}


def _is_numbered(name: str) -> bool:
    return name.removeprefix("shadow_params.").isdecimal()


def _by_spelling(checkpoint: Checkpoint, shadows: Names, plain: Names) -> tuple[str, dict[str, str]]:
    """The prefix of the module that was shadowed, and each shadow's twin in it."""
    shadow_of = {(name, checkpoint[stored].shape): stored for stored, name in shadows.items()}
    fits: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for stored, name in plain.items():
        parts = name.split(".")
        for start in range(len(parts)):
            if shadow := shadow_of.get(("".join(parts[start:]), checkpoint[stored].shape)):
                fits["".join(f"{part}." for part in parts[:start])].append((shadow, stored))
    whole = [prefix for prefix, pairs in fits.items() if len(dict(pairs)) == len(shadows)]
    if len(whole) > 1:
        # Twin modules, such as a student and its teacher. The shadows' own prefix may say which: model_ema.
        owner = next(iter(shadows)).rpartition(".")[0].removesuffix("_ema")
        whole = [prefix for prefix in whole if f".{owner}.".endswith(f".{prefix}")]
    if len(whole) != 1:
        return "", {}
    pairs = fits[whole[0]]
    if twice := [shadow for shadow, count in Counter(shadow for shadow, _ in pairs).items() if count > 1]:
        raise PortamentoError(
            f"without its dots, {twice[0]} may be the EMA of {some(twin for one, twin in pairs if one == twice[0])}",
            "Use --take model, or save the EMA weights under the model's own names.",
        )
    return whole[0], dict(pairs)


def _by_order(checkpoint: Checkpoint, shadows: Names, plain: Names) -> dict[str, str]:
    """Each shadow's twin, if there is only one way to find the shadows' shapes in order among the plain weights."""
    ordered = sorted(shadows, key=lambda stored: int(shadows[stored].rpartition(".")[2]))
    shapes = [checkpoint[stored].shape for stored in ordered]
    weights = [name for name in plain if is_float(checkpoint[name].dtype) and not name.endswith(_STATISTICS)]
    earliest = _first_fit(checkpoint, shapes, weights)
    latest = _first_fit(checkpoint, shapes[::-1], weights[::-1])[::-1]
    return dict(zip(ordered, earliest, strict=False)) if earliest == latest else {}


def _first_fit(checkpoint: Checkpoint, shapes: list[Shape], names: Iterable[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        if len(found) < len(shapes) and checkpoint[name].shape == shapes[len(found)]:
            found.append(name)
    return found
