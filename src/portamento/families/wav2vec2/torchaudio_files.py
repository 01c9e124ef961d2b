"""`torchaudio.json`: what a torchaudio state dict doesn't record, including its factory's arguments."""

from dataclasses import asdict, replace
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.wav2vec2.config import Config
from portamento.families.wav2vec2.keys import classify
from portamento.families.wav2vec2.stored import StoredSettings
from portamento.formats.text import read_settings
from portamento.model import LoadOptions, Model, Vocabulary
from portamento.model.facts import typed
from portamento.model.vocabulary import TextStyle
from portamento.tensors import Checkpoint

FILE = "torchaudio.json"

_NAMES = {
    "conv_bias": "extractor_conv_bias",
    "width": "encoder_embed_dim",
    "position_kernel": "encoder_pos_conv_kernel",
    "position_groups": "encoder_pos_conv_groups",
    "layers": "encoder_num_layers",
    "heads": "encoder_num_heads",
    "feed_forward": "encoder_ff_interm_features",
    "norm_first": "encoder_layer_norm_first",
}
_WAVLM_NAMES = {"buckets": "encoder_num_buckets", "max_distance": "encoder_max_distance"}
_DROPOUTS = ("projection_dropout", "attention_dropout", "ff_interm_dropout", "dropout", "layer_drop")
_READ = (
    *(_NAMES | _WAVLM_NAMES).values(),
    *("extractor_mode", "extractor_conv_layer_config", "aux_num_out"),
    *("factory", "architecture", "head", "sample_rate", "normalize_waveform"),
    *("labels", "blank", "word_delimiter", "lower_case", "text_style"),
)


def read(checkpoint: Checkpoint, load_options: LoadOptions, labels: int) -> StoredSettings:
    stored = StoredSettings({"layer_norm_eps": 1e-5})
    own = checkpoint.path.with_name(FILE)
    path = own if own.is_file() and (load_options.gaps_only or not load_options.config) else load_options.config
    if path is None:
        return stored
    settings = read_settings(path)
    arguments = typed(settings.get("arguments", settings), dict[str, Any], f"arguments in {path}")
    if not set(arguments) & set(_NAMES.values()) and not load_options.gaps_only:
        raise PortamentoError(
            f"{path} has none of the arguments of torchaudio's wav2vec2_model, and the checkpoint is torchaudio's",
            "Give those arguments as JSON, or state single settings with --set.",
        )
    stored.take(arguments, _NAMES | _WAVLM_NAMES)
    stored.files.append(path)
    nested = "arguments" in settings
    outer = {key: value for key, value in settings.items() if key != "arguments"}
    stored.stated = classify(path.name, outer, _READ, ("torchaudio",))
    stored.stated += classify(path.name, arguments, _READ, ("torchaudio",), under="arguments.") if nested else []
    stored.take(
        settings,
        {"normalize": "normalize_waveform"} | {k: k for k in ("sample_rate", "architecture", "head")},
    )
    if convs := arguments.get("extractor_conv_layer_config"):
        layers = typed(convs, list[tuple[int, int, int]], f"extractor_conv_layer_config in {path}")
        stored.values["strides"] = [stride for _, _, stride in layers]
    if labels and settings.get("labels"):
        tokens = tuple(typed(settings["labels"], list[str], f"labels in {path}"))
        blank = typed(settings.get("blank", 0), int, f"blank in {path}")
        vocabulary = Vocabulary(tokens, blank, settings.get("word_delimiter", "|"))
        style = typed(settings.get("text_style", {}), TextStyle, f"text_style in {path}")
        stored.vocabulary = replace(vocabulary, lower_case=bool(settings.get("lower_case")), style=style)
    return stored


def limits(config: Config) -> list[str]:
    """What torchaudio's model can't be told."""
    beyond = {
        f"the activation {config.activation}": config.activation != "gelu",
        f"the conv activation {config.conv_activation}": config.conv_activation != "gelu",
        f"a layer norm epsilon of {config.layer_norm_eps:g}": config.layer_norm_eps != 1e-5,
        "a projection without its layer norm": not config.projection_norm,
    }
    return [what for what, used in beyond.items() if used]


def factory(config: Config) -> tuple[str, dict[str, Any]]:
    """The function in `torchaudio.models` that builds the model, and its arguments."""
    wavlm = config.architecture == "wavlm"
    return "wavlm_model" if wavlm else "wav2vec2_model", {
        "extractor_mode": f"{config.extractor_norm}_norm",
        "extractor_conv_layer_config": list(zip(config.conv_widths, config.kernels, config.strides, strict=True)),
        **{key: getattr(config, field) for field, key in (_NAMES | (_WAVLM_NAMES if wavlm else {})).items()},
        **{f"encoder_{name}": 0.0 for name in _DROPOUTS},
        "aux_num_out": config.labels or None,
    }


def describe(model: Model) -> dict[str, Any]:
    name, arguments = factory(model.config)
    settings = {
        "factory": name,
        "arguments": arguments,
        "architecture": model.config.architecture,
        "head": model.config.head,
        "sample_rate": model.audio.sample_rate,
        "normalize_waveform": model.audio.normalize,
    }
    if words := model.vocabulary:
        settings |= {"labels": words.tokens, "blank": words.blank}
        settings |= {"word_delimiter": words.delimiter, "lower_case": words.lower_case}
        settings |= {"text_style": asdict(words.style)} if words.style != TextStyle() else {}
    return settings
