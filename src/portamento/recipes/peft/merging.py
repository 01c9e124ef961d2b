"""Plan a merge: every tensor of the adapter is used, or the adapter is refused."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from portamento.errors import PortamentoError, some
from portamento.recipes.ledger import Plan
from portamento.recipes.peft import layers, placing, update
from portamento.recipes.peft.adapter import TOKENS, Adapter
from portamento.recipes.peft.layers import another_base
from portamento.recipes.peft.placing import Placement, module_of
from portamento.tensors import Rounded, Tensor, Tensors, ops
from portamento.tensors.dtypes import FLOAT32, is_float


@dataclass(frozen=True)
class Merge:
    plan: Plan
    changed: list[str]
    """The tensors that have other values than the base's, or that it lacks."""
    untied: list[Sequence[str]]
    """The groups of names that are no longer one weight."""
    resized: dict[str, int]
    """The tensors that the base lacks or has with other rows, and their rows now."""
    widened: bool
    """Some of the base's tensors were in half precision, and are float32 now."""
    notes: list[str]


@dataclass
class _Draft:
    """The base's tensors as the merge goes on, with every name of a tied weight among them."""

    adapter: Adapter
    placement: Placement
    tensors: Tensors
    ties: Sequence[Sequence[str]]
    reasons: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    sources: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def set(self, name: str, tensor: Tensor, reason: str, part: str = "") -> None:
        self.tensors[name] = tensor
        self.reasons[name].append(reason)
        self.sources[name] += self.adapter.stored_names.get(part, ())

    def twins(self, name: str) -> list[str]:
        return [other for group in self.ties if name in group for other in group if other != name]

    def name_for(self, name: str) -> str:
        return placing.spelled_as_in(self.tensors, self.placement.in_base(name))


def merge(stored: Mapping[str, Tensor], adapter: Adapter, placement: Placement, ties: Sequence[Sequence[str]]) -> Merge:
    """`stored` may hold the adapter's own tensors too. `ties` are groups of names that are one weight in the base."""
    own = {name for names in adapter.stored_names.values() for name in names}
    base = {name: tensor for name, tensor in stored.items() if name not in own}
    ties = [group for group in ties if any(name in base for name in group)]
    aliases = {name: next(one for one in group if one in base) for group in ties for name in group if name not in base}
    before = base | {name: base[twin] for name, twin in aliases.items()}
    draft = _Draft(adapter, placement, dict(before), ties)
    _replace_saved(draft)
    _merge_tokens(draft)
    notes = _merge_factors(draft)
    untied = [group for group in ties if _have_parted(draft, group)]
    left_out = set(aliases).difference(*untied)
    plan = Plan()
    widened = False
    for name, tensor in draft.tensors.items():
        reasons = list(draft.reasons.get(name, ()))
        sources = tuple(dict.fromkeys([*([name] if name in base else []), *draft.sources[name]]))
        if name in left_out:
            for source in sources:
                plan.drop(source, f"it is tied to {aliases[name]}")
            continue
        if name in aliases:
            reasons.insert(0, f"untied from {aliases[name]}")
        widened |= _is_half(before.get(name, tensor))
        if _is_half(tensor):
            tensor = ops.cast(tensor, FLOAT32, name)
            reasons.append("cast to float32")
        if sources:
            plan.put(sources, {name: tensor}, ", ".join(reasons))
        else:
            plan.make(name, tensor, ", ".join(reasons))
    changed = [name for name in plan.tensors if name in draft.reasons or name in aliases]
    rows = {name: plan.tensors[name].shape[0] for name in changed if plan.tensors[name].shape}
    resized = {name: count for name, count in rows.items() if name not in before or before[name].shape[0] != count}
    return Merge(plan, changed, untied, resized, widened, notes)


def _is_half(tensor: Tensor) -> bool:
    return is_float(tensor.dtype) and tensor.dtype.itemsize < FLOAT32.itemsize


def _have_parted(draft: _Draft, group: Sequence[str]) -> bool:
    if not any(name in draft.reasons for name in group):
        return False
    return not all(update.same_values(draft.tensors[group[0]], draft.tensors[name]) for name in group[1:])


