"""Merge an adapter into a model that is already built: the user's class, or a live object."""

from portamento.backends.saved import fill, saved_by
from portamento.backends.tree import ModuleTree
from portamento.errors import PortamentoError, some
from portamento.recipes.adapters import lora_names
from portamento.recipes.peft.merging import merge
from portamento.recipes.peft.placing import place
from portamento.sources.adapter_files import AdapterFiles


def merge_into(runner: ModuleTree, files: AdapterFiles, owner: str) -> list[str]:
    """Changes the model's own tensors. Gives notes."""
    paths, own = saved_by(runner).paths, runner.as_saved()
    if lora_names(paths):
        raise PortamentoError(f"{owner} has LoRA layers of its own", "Give the base model, or leave --adapter out.")
    base = {name: own[path] for name, path in paths.items()}
    groups: dict[str, list[str]] = {}
    for name, path in paths.items():
        groups.setdefault(path, []).append(name)
    adapter = files.read()
    merged = merge(base, adapter, place(adapter, base), [names for names in groups.values() if len(names) > 1])
    if merged.untied:
        raise PortamentoError(
            f"the adapter makes {some(merged.untied[0])} differ, and {owner} has them as one weight",
            "Build the model with them untied, or give its folder instead.",
        )
    if merged.resized:
        raise PortamentoError(
            f"the adapter adds or resizes {some(merged.resized)}, which {owner} has no room for",
            "Build the model as it was built for training, or give its folder instead.",
        )
    if halves := [
        name for name in merged.changed if base[name].dtype.itemsize < merged.plan.tensors[name].dtype.itemsize
    ]:
        raise PortamentoError(
            f"{owner} has {halves[0]} in {base[halves[0]].dtype.name}, which would round much of the adapter away",
            "Build the model in float32.",
        )
    fill(runner, {paths[name]: merged.plan.tensors[name] for name in merged.changed})
    return [f"Merged the adapter in {adapter.path}, which changes {len(merged.changed):,} tensors.", *merged.notes]
