"""Tell a training checkpoint's model from its EMA copy, its optimizer and the rest of its state."""

import re
from collections import defaultdict
from typing import Literal

from portamento.tensors import Checkpoint
from portamento.tensors.dtypes import is_float

Role = Literal["model", "ema", "optimizer", "state"]

WRAPPER_PARTS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
HOLDERS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "module",
    "net",
    "weights",
    "state",
    "arr_0",
)
"""Keys that the model's own dict is commonly saved under."""

_OPTIMIZER = re.compile(r"(\w+_)?(opt|optim|optimi[sz]ers?)(_\w+|[A-Z\d]\w*)?")
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
_STATE = re.compile(
    r"(\w+_)?(schedulers?|scaler|rng|random_state)(_\w+)?"
    r"|callbacks|loops|hyper_parameters|hparams|extra_state|task_state|criterion|amp|args|cfg|config|meta|infos?"
)
_EMA = re.compile(r"(\w+_)?(ema|averaged|avg)(_\w+)?|ema\w*model|shadow_params", re.IGNORECASE)
_COUNTERS = ("step", "initted", "num_updates", "n_averaged", "decay", "optimization_step", "cur_decay_value")


def holder(checkpoint: Checkpoint, names: list[str]) -> str | None:
    """The top-level key whose dict holds the model, unless other dicts of weights stand beside it."""
    tops = {name.partition(".")[0] for name in names} & checkpoint.groups
    named = next((key for key in HOLDERS if key in tops), None)
    return named if named and (len(tops) == 1 or "state_dict" in named) else None


def ema_prefix(name: str) -> str | None:
    """The start of the name, through the last of its first three parts that speaks of an EMA."""
    parts = name.split(".")[:-1][:3]
    marked = [index for index, part in enumerate(parts) if _EMA.fullmatch(part)]
    return ".".join(parts[: marked[-1] + 1]) if marked else None


def _tails(name: str) -> set[str]:
    """A name's endings without dots, since one popular EMA wrapper removes them."""
    parts = [part for part in name.split(".") if part not in WRAPPER_PARTS]
    return {"".join(parts[start:]) for start in range(len(parts))}


def roles(checkpoint: Checkpoint) -> dict[str, Role]:
    found: dict[str, Role] = {}
    candidates = defaultdict(list)
    for name, tensor in checkpoint.items():
        top, leaf = name.partition(".")[0], name.rpartition(".")[2]
        nested = top in checkpoint.groups
        flat_optimizer = "." in name and top in ("optimizer", "opt_state", "optimizer_states")
        if (nested and _OPTIMIZER.fullmatch(top)) or flat_optimizer or ("." in name and leaf in _MOMENTS):
            found[name] = "optimizer"
        elif nested and _STATE.fullmatch(top):
            found[name] = "state"
        else:
            found[name] = "model"
            counter = leaf in _COUNTERS and tensor.size == 1
            if (prefix := ema_prefix(name)) and ".online_model." not in name and not counter:
                candidates[prefix].append(name)
    if "model" not in found.values():  # an optimizer's file by itself is still something to convert
        return dict.fromkeys(found, "model")
    _mark_ema(checkpoint, found, candidates)
    if key := holder(checkpoint, [name for name, role in found.items() if role == "model"]):
        found |= {name: "state" for name, role in found.items() if role == "model" and not name.startswith(key + ".")}
    return found


def _mark_ema(checkpoint: Checkpoint, found: dict[str, Role], candidates: dict[str, list[str]]) -> None:
    """A layer may be named `ema` too. A real EMA set mirrors the plain weights, or is all that there is."""
    if not candidates:
        return
    marked = {name for names in candidates.values() for name in names}
    others = [name for name, role in found.items() if role == "model" and name not in marked]
    counters = {
        name
        for name in others
        if checkpoint[name].size == 1
        and (name.rpartition(".")[2] in _COUNTERS or ("." not in name and not is_float(checkpoint[name].dtype)))
    }
    plain = [name for name in others if name not in counters]
    known = {(tail, checkpoint[name].shape) for name in plain for tail in _tails(name)}
    shapes = {checkpoint[name].shape for name in plain}
    for prefix, names in candidates.items():
        mirrored = 0
        for name in names:
            rest, shape = name[len(prefix) + 1 :], checkpoint[name].shape
            tails = sorted(_tails(rest), key=len)[-2:] if rest.count(".") > 1 else [rest.replace(".", "")]
            mirrored += shape in shapes if rest.isdigit() else any((tail, shape) in known for tail in tails)
        generic = all(name[len(prefix) + 1 :] in ("weight", "bias") for name in names) and len(plain) > len(names)
        if not plain or prefix in checkpoint.groups or (mirrored >= 0.9 * len(names) and not generic):
            found |= dict.fromkeys(names, "ema")
            found |= dict.fromkeys(counters, "state")
