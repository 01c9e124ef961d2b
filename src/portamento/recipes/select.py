"""Take the model out of a checkpoint: one set of weights, under the names that its own class uses."""

import re
from collections import Counter
from collections.abc import Iterable

from portamento.errors import PortamentoError, some, suggest
from portamento.recipes.adapters import lora_names
from portamento.recipes.ledger import Plan
from portamento.recipes.ranks import refuse_one_rank
from portamento.recipes.roles import HOLDERS, WRAPPER_PARTS, Role, ema_prefix, holder, roles
from portamento.recipes.shadows import is_nameless, with_names
from portamento.tensors import Checkpoint

_LEFT_OUT = {
    "optimizer": "optimizer state",
    "state": "training state",
    "ema": "EMA weights",
    "model": "plain weights",
}


class Undecided(PortamentoError):
    """The checkpoint holds several sets of weights, and the user has to choose."""


def select(checkpoint: Checkpoint, take: str | None = None, if_present: bool = False) -> Plan:
    """`take` is a prefix, or `model` or `ema` for a whole set. With `if_present`, one that isn't there is ignored."""
    refuse_one_rank(checkpoint)
    role_of = roles(checkpoint)
    plan = Plan()
    plain = _set_of(checkpoint, role_of, "model")
    prefix = (take or "").strip().rstrip("*").rstrip("./")
    chosen = _under(prefix, checkpoint, role_of, plain) if prefix else {}
    if prefix and not chosen and not if_present:
        raise _no_such_prefix(prefix, plain or {name: name for name in checkpoint})
    outside = f"outside --take {prefix}" if chosen else ""
    if not chosen:
        chosen = _only_set(checkpoint, role_of, plain, plan.notes)
    if chosen and all(role_of[name] == "ema" for name in chosen) and is_nameless(chosen):
        chosen = _named_shadows(checkpoint, chosen, plain, plan.notes)
    if adapter := lora_names(chosen.values()):
        plan.notes.append(f"It holds a LoRA adapter, not merged into any base weights: {some(adapter, 2)}.")
    names, removed = unwrap(chosen.values())
    if removed:
        plan.notes.append(f"Removed the wrappers {' and '.join(f'{part}.' for part in removed)} from names.")
    for name, tensor in checkpoint.items():
        if name in chosen:
            plan.put((name,), {names[chosen[name]]: tensor})
        else:
            plan.drop(name, outside if outside and role_of[name] == "model" else _LEFT_OUT[role_of[name]])
    return plan


def _named_shadows(
    checkpoint: Checkpoint, shadows: dict[str, str], plain: dict[str, str], notes: list[str]
) -> dict[str, str]:
    named = with_names(checkpoint, shadows, plain)
    if named is None:
        notes.append(
            "The EMA weights' names have no dots, or are only numbers, and no plain weights show what they were. "
            "If the model's own differ, rename them with a --recipe."
        )
        return shadows
    if any(named[stored] != name for stored, name in shadows.items()):
        notes.append("The EMA weights were saved without their full names, and took those of the plain weights.")
    if borrowed := [name for stored, name in named.items() if stored not in shadows]:
        notes.append(f"These have no EMA copy, and come from the plain weights: {some(borrowed)}.")
    return named


def _set_of(checkpoint: Checkpoint, role_of: dict[str, Role], role: Role) -> dict[str, str]:
    """One role's tensors: each name in the file, and the name without the containers around the set."""
    names = [name for name in checkpoint if role_of[name] == role]
    if role == "model":
        key = holder(checkpoint, names)
        start = f"{key}." if key else ""
        if key and all(name.startswith(f"{key}.state_dict.") for name in names):
            start += "state_dict."
        return {name: name.removeprefix(start) for name in names}
    prefixes = {ema_prefix(name) for name in names}
    if len(prefixes) > 1:
        raise Undecided(
            f"{checkpoint.path.name} holds several sets of EMA weights",
            f"Choose one with --take: {some(sorted(map(str, prefixes)))}",
        )
    short = {name: name[len(str(*prefixes)) + 1 :] for name in names}
    tops = {rest.partition(".")[0] for rest in short.values()}
    if len(tops) == 1 and tops <= {key for key in HOLDERS if "state" in key}:
        return {name: rest.partition(".")[2] or rest for name, rest in short.items()}
    return short


def _only_set(
    checkpoint: Checkpoint, role_of: dict[str, Role], plain: dict[str, str], notes: list[str]
) -> dict[str, str]:
    prefixes = sorted({str(ema_prefix(name)) for name, role in role_of.items() if role == "ema"})
    if plain and prefixes:
        raise Undecided(
            f"{checkpoint.path.name} holds both plain weights and EMA weights (under {some(prefixes)})",
            "Choose one: --take model for the plain weights, or --take ema.",
        )
    if prefixes:
        notes.append(f"Took the EMA weights, under {prefixes[0]}: they are the only set.")
        return _set_of(checkpoint, role_of, "ema")
    return plain


def _under(prefix: str, checkpoint: Checkpoint, role_of: dict[str, Role], plain: dict[str, str]) -> dict[str, str]:
    if prefix == "ema" and "ema" in role_of.values():
        return _set_of(checkpoint, role_of, "ema")
    everything = {name: name for name in checkpoint}
    key = holder(checkpoint, list(checkpoint))
    for spelled in (plain, {name: name.removeprefix(f"{key}.") for name in checkpoint}, everything):
        for names in ({s: s for s in spelled.values()}, unwrap(spelled.values())[0]):
            start = prefix + "."
            found = {name: names[s].removeprefix(start) for name, s in spelled.items() if names[s].startswith(start)}
            # One set only: a step counter or an EMA copy under the prefix is not taken along.
            for role in ("model", "ema", "optimizer", "state"):
                if chosen := {name: rest for name, rest in found.items() if role_of[name] == role}:
                    return chosen
    return plain if prefix == "model" and "ema" in role_of.values() else {}


def unwrap(names: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Remove what DataParallel, torch.compile and FSDP put into names. Returns the renaming and what went."""
    paths = {name: name.split(".") for name in names}
    # A wrapper is its parent's only child, which tells it from a layer that is just named `module`.
    parents = {tuple(p[:n]) for p in paths.values() for n, part in enumerate(p[:-1]) if part == "module"}
    parents -= {
        tuple(p[:n]) for p in paths.values() for n, part in enumerate(p) if parents and part not in WRAPPER_PARTS
    }
    removed: dict[str, None] = {}
    renamed = {}
    for name, parts in paths.items():
        kept = []
        for n, part in enumerate(parts[:-1]):
            if part in WRAPPER_PARTS and (part != "module" or n == 0 or tuple(parts[:n]) in parents):
                removed[part] = None
            else:
                kept.append(part)
        renamed[name] = ".".join([*kept, parts[-1]])
    if len(set(renamed.values())) < len(renamed):
        return {name: name for name in paths}, []
    return renamed, list(removed)


def _no_such_prefix(prefix: str, names: dict[str, str]) -> PortamentoError:
    short = unwrap(names.values())[0].values()
    tops = Counter(name.partition(".")[0] for name in short if "." in name)
    deeper = {found[0][:-1] for name in short if (found := re.match(r"[^.]+\.[^.]+\.", name))}
    return PortamentoError(
        f"no tensor's name starts with {prefix}.",
        suggest(prefix, [*tops, *deeper]),
        f"--take can be: {some(tops, 12)}" if tops else "The names have no prefixes: leave --take out.",
    )