def _replace_saved(draft: _Draft) -> None:
    adapter = draft.adapter
    modules = set(map(module_of, draft.tensors))
    originals = {draft.name_for(name): tensor for name, tensor in adapter.originals.items()}
    copies = {draft.name_for(name): name for name in adapter.copies}
    for name, tensor in originals.items():
        if name not in draft.tensors and name not in copies:
            raise another_base(adapter, f"it has {name}, for which this model has no place")
        if name in draft.tensors:
            for one in (name, *(twin for twin in draft.twins(name) if twin not in originals)):
                _check_replacement(draft, one, tensor)
                draft.set(one, tensor, "replaced by the adapter's")
    for name, part in copies.items():
        if name in draft.tensors:
            _check_replacement(draft, name, adapter.copies[part])
        elif module_of(name) in modules or layers.kin(name) in map(layers.kin, draft.tensors):
            raise another_base(adapter, f"it has {name}, for which this model has no place")
        draft.set(name, adapter.copies[part], "from the adapter's modules_to_save", part)
    saved_kinds = {layers.kin(module_of(name)) for name in copies}
    for name, tensor in draft.tensors.items():
        is_saved = name.startswith(draft.placement.of_base) and adapter.config.saves(draft.placement.in_adapter(name))
        if is_saved and name not in copies and is_float(tensor.dtype):
            if layers.kin(module_of(name)) in saved_kinds:
                raise another_base(adapter, f"its modules_to_save take in {name}, which it lacks")
            raise PortamentoError(
                f"{adapter.path} lacks {name}, which is among its modules_to_save",
                "Are the config and the tensors from the same save?",
            )


def _check_replacement(draft: _Draft, name: str, new: Tensor) -> None:
    """A table or a head may have other rows: tokens were added, or the labels changed. No inner layer may."""
    old = draft.tensors[name]
    other_rows = len(old.shape) == len(new.shape) and old.shape[1:] == new.shape[1:] and layers.kin(name) == name
    if other_rows and len(new.shape) == 1:  # only the bias of such a head
        weight = draft.tensors.get(f"{module_of(name)}.weight")
        other_rows = weight is not None and len(weight.shape) > 1
    if old.shape != new.shape and not other_rows:
        raise another_base(draft.adapter, f"its {name} has shape {new.shape}, and this model's has {old.shape}")
    _require_float(name, old, new)


def _require_float(name: str, weight: Tensor, *parts: Tensor) -> None:
    if isinstance(weight, Rounded) or (is_float(parts[0].dtype) and not is_float(weight.dtype)):
        raise PortamentoError(
            f"{name} is quantised, so an adapter can't be merged into it",
            "Give the model from before it was quantised.",
        )
    if is_float(weight.dtype) and (wrong := [part.dtype.name for part in parts if not is_float(part.dtype)]):
        raise PortamentoError(f"the adapter has {some(wrong, 1)} values for {name}", "Save it in floating point.")


def _merge_tokens(draft: _Draft) -> None:
    adapter = draft.adapter
    modules = [module for module, factors in adapter.factors.items() if TOKENS in factors]
    if adapter.config.trainable_token_indices and not modules:
        raise PortamentoError(
            f"{adapter.path} lacks the tokens of its trainable_token_indices",
            "Are the config and the tensors from the same save?",
        )
    names = {placing.weight_of(adapter, draft.placement.in_base(one), draft.tensors): one for one in modules}
    for name, module in names.items():
        values = adapter.factors[module][TOKENS]
        indices = layers.token_indices(adapter, module, draft.tensors[name])
        _require_float(name, draft.tensors[name], values)
        # PEFT has an output layer follow the embedding's tokens, and not the other way round.
        followers = [other for group in draft.ties if group[0] == name for other in group if other not in names]
        for one in (name, *followers):
            tensor = update.with_rows(draft.tensors[one], indices, values, one)
            draft.set(one, tensor, f"{len(indices)} trained tokens put in", module if one == name else "")


def _merge_factors(draft: _Draft) -> list[str]:
    adapter = draft.adapter
    modules = [module for module, factors in adapter.factors.items() if TOKENS not in factors]
    names = {module: placing.weight_of(adapter, draft.placement.in_base(module), draft.tensors) for module in modules}
    chosen, notes = placing.check_targets(adapter, draft.placement, draft.tensors)
    changes = {
        module: layers.low_rank(adapter, module, chosen[adapter.owners[module]], name, draft.tensors)
        for module, name in names.items()
    }
    layers.refuse_attention_among_transposed(adapter, changes)
    for module, name in names.items():
        factors, change = adapter.factors[module], changes[module]
        _require_float(name, draft.tensors[name], *factors.values())
        draft.set(name, update.merged(draft.tensors[name], change, name), layers.described(adapter, change), module)
        if shift := factors.get("lora_B.bias"):
            bias = name.removesuffix("weight") + "bias"
            if bias not in draft.tensors:
                raise PortamentoError(
                    f"the adapter adds a bias (lora_bias) to {module}, which has none to hold it",
                    "PEFT can't merge it either. Train the adapter without lora_bias, or without this layer.",
                )
            draft.set(bias, update.shifted(draft.tensors[bias], shift, change.scale, bias), "lora_bias merged")
    return notes
