"""The settings and the dictionary inside a fairseq checkpoint, wherever its age puts them."""

import ast
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.wav2vec2.stored import Stored, unsupported
from portamento.formats.text import read_settings
from portamento.model import LoadOptions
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
_MOST_CONVS = 64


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


def read(checkpoint: Checkpoint, load_options: LoadOptions, labels: int) -> Stored:
    given = load_options.config and not (load_options.gaps_only and _merged(checkpoint.settings, _MODEL[:-1]))
    settings = read_settings(load_options.config) if load_options.config and given else checkpoint.settings
    model, stored = _merged(settings, _MODEL), Stored()
    if str(model.get("layer_type", "transformer")) not in ("transformer", "trf_adp"):
        raise unsupported(f"{model['layer_type']} layers (layer_type)")
    stored.take(model, _NAMES)
    stored.take(_merged(settings, _TASK), {"normalize": "normalize", "sample_rate": "sample_rate"})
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
    beside = checkpoint.path.with_name(f"dict.{_merged(settings, _TASK).get('labels', 'ltr')}.txt".replace("/", ""))
    if labels and isinstance(symbols, list) and len(symbols) == labels:
        stored.vocabulary = from_tokens(list(map(str, symbols)))
    elif labels and beside.is_file() and (not load_options.vocab or load_options.gaps_only):
        stored.vocabulary = from_tokens(read_tokens(beside, labels))
    return stored
