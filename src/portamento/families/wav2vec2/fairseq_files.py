"""The settings and the dictionary inside a fairseq checkpoint, wherever its age puts them."""

import ast
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.wav2vec2.keys import classify
from portamento.families.wav2vec2.stored import StoredSettings, unsupported
from portamento.formats.text import read_settings
from portamento.model import LoadOptions, Stated
from portamento.model.model import Use
from portamento.speech.vocabularies import from_tokens, read_tokens
from portamento.tensors import Checkpoint

_NAMES = {
    "heads": "encoder_attention_heads",
    "norm_first": "layer_norm_first",
    "activation": "activation_fn",
    "max_distance": "max_distance",
    "width": "encoder_embed_dim",
    "layers": "encoder_layers",
}
# A fine-tuned model keeps the network's own settings under w2v_args. Earlier places win.
_MODEL = (
    "cfg.model.w2v_args.model",
    "cfg.model.w2v_args",
    "args.w2v_args",
    "cfg.model",
    "cfg",
    "args",
    "model",
    "",
)
_TASK = ("cfg.task", "cfg", "args", "cfg.model", "cfg.model.w2v_args.task", "task", "")
_CRITERION = ("cfg.criterion", "args", "criterion")
_MOST_CONVS = 64

_MODELS = ("wav2vec2", "wav2vec_ctc", "hubert", "hubert_ctc", "wavlm")
# Each key's plain value, and what any other stands for.
_REFUSED = {
    "crop_seq_to_multiple": (1, "frames cropped to a multiple"),
    "quantize_input": (False, "quantised input features"),
    "pos_conv_depth": (1, "a stack of positional convs"),
    "conv_pos_batch_norm": (False, "batch norm in the positional conv"),
    "autoregressive": (False, "an attention decoder"),
}
_SHOWN_BY_TENSORS = (
    "extractor_mode",
    "encoder_ffn_embed_dim",
    "conv_bias",
    "conv_pos",
    "conv_pos_groups",
    "relative_position_embedding",
    "num_buckets",
    "gru_rel_pos",
)
_READ = (
    *_NAMES.values(),
    *_REFUSED,
    *_SHOWN_BY_TENSORS,
    *("layer_type", "conv_feature_layers", "blank_weight", "blank_mode", "normalize", "sample_rate", "labels"),
)
_KINDS_OF_TEXT = ("letter", "sentencepiece", "none")
_PHONEME_LABELS = ("phn", "phnc")


def _at(settings: Any, path: str) -> dict[str, Any]:
    for key in filter(None, path.split(".")):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def _merged(settings: dict[str, Any], places: tuple[str, ...]) -> dict[str, Any]:
    """Without what is unset, or is an omegaconf reference to another place."""
    found = (item for place in reversed(places) for item in _at(settings, place).items())
    return {key: value for key, value in found if value is not None and not str(value).startswith(("${", "???"))}


