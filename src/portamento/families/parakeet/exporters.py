"""How a model is written: for NeMo, transformers or parakeet-mlx, or as graphs for a runtime."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from hashlib import md5
from pathlib import Path
from typing import Any

import numpy as np

from portamento.backends.onnx import require_onnx
from portamento.errors import PortamentoError
from portamento.families.library.exporters import companions_in, with_dtype_of
from portamento.families.parakeet import nemo_describe, transformers_config
from portamento.families.parakeet.choosing import chosen, learned
from portamento.families.parakeet.config import FILTERS, WINDOW, Config, Head
from portamento.families.parakeet.layouts import MLX, NEMO, TRANSFORMERS, recipe_for, second_biases
from portamento.families.parakeet.read import TOKENIZER_KEYS, nemo_tree
from portamento.families.parakeet.tokenizer import MODEL_FILE
from portamento.formats.nemo import writer
from portamento.formats.text import json_text, read_settings
from portamento.model import Model
from portamento.recipes.ledger import Plan
from portamento.recipes.precision import cast_weights, parse_dtype
from portamento.targets.folders import weight_file
from portamento.targets.graphs import CPU_OPTION
from portamento.targets.target import Bundle, Job, Target, WeightFile
from portamento.targets.usage import PRETRAINED
from portamento.tensors import Computed, Held, Tensor
from portamento.tensors.dtypes import FLOAT32

_HEAD_OPTION: dict[str, Any] = {"head": Head}


def _in_layout(plan: Plan, layout: str, config: Config, joint_has_dropout: bool = True) -> Plan:
    return plan.then(recipe_for(layout, config, joint_has_dropout).inverse().apply(plan.tensors))


def _kept_settings(model: Model, tree: Mapping[str, Any]) -> set[str]:
    return {one.key for one in model.stated if nemo_describe.value_at(tree, one.key) == one.value}


def _with_nemos_buffers(plan: Plan, config: Config) -> Plan:
    features = config.features
    tables = {WINDOW: features.window(), FILTERS: features.filters()[None]}
    for name, values in (tables | dict.fromkeys(config.counters(), np.array(0))).items():
        if name not in plan.tensors:
            plan.make(name, Held(values), "NeMo saves it, and it follows from the config")
    return plan


def _tokenizer_files(config: Config) -> tuple[dict[str, str], dict[str, bytes]]:
    """The config's section for the tokenizer, and its files, each behind a digest as NeMo names them."""
    tokenizer = config._tokenizer
    contents = tokenizer.model_bytes, tokenizer.word_piece_listing().encode(), tokenizer.scores_listing().encode()
    section, files = {}, {}
    for (key, name), data in zip(TOKENIZER_KEYS.items(), contents, strict=True):
        name = f"{md5(data, usedforsecurity=False).hexdigest()}_{name}"
        section[key], files[name] = f"nemo:{name}", data
    return section, files


def _plan_nemo(job: Job) -> Bundle:
    model, plan, reference = chosen(NEMO, job)
    if model.layout == MLX:
        raise PortamentoError(
            "NeMo needs a tokenizer, and an MLX model has none", "Convert the model that it came from."
        )
    config: Config = model.config
    tree = nemo_describe.describe(config, nemo_tree(model))
    has_dropout = bool(nemo_describe.value_at(tree, "joint.jointnet.dropout"))
    plan = _in_layout(_with_nemos_buffers(plan, config), NEMO, config, has_dropout)
    has_its_tokenizer = len(model.enclosed_files) == len(TOKENIZER_KEYS)
    enclosed = [name for name in model.checkpoint.enclosed if has_its_tokenizer or name not in model.enclosed_files]
    files = {name: model.checkpoint.enclosed[name]() for name in enclosed}
    if not has_its_tokenizer:
        tree["tokenizer"], made = _tokenizer_files(config)
        files |= made
    tree["tokenizer"] = {"dir": "tokenizer", "type": "bpe"} | tree.get("tokenizer", {})

    def write(path: Path) -> list[str]:
        writer.write(path, tree, plan.tensors, files)
        return []

    return Bundle(plan, [], kept={*enclosed, *_kept_settings(model, tree)}, check=reference, write=write)


