"""--weights: find each of a class's tensors in a checkpoint, or say by name what doesn't fit."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from portamento.backends.saved import Saved
from portamento.errors import PortamentoError, some
from portamento.model import LoadOptions
from portamento.recipes.conform import look_inside
from portamento.recipes.ledger import Plan, unchanged
from portamento.recipes.select import unwrap
from portamento.sources.source import take_from
from portamento.tensors import Checkpoint, Tensor, Tensors
from portamento.tensors.dtypes import is_float

_NEW_WEIGHT_NORM = re.compile(r"parametrizations\.(\w+)\.original([01])$")
_COUNTER = "num_batches_tracked"  # changes no result, and many checkpoints leave it out
_SHOWN = 8


class Misfit(PortamentoError):
    """The checkpoint's tensors are not the class's."""


@dataclass(frozen=True)
class Fitted:
    tensors: Tensors
    """By the model's own paths."""
    notes: list[str]


def _plain(names: Iterable[str]) -> dict[str, str]:
    """Each name without wrappers, and with one spelling of a weight norm, and the name that it stands for."""
    bare = unwrap(names)[0]
    spelled = {
        _NEW_WEIGHT_NORM.sub(lambda found: f"{found[1]}_{'gv'[int(found[2])]}", short): name
        for name, short in bare.items()
    }
    return spelled if len(spelled) == len(bare) else {name: name for name in bare}


def _prefixes(longer: Collection[str], shorter: Collection[str]) -> Counter[str]:
    """How many names of `shorter` are in `longer` under each prefix."""
    starts = ((name, dot.end()) for name in longer for dot in re.finditer(r"^|\.", name))
    return Counter(name[:start] for name, start in starts if name[start:] in shorter)


def _placement(stored: Collection[str], wanted: Collection[str], needed: int, file: str) -> tuple[str, str]:
    """The prefix that the file has and the class lacks, and the reverse. At least one of them is empty.

    A whole model has `needed` tensors.
    """
    removed, added = _prefixes(stored, wanted), _prefixes(wanted, stored)
    most = max((removed | added).values(), default=0)
    if removed[""] == most:
        return "", ""
    best = [prefix for prefix, count in removed.items() if count == most]
    if len(best) > 1 and most >= needed:
        choices = some((prefix.rstrip(".") for prefix in best), _SHOWN)
        raise PortamentoError(f"{file} holds several models that fit the class", f"Choose one with --take: {choices}")
    if 2 * most < min(needed, len(stored)):  # a few names that agree by chance
        return "", ""
    return (best[0], "") if best else ("", added.most_common(1)[0][0])


def _why_not(stored: Tensor, own: Tensor) -> str:
    if stored.shape != own.shape and (stored.shape, own.shape) not in (((1,), ()), ((), (1,))):
        return f"{stored.shape} in the file and {own.shape} in the class"
    loses_fractions = is_float(stored.dtype) and own.dtype.kind in "biu"
    lacks_scales = stored.dtype.kind in "iu" and stored.dtype.itemsize == 1 and is_float(own.dtype)
    if loses_fractions or lacks_scales or (stored.dtype.kind == "c" and own.dtype.kind != "c"):
        return f"{stored.dtype.name} in the file and {own.dtype.name} in the class"
    return ""


def _left_out(plan: Plan, file: str) -> list[str]:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for entry in plan.ledger:
        if entry.action == "dropped":
            by_reason[entry.reason] += entry.sources
    return [f"Left out of {file}, as {reason}: {some(names, 3)}." for reason, names in by_reason.items()]


def fit(whole: Checkpoint, load_options: LoadOptions, saved: Saved, own: Tensors, owner: str) -> Fitted:
    """`own` are the tensors of the class `owner`, by path. Raises Misfit unless the file has each, and no other."""
    file = whole.path.name
    if saved.opaque:
        raise Misfit(
            f"{owner} saves {some(saved.opaque)} in a form of its own, which --weights can't fill",
            "Load the weights in a function that returns the model, and name that function.",
        )
    # A layer may have a name that looks like training state.
    as_saved = not load_options.take and set(whole) == set(saved.paths)
    plan = unchanged(dict(whole)) if as_saved else take_from(whole, load_options).plan
    stored, wanted = _plain(plan.tensors), _plain([*saved.paths, *saved.computed])
    needed = {path for path in saved.paths.values() if not path.endswith(_COUNTER)}
    removed, added = _placement(stored, wanted, len(needed), file)
    inside = {added + short.removeprefix(removed): name for short, name in stored.items() if short.startswith(removed)}
    found = {wanted[short]: plan.tensors[name] for short, name in inside.items() if short in wanted}
    extra = [name for short, name in inside.items() if short not in wanted]
    tensors, faults = _by_path(found, saved, own)
    missing = [name for name, path in saved.paths.items() if path in needed and path not in tensors]
    if missing or extra or faults:
        raise _misfit(whole, owner, missing, extra, faults, bool(found))

    plan = plan.without(set(stored.values()) - set(inside.values()), f"outside {removed.rstrip('.')}")
    computed = [name for short, name in inside.items() if wanted[short] in saved.computed]
    plan = plan.without(computed, "buffers that the class computes for itself")
    where = f", from under {removed.rstrip('.')}" if removed else f", into its {added.rstrip('.')}" if added else ""
    notes = [f"{owner} has the weights of {file}{where}.", *plan.notes, *_left_out(plan, file)]
    if whole.settings:
        notes.append(f"Left out of {file}, since the class takes only tensors: {some(whole.settings, _SHOWN)}.")
    return Fitted(tensors, notes)


def _by_path(found: Tensors, saved: Saved, own: Tensors) -> tuple[Tensors, list[str]]:
    """Also says which can't be loaded, and why."""
    tensors: Tensors = {}
    faults = []
    for name, path in saved.paths.items():
        if name not in found:
            continue
        first = tensors.setdefault(path, found[name])
        if why := _why_not(found[name], own[path]):
            faults.append(f"{name} is {why}")
        elif first is not found[name] and not np.array_equal(first.read(), found[name].read(), equal_nan=True):
            faults.append(f"{name} is tied to {path} in the class, and has other values in the file")
    return tensors, faults


def _misfit(
    whole: Checkpoint, owner: str, missing: list[str], extra: list[str], faults: list[str], related: bool
) -> Misfit:
    lines = [f"The file lacks {some(missing, _SHOWN)}"] if missing else []
    if extra:
        lines.append(f"The class has no place for {some(extra, _SHOWN)}")
    lines += faults[:_SHOWN]
    if len(faults) > _SHOWN:
        lines.append(f"{len(faults) - _SHOWN:,} more tensors don't fit")
    if faults or (related and not (missing and extra)):
        advice = "Was it trained with other arguments? Then name a function that builds the class with those."
    else:
        advice = "If only the names differ, choose a part with --take, or rename them with `convert --recipe`."
    first, *rest = lines
    problem = f"{whole.path.name} doesn't fit {owner}: {first.replace('The ', 'the ', 1)}"
    return Misfit(problem, *(f"{line}." for line in rest), advice, look_inside(whole.path))