def _conv_layers(node: ast.expr) -> list[tuple[int, ...]]:
    """fairseq evaluates text such as `[(512,10,5)] + [(512,3,2)] * 4`. We only read it."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _conv_layers(node.left) + _conv_layers(node.right)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        layers, times = (node.right, node.left) if isinstance(node.left, ast.Constant) else (node.left, node.right)
        return (_conv_layers(layers) * min(int(ast.literal_eval(times)), _MOST_CONVS))[:_MOST_CONVS]
    return [(int(width), int(kernel), int(stride)) for width, kernel, stride in ast.literal_eval(node)]


def read(checkpoint: Checkpoint, load_options: LoadOptions, labels: int) -> StoredSettings:
    given = load_options.config and not (load_options.gaps_only and _merged(checkpoint.settings, _MODEL[:-1]))
    settings = read_settings(load_options.config) if load_options.config and given else checkpoint.settings
    model, stored = _merged(settings, _MODEL), StoredSettings()
    if str(model.get("layer_type", "transformer")) not in ("transformer", "trf_adp"):
        raise unsupported(f"{model['layer_type']} layers (layer_type)")
    # What no shape shows still holds where --config is silent about it.
    in_force = _merged(checkpoint.settings, _MODEL) | model
    for key, (plain, what) in _REFUSED.items():
        if in_force.get(key, plain) != plain:
            raise unsupported(f"{what} ({key} = {in_force[key]})")
    task = _merged(settings, _TASK)
    stored.take(model, _NAMES)
    stored.take(in_force, {"blank_weight": "blank_weight", "blank_mode": "blank_mode"})
    stored.take(task, {"normalize": "normalize", "sample_rate": "sample_rate"})
    stored.stated = _stated(checkpoint.path.name, checkpoint.settings, _MODEL[:-2])
    if load_options.config and given:
        stored.stated += _stated(load_options.config.name, settings, _MODEL)
        stored.files.append(load_options.config)
    stored.values["layer_norm_eps"] = 1e-5
    kind = f"{model.get('_name')} {model.get('arch')}"
    if "hubert" in kind or any(name.endswith("label_embs_concat") for name in checkpoint):
        stored.values["architecture"] = "hubert"
    if convs := model.get("conv_feature_layers"):
        try:
            stored.values["strides"] = [layer[2] for layer in _conv_layers(ast.parse(str(convs), mode="eval").body)]
        except (ValueError, SyntaxError, TypeError, RecursionError) as error:
            raise PortamentoError(
                f"the stored conv_feature_layers is not a list of (width, kernel, stride): {str(convs)[:80]}",
                "It is read, never run. Give the settings as plain lists with --config FILE.",
            ) from error
    symbols = _at(checkpoint.settings, "task_state.target_dictionary").get("symbols")
    units = task.get("labels") or "ltr"
    units = units[0] if isinstance(units, list) else units  # HuBERT's task has a list
    joining = _merged(settings, _CRITERION).get("post_process")
    stored.values["spaced"] = joining == "none" or units in _PHONEME_LABELS
    beside = checkpoint.path.with_name(f"dict.{units}.txt".replace("/", ""))
    if labels and isinstance(symbols, list) and len(symbols) == labels:
        stored.vocabulary = from_tokens(list(map(str, symbols)))
        stored.stated.append(Stated(checkpoint.path.name, "task_state.target_dictionary", symbols, "read"))
        stored.files += [beside] if _lists(beside, symbols) else []
    elif labels and beside.is_file() and (not load_options.vocab or load_options.gaps_only):
        stored.vocabulary = from_tokens(read_tokens(beside, labels))
        stored.files.append(beside)
    return stored


def _lists(path: Path, symbols: list[str]) -> bool:
    try:
        return read_tokens(path, len(symbols)) == symbols
    except PortamentoError:
        return False


def _stated(file: str, settings: dict[str, Any], model_places: tuple[str, ...]) -> list[Stated]:
    """Every setting of the model and of its task. The trainer's own sections change nothing, and are left whole."""
    stated = []
    for place in dict.fromkeys((*model_places, "cfg.task", "cfg.model.w2v_args.task")):
        own = {key: value for key, value in _merged(settings, (place,)).items() if not isinstance(value, dict)}
        names = [key for key in ("_name", "arch") if own.get(key) in _MODELS or place.endswith("task")]
        joining = ["post_process"] if own.get("post_process") in _KINDS_OF_TEXT else []
        groups = ("fairseq model", "fairseq task", "fairseq trainer")
        stated += classify(file, own, (*_READ, *names, *joining), groups, under=f"{place}." if place else "")
    if joining_rule := _merged(settings, ("cfg.criterion",)).get("post_process"):
        use: Use = "read" if joining_rule in _KINDS_OF_TEXT else "unknown"
        stated.append(Stated(file, "cfg.criterion.post_process", joining_rule, use))
    return stated