def _plan_transformers(job: Job) -> Bundle:
    model, plan, reference = chosen(TRANSFORMERS, job)
    config: Config = model.config
    plan = _in_layout(learned(plan, keep_counters=True), TRANSFORMERS, config)
    bundle = Bundle(plan, [weight_file(TRANSFORMERS, plan.tensors, job)], check=reference)
    if model.layout == TRANSFORMERS:
        settings = {key: value for key, value in read_settings(model.files[0]).items() if key != "_name_or_path"}
        settings |= {"max_symbols_per_step": config.transducer.most_symbols} if config.transducer else {}
        bundle.copies = companions_in(model.checkpoint.path.parent)
        bundle.kept = _kept_settings(model, settings)
    else:
        settings = transformers_config.model_settings(config)
        bundle.texts = {name: json_text(one) for name, one in transformers_config.companions(config).items()}
        _add_tokenizer(bundle, config)
    bundle.texts[transformers_config.CONFIG] = json_text(with_dtype_of(plan.tensors, settings))
    return bundle


def _add_tokenizer(bundle: Bundle, config: Config) -> None:
    """No runtime needs it, but the way back to NeMo does."""
    if config._tokenizer.original:
        bundle.binaries[MODEL_FILE] = config._tokenizer.original


def _summed(first: Tensor, second: Tensor) -> Tensor:
    return Computed(first.shape, FLOAT32, lambda: first.read().astype(FLOAT32) + second.read().astype(FLOAT32))


def _with_one_bias(plan: Plan) -> Plan:
    seconds, later = second_biases(plan.tensors), Plan()
    for name, tensor in plan.tensors.items():
        if name in seconds:
            later.put((name, seconds[name]), {name: _summed(tensor, plan.tensors[seconds[name]])}, "summed")
        elif name not in seconds.values():
            later.put((name,), {name: tensor})
    return plan.then(later)


def _plan_mlx(job: Job) -> Bundle:
    model, plan, reference = chosen(MLX, job)
    config: Config = model.config
    plan = _in_layout(_with_one_bias(learned(plan)), MLX, config)
    if job.dtype:
        plan = plan.then(cast_weights(plan.tensors, parse_dtype(job.dtype)))
    plan.notes.append("parakeet-mlx rounds the weights to bfloat16, unless from_pretrained is given dtype=mx.float32.")
    tree = nemo_describe.describe(config, nemo_tree(model))
    tree.pop("tokenizer", None)
    if config.transducer:
        tree["decoder"]["prednet"].pop("rnn_hidden_size", None)  # NeMo's -1 would be taken for a size
    weights = WeightFile("model.safetensors", "safetensors", plan.tensors)
    bundle = Bundle(plan, [weights], {"config.json": json_text(tree)}, kept=_kept_settings(model, tree))
    _add_tokenizer(bundle, config)
    return replace(bundle, check=reference)


def _plan_graphs(target: str, job: Job) -> Bundle:
    require_onnx(f"--to {target}")
    from portamento.families.parakeet.onnx.export import plan

    return plan(target, job)


EXPORTERS: tuple[Target, ...] = (
    Target(TRANSFORMERS, _plan_transformers, _HEAD_OPTION, shards=True, usage=PRETRAINED),
    Target(
        NEMO, _plan_nemo, _HEAD_OPTION, one_file=True, usage="nemo.collections.asr.models.ASRModel.restore_from({port})"
    ),
    Target(
        MLX, _plan_mlx, _HEAD_OPTION, runtime=True, usage="parakeet_mlx.from_pretrained({port}, dtype=mlx.core.float32)"
    ),
    *(
        Target(name, partial(_plan_graphs, name), _HEAD_OPTION | CPU_OPTION, runtime=True, schemes=("int8",))
        for name in ("onnx", "sherpa-onnx")
    ),
)
