"""Check names and shapes against what a model needs, before any weight is read."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from portamento.errors import PortamentoError, some
from portamento.recipes.adapters import refuse_lora
from portamento.tensors import Shape, Tensor


def look_inside(path: Path) -> str:
    return f"To see what it holds: portamento inspect {path.name} --tensors"


def _kin(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "N", name)


def conform(
    found: Mapping[str, Tensor],
    expected: Mapping[str, Shape],
    path: Path,
    model: str,
    optional: Collection[str] = (),
    spell: Callable[[str], str] = str,
    blame: Callable[[str], str] = lambda name: "",
) -> None:
    """`spell` gives a name as the user's file has it, and `blame` the setting that a shape comes from."""
    refuse_lora((spell(name) for name in found if name not in expected), path)
    for name, shape in expected.items():
        if name in found and found[name].shape != shape:
            raise PortamentoError(
                f"{spell(name)} has shape {found[name].shape}, but {model} needs {shape}",
                blame(name) or "The other tensors imply that shape. Is this one from another model, or pruned?",
                look_inside(path),
            )
    missing = [name for name in expected if name not in found and name not in optional]
    extra = [name for name in found if name not in expected]
    if missing:
        kin = [name for name in expected if _kin(name) == _kin(missing[0])]
        have = sum(name in found for name in kin)
        raise PortamentoError(
            f"{spell(missing[0])} has no source",
            (
                f"The checkpoint has {have} of the {len(kin)} tensors like it. Is it truncated, or pruned?"
                if have
                else ""
            ),
            f"Also missing: {some(map(spell, missing[1:]))}" if len(missing) > 1 else "",
            f"Not used: {some(map(spell, extra))}" if extra else "",
            blame(missing[0]),
            look_inside(path),
        )
    if extra:
        raise unplaced(list(map(spell, extra)), path, model, blame(extra[0]))


def unplaced(names: list[str], path: Path, model: str, why: str = "") -> PortamentoError:
    return PortamentoError(
        f"{some(names)} {'has' if len(names) == 1 else 'have'} no place in {model}",
        why,
        "Take the model alone with --take PREFIX, or drop what isn't part of it with a --recipe.",
        look_inside(path),
    )
