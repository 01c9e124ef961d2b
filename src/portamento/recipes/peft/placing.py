"""Find an adapter's modules in a base, whose names may lack a prefix or have one more."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from portamento.errors import PortamentoError, some
from portamento.recipes.peft.adapter import TOKENS, Adapter
from portamento.recipes.peft.layers import another_base, kin
from portamento.recipes.peft.patterns import LayerChoice, choices
from portamento.tensors import Tensor

_WEIGHT_NORM = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}


@dataclass(frozen=True)
class Placement:
    """At least one of the two prefixes is empty."""

    of_adapter: str = ""
    of_base: str = ""

    def in_base(self, name: str) -> str:
        return self.of_base + name.removeprefix(self.of_adapter)

    def in_adapter(self, name: str) -> str:
        return self.of_adapter + name.removeprefix(self.of_base)


def module_of(name: str) -> str:
    return re.sub(r"(\.parametrizations\.\w+)?\.[^.]+$", "", name)


def _prefixes(longer: Collection[str], shorter: Collection[str]) -> Counter[str]:
    starts = ((name, dot.end()) for name in longer for dot in re.finditer(r"^|\.", name))
    return Counter(name[:start] for name, start in starts if name[start:] in shorter)


def place(adapter: Adapter, base: Collection[str]) -> Placement:
    wanted = {*adapter.factors, *map(module_of, (*adapter.copies, *adapter.originals))}
    modules = set(map(module_of, base))
    counts = Counter({Placement(of_base=prefix): n for prefix, n in _prefixes(modules, wanted).items()})
    counts |= Counter({Placement(of_adapter=prefix): n for prefix, n in _prefixes(wanted, modules).items()})
    most = max(counts.values(), default=0)
    if counts[Placement()] == most:
        return Placement()
    best = [placement for placement, count in counts.items() if count == most]
    if len(best) > 1:
        prefixes = sorted((one.of_base or one.of_adapter).rstrip(".") for one in best)
        raise PortamentoError(
            f"the adapter {adapter.path.parent} fits several parts of the model: {some(prefixes)}",
            "Choose the one that it was trained on with --take.",
        )
    return best[0]


def spelled_as_in(base: Collection[str], name: str) -> str:
    """torch has two sets of names for a weight norm."""
    for pair in _WEIGHT_NORM.items():
        for have, want in (pair, pair[::-1]):
            if name.endswith(f".{have}") and name.removesuffix(have) + want in base:
                return name.removesuffix(have) + want
    return name


def weight_of(adapter: Adapter, module: str, base: Collection[str]) -> str:
    """`module` has the base's name here."""
    for leaf in ("weight", "in_proj_weight"):
        if f"{module}.{leaf}" in base:
            return f"{module}.{leaf}"
    if spelled_as_in(base, f"{module}.weight_v") in base:
        raise PortamentoError(
            f"the adapter changes {module}, which has a weight norm, and such a layer is not merged",
            "Train the adapter without this layer, or with it in modules_to_save.",
        )
    raise another_base(adapter, f"it changes {module}, which this model lacks")


def check_targets(
    adapter: Adapter, placement: Placement, base: Mapping[str, Tensor]
) -> tuple[dict[str, LayerChoice], list[str]]:
    """What the config gives each of the adapter's modules, and notes. The two must target the same modules."""
    config = adapter.config
    owners = {owner for module, owner in adapter.owners.items() if TOKENS not in adapter.factors[module]}
    layers = [name for name, tensor in base.items() if len(tensor.shape) > 1 and name.startswith(placement.of_base)]
    others = [module for name in layers if (module := placement.in_adapter(module_of(name))) not in adapter.factors]
    if config.target_modules in ("all-linear", []):  # only the model's class could say what these are
        config = config.model_copy(update={"target_modules": sorted({one.rpartition(".")[2] for one in owners})})
    chosen = choices(config, list(dict.fromkeys([*owners, *others])), adapter.config_path)
    # With ensure_weight_tying, PEFT adapts the output layer without listing it.
    strays = [
        one for one in owners if not chosen[one].targeted and not (config.ensure_weight_tying and kin(one) == one)
    ]
    if strays:
        raise PortamentoError(
            f"{adapter.path} has factors for {some(sorted(strays), 2)}, which its config doesn't target",
            "PEFT would leave them out. Are the config and the tensors from the same save?",
        )
    bare = [module for module in dict.fromkeys(others) if chosen[module].targeted]
    adapted_kinds = set(map(kin, owners))
    if deeper := [module for module in bare if kin(module) in adapted_kinds]:
        raise another_base(adapter, f"its config targets {some(deeper, 2)}, and it has no factors there")
    notes = [f"The adapter's config targets {some(bare)}, where it has no factors. They are unchanged."] if bare else []
    return chosen, notes
