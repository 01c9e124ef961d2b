"""A source with its adapter merged: the tensors, and the config and files that have to follow them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from portamento.errors import PortamentoError, some
from portamento.families.companions import optional_settings
from portamento.families.family import Family
from portamento.model import LoadOptions
from portamento.recipes.ledger import Plan
from portamento.recipes.peft.adapter import Adapter, from_whole_state, is_whole_state
from portamento.recipes.peft.config import CONFIG, MERGE_WITH_PEFT, read_config
from portamento.recipes.peft.heads import replaces_the_head, trained_class, without_old_head
from portamento.recipes.peft.layers import kin
from portamento.recipes.peft.merging import Merge, merge
from portamento.recipes.peft.placing import Placement, module_of, place
from portamento.sources import overlay
from portamento.sources.adapter_files import AdapterFiles, base_notes, find_adapter
from portamento.sources.overlay import MODEL_CONFIG
from portamento.sources.source import CLASS, Adapted, Source
from portamento.tensors import Checkpoint

AnySource = TypeVar("AnySource", bound=Source)

_GRAPHS = ("onnx", "tflite", "coreml")
_VOCABULARY_LAYERS = ("embed_tokens", "wte", "word_embeddings", "shared", "lm_head", "proj_out")


def own_adapter(source: Source) -> AdapterFiles | None:
    """For a whole PEFT state dict, the config beside it."""
    beside = source.whole.path.with_name(CONFIG)
    return find_adapter(beside) if beside.is_file() and is_whole_state(source.plan.tensors) else None


def no_place_for_adapter(what: object) -> PortamentoError:
    return PortamentoError(
        f"--adapter can't be merged into {what}, which is run as it is",
        "Give the checkpoint that the adapter was trained on, or convert this one --to transformers first.",
        "In verify and evaluate the adapter is for the first model, and the others are its ports.",
    )


def is_graph(checkpoint: Checkpoint) -> bool:
    return checkpoint.format in _GRAPHS


def with_adapter(source: AnySource, files: AdapterFiles | None, load_options: LoadOptions) -> AnySource:
    if files is None or source.whole.format == CLASS:  # a class gets its adapter as it is built
        return source
    if is_graph(source.whole):
        raise no_place_for_adapter(source.whole.path)
    adapter, plan = _adapter_and_base(source, files)
    family = replace(source, plan=plan).family(load_options)
    if family and not family.runs_from_tensors(replace(source.whole, tensors=plan.tensors)):
        raise no_place_for_adapter(source.whole.path)
    config_path, settings = _model_config(source, files, load_options)
    own = {name for names in adapter.stored_names.values() for name in names}
    placement = place(adapter, [name for name in plan.tensors if name not in own])
    if placement.of_adapter and not all(name.startswith(placement.of_adapter) for name in _touched(adapter)):
        # The base was saved without the head, whose class keeps the rest under this prefix.
        plan, placement = plan.then(_prefixed(plan, placement.of_adapter)), Placement()
        settings = _with_trained_class(settings, adapter)
    elif placement == Placement() and replaces_the_head(adapter, plan.tensors, settings):
        settings = _with_trained_class(settings, adapter)
        plan = plan.then(without_old_head(plan, adapter, settings["architectures"][0]))
    ties = _ties(family, replace(source.whole, tensors=plan.tensors), settings, adapter)
    merged = merge(plan.tensors, adapter, placement, ties)
    updated = _updated(settings, merged, adapter, ties, plan)
    notes = _notes(source, files, adapter, merged, settings) + _vocabulary_notes(files, settings, updated, load_options)
    return _with_files(replace(source, plan=plan.then(merged.plan)), files, adapter, config_path, updated, notes)


def _adapter_and_base(source: Source, files: AdapterFiles) -> tuple[Adapter, Plan]:
    if not is_whole_state(source.plan.tensors):
        return files.read(), source.plan
    config = read_config(files.config)
    adapter, split = from_whole_state(source.plan.tensors, source.whole.path, config, files.config)
    plan = source.plan.then(split)
    plan.notes = [note for note in plan.notes if "LoRA adapter, not merged" not in note]
    return adapter, plan


def _model_config(source: Source, files: AdapterFiles, load_options: LoadOptions) -> tuple[Path | None, dict[str, Any]]:
    """The config of a transformers model, if it has one. One that was saved with the adapter is the fine-tune's."""
    path = load_options.config or source.whole.path.with_name(MODEL_CONFIG)
    if path.suffix != ".json":
        return None, {}
    settings = optional_settings(path)
    tuned = {} if load_options.config else optional_settings(files.folder / MODEL_CONFIG)
    if "model_type" in tuned and tuned["model_type"] == settings.get("model_type", tuned["model_type"]):
        tuned.pop("quantization_config", None)  # of the base as it was loaded for training
        return files.folder / MODEL_CONFIG, tuned
    return (path, settings) if {"model_type", "architectures"} & set(settings) else (None, {})


def _touched(adapter: Adapter) -> list[str]:
    return [*adapter.factors, *map(module_of, (*adapter.copies, *adapter.originals))]


def _prefixed(plan: Plan, prefix: str) -> Plan:
    renamed = Plan()
    for name, tensor in plan.tensors.items():
        renamed.put((name,), {prefix + name: tensor})
    return renamed


