"""An adapter's tensors, sorted by what each does, from its own file or from a whole PEFT state dict."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from portamento.errors import PortamentoError, some
from portamento.recipes.ledger import Plan
from portamento.recipes.peft.config import AdapterConfig
from portamento.tensors import Tensor, Tensors

_ROOT = re.compile(r"(^|(?<=\.))base_model\.model\.")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_FACTOR = re.compile(
    r"(?P<module>.+)\.(?P<role>lora_(embedding_)?[AB]|lora_E|lora_magnitude_vector|ranknum|trainable_tokens_delta)"
    r"(\.(?!weight$|bias$)(?P<adapter>[^.]+))?(\.weight|(?P<bias>\.bias))?"
)
TOKENS = "trainable_tokens_delta"


@dataclass
class Adapter:
    """Modules and tensors go by the names that they have in the model which PEFT wrapped."""

    config: AdapterConfig
    config_path: Path
    path: Path
    """Of its tensors."""
    factors: dict[str, Tensors] = field(default_factory=dict)
    """By module, and then by role: `lora_A`, `lora_B.bias`."""
    copies: Tensors = field(default_factory=dict)
    """Of `modules_to_save`. A copy is its module's own, even where the original is tied to another."""
    originals: Tensors = field(default_factory=dict)
    """New values for the base's own tensors: trained biases, and embeddings that were saved."""
    owners: dict[str, str] = field(default_factory=dict)
    """For each module of `factors`, the one that the config names: itself, or the attention around it."""
    stored_names: dict[str, list[str]] = field(default_factory=dict)
    """From a whole state dict: the names there of what each module of `factors`, and each copy, is made of."""


def plain_name(stored: str) -> str:
    return _WRAPPERS.sub("", _ROOT.sub("", stored, count=1))


def _inside(stored: str) -> str:
    """Without what a trainer's own class, and then PEFT, put in front."""
    root = _ROOT.search(stored)
    return stored[root.end() :] if root else stored


def is_whole_state(names: Iterable[str]) -> bool:
    """Whether the base's weights are there too. Only a state dict has the adapter's own name in its keys."""
    names = list(names)
    found = (_FACTOR.fullmatch(name) for name in names if "lora_" in name)
    modules = {plain_name(f"{one['module']}.weight") for one in found if one and one["adapter"]}
    return 2 * len(modules.intersection(map(plain_name, names))) > len(modules) > 0


def _add_factor(adapter: Adapter, found: re.Match[str], tensor: Tensor) -> str:
    module = _WRAPPERS.sub("", found["module"] + ".")[:-1]
    role = found["role"] + (found["bias"] or "")
    if role in adapter.factors.setdefault(module, {}):
        raise PortamentoError(f"{adapter.path} has {role} twice for {module}", "Save the adapter again with PEFT.")
    adapter.factors[module][role] = tensor
    adapter.owners[module] = found["module"].partition(".base_layer")[0].removesuffix(".token_adapter")
    return module


def _refuse_several(names: Iterable[str], path: Path) -> None:
    adapters = {found["adapter"] for name in names if (found := _FACTOR.fullmatch(name))}
    if len(adapters) > 1:
        raise PortamentoError(
            f"{path} holds several adapters ({some(sorted(map(str, adapters)))}), and doesn't say which were active",
            "Save the one that you mean with PEFT's save_pretrained, and give its folder to --adapter.",
        )


def _copy_name(name: str, adapter_names: Iterable[str]) -> str | None:
    """For a tensor of a saved module's copy, its name in the base."""
    module, marked, rest = name.partition(".modules_to_save.")
    for adapter_name in adapter_names:
        rest = rest.removeprefix(f"{adapter_name}.")
    return f"{module}.{rest}" if marked else None


def _adapter_names(names: Iterable[str]) -> set[str]:
    return {found["adapter"] for name in names if (found := _FACTOR.fullmatch(name)) and found["adapter"]}


def from_its_file(tensors: Mapping[str, Tensor], path: Path, config: AdapterConfig, config_path: Path) -> Adapter:
    _refuse_several(tensors, path)
    adapter = Adapter(config, config_path, path)
    adapter_names = {"default", *_adapter_names(tensors)}
    for stored, tensor in tensors.items():
        name = _inside(stored)
        if found := _FACTOR.fullmatch(name):
            _add_factor(adapter, found, tensor)
        elif copied := _copy_name(name, adapter_names):
            adapter.copies.setdefault(copied, tensor)
        elif config.saves(name) and not _WRAPPERS.search(name):
            adapter.copies[name] = tensor
        else:
            adapter.originals[_WRAPPERS.sub("", name)] = tensor
    return adapter


def from_whole_state(
    tensors: Mapping[str, Tensor], path: Path, config: AdapterConfig, config_path: Path
) -> tuple[Adapter, Plan]:
    """The adapter, and a plan that gives the base its own names back. It leaves the adapter's tensors theirs."""
    _refuse_several(tensors, path)
    adapter = Adapter(config, config_path, path)
    adapter_names = _adapter_names(tensors)
    outer = {stored.removesuffix(_inside(stored)) for stored in tensors}
    plan = Plan()
    for stored, tensor in tensors.items():
        name = _inside(stored)
        if found := _FACTOR.fullmatch(name):
            adapter.stored_names.setdefault(_add_factor(adapter, found, tensor), []).append(stored)
        elif copied := _copy_name(name, adapter_names):
            adapter.copies[copied] = tensor
            adapter.stored_names[copied] = [stored]
        # What a trainer put in front stays only if it tells the model from something else.
        in_base = plain_name(name if len(outer) == 1 else stored)
        plan.put((stored,), {stored if found or copied else in_base: tensor})
    return adapter, plan