def _with_trained_class(settings: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    trained = trained_class(adapter.config, settings)
    return settings | {"architectures": [trained]} if settings and trained else settings


def _ties(family: Family | None, base: Checkpoint, settings: dict[str, Any], adapter: Adapter) -> list[list[str]]:
    outer = [module for module in _touched(adapter) if kin(module) == module]
    if not outer or family is None:  # finding out may take a framework, and numbered layers are not tied
        return []
    ties = family.tied(base, settings)
    if ties is None and settings.get("tie_word_embeddings", True):
        raise PortamentoError(
            f"the adapter changes {some(outer, 2)}, and only the model's class knows whether that is tied to another",
            "Install its library: pip install 'portamento[torch]'",
        )
    return ties or []


def _updated(
    settings: dict[str, Any], merged: Merge, adapter: Adapter, ties: Sequence[Sequence[str]], base: Plan
) -> dict[str, Any]:
    """The model's config, for the merged tensors."""
    # Where more is tied, the same setting does more than part them: in T5 it also scales the logits.
    if merged.untied and (len(ties) > 1 or len(ties[0]) > 2):
        raise PortamentoError(
            f"the adapter makes {some(merged.untied[0])} differ, which this model's class has as one weight",
            "Train it with ensure_weight_tying=True, or without those layers.",
        )
    if not settings:
        return settings
    updated = dict(settings)
    if merged.untied:
        updated["tie_word_embeddings"] = False
    if merged.widened:
        updated |= {key: "float32" for key in ("dtype", "torch_dtype") if key in settings}
    if any(name not in base.tensors and not any(name in group for group in ties) for name in merged.resized):
        updated = _with_trained_class(updated, adapter)
    return updated | _sizes(settings, merged)


def _sizes(settings: Mapping[str, Any], merged: Merge) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    for name, rows in merged.resized.items():
        layer = module_of(name).rpartition(".")[2]
        if layer in _VOCABULARY_LAYERS and "vocab_size" in settings:
            if sizes.setdefault("vocab_size", rows) != rows:
                raise PortamentoError(f"the adapter's {some(merged.resized)} disagree on the tokens", MERGE_WITH_PEFT)
        elif layer in ("classifier", "score") and len(settings.get("id2label") or range(2)) != rows:
            labels = {str(index): f"LABEL_{index}" for index in range(rows)}
            sizes |= {"id2label": labels, "label2id": {label: int(index) for index, label in labels.items()}}
    return sizes


def _notes(
    source: Source, files: AdapterFiles, adapter: Adapter, merged: Merge, settings: Mapping[str, Any]
) -> list[str]:
    notes = [f"Merged the adapter in {adapter.path}, which changes {len(merged.changed):,} tensors.", *merged.notes]
    for group in merged.untied:
        notes.append(f"The adapter makes {' and '.join(group)} differ, so they are no longer tied.")
    if merged.resized:
        notes.append(f"The adapter adds or resizes {some(merged.resized)}.")
    if merged.widened:
        notes.append("The merged model is float32, since half precision would round much of the adapter away.")
    if not adapter.stored_names:
        path = source.whole.path.absolute()
        names = [str(path.parent), str(path.with_suffix("")), str(path), str(settings.get("_name_or_path"))]
        notes += base_notes(adapter.config, names)
    elif files.weights and not files.weights.samefile(adapter.path):
        notes.append(f"{adapter.path.name} holds its adapter's tensors, so {files.weights} isn't used.")
    return notes


def _vocabulary_notes(
    files: AdapterFiles, before: Mapping[str, Any], after: Mapping[str, Any], load_options: LoadOptions
) -> list[str]:
    old, new = before.get("vocab_size"), after.get("vocab_size")
    if old == new or load_options.vocab or overlay.has_vocabulary(files.folder):
        return []
    if isinstance(old, int) and isinstance(new, int) and new < old:
        raise PortamentoError(
            f"the adapter has {new:,} tokens where the base has {old:,}, and {files.folder} has no tokenizer for them",
            "If this is its base, save the tokenizer that it was trained with into that folder.",
        )
    return [f"The adapter has {new} tokens where the base has {old}, and its folder has no tokenizer to name them."]


def _with_files(
    source: AnySource,
    files: AdapterFiles,
    adapter: Adapter,
    config_path: Path | None,
    settings: dict[str, Any],
    notes: list[str],
) -> AnySource:
    whole = source.whole
    home = whole.path.absolute().parent
    own = overlay.files_in(home)
    beside = overlay.groups_over(overlay.files_in(config_path.parent), own) if config_path else {}
    chosen = {name: path for name, path in own.items() if name != CONFIG}
    if config_path:
        chosen = overlay.groups_over(chosen, beside)
    chosen = overlay.groups_over(chosen, overlay.files_in(files.folder))
    if taken := [name for name, path in chosen.items() if path.parent == files.folder != home]:
        notes.append(f"From the adapter's folder, in place of the base's: {some(taken, 8)}.")
    if CONFIG in own and not own[CONFIG].samefile(files.config):
        notes.append(f"The other adapter, beside {whole.path.name}, is not applied.")
    read = (files.config, *([] if adapter.stored_names else [adapter.path]))
    origins: dict[Path, Path] = {}
    rewritten = config_path is not None and (config_path.parent != home or settings != optional_settings(config_path))
    if rewritten or chosen != own:
        if config_path:
            chosen[MODEL_CONFIG] = config_path.absolute()
        folder = overlay.linked_folder(f"{home.name}+{files.folder.name}"[:200], chosen, settings or None)
        origins = {folder / name: path for name, path in chosen.items()}
        whole = replace(whole, path=folder / whole.path.name, files=(whole.path, *whole.files))
    adapted = Adapted(read, origins, bool(origins and settings), tuple(notes))
    if earlier := source.adapted:  # its language's adapter is in already
        adapted = Adapted(
            (*read, *earlier.files),
            {**earlier.origins, **{link: earlier.origins.get(path, path) for link, path in origins.items()}},
            replaces_config=True,
            notes=(*earlier.notes, *notes),
            language=earlier.language,
        )
    return replace(source, whole=replace(whole, files=(*whole.files, *read)), adapted=adapted)
