"""Write NeMo's config. Every setting that changes a result is spelled out, since parakeet-mlx has other defaults."""

from collections.abc import Mapping
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.parakeet.config import Config, TransducerHead
from portamento.families.parakeet.nemo_config import CLASSES

Tree = dict[str, Any]

_MODULES = "nemo.collections.asr.modules"
_OF_THE_HEADS = ("decoder", "joint", "aux_ctc", "decoding", "loss", "model_defaults")
_NEEDED: Tree = {
    "preprocessor": {"dither": 1e-5, "pad_to": 0},
    "encoder": {"pos_emb_max_len": 5000},
    "decoding": {"strategy": "greedy_batch", "greedy": {}},
    "validation_ds": {"manifest_filepath": None},
}
"""Keys that change no result, and that a reader asks for."""


def _seconds(samples: int, rate: int) -> float:
    """Readers round down, so a float that falls just short would lose a sample."""
    return samples / rate if int(samples / rate * rate) == samples else (samples + 0.5) / rate


def _preprocessor(config: Config) -> Tree:
    features, rate = config.features, config.features.sample_rate
    return {
        "_target_": f"{_MODULES}.AudioToMelSpectrogramPreprocessor",
        "sample_rate": rate,
        "features": features.mels,
        "window": "hann",
        "window_size": _seconds(features.window_samples, rate),
        "window_stride": _seconds(features.hop_samples, rate),
        "n_window_size": None,
        "n_window_stride": None,
        "n_fft": features.fft_samples,
        "preemph": features.preemphasis or None,
        "lowfreq": features.low_hz,
        "highfreq": None if features.high_hz == rate / 2 else features.high_hz,
        "log_zero_guard_value": features.log_guard,
        "normalize": "per_feature" if features.normalised else "NA",
    }


def _encoder(config: Config) -> Tree:
    encoder = config.encoder
    if encoder.hidden % encoder.width:
        raise PortamentoError(
            f"NeMo's config can't hold a feed-forward of {encoder.hidden} in a width of {encoder.width}",
            "It has only whole multiples. Use --to onnx.",
        )
    return {
        "_target_": f"{_MODULES}.ConformerEncoder",
        "feat_in": config.features.mels,
        "n_layers": encoder.layers,
        "d_model": encoder.width,
        "n_heads": encoder.heads,
        "ff_expansion_factor": encoder.hidden // encoder.width,
        "self_attention_model": "rel_pos",
        "att_context_size": [-1, -1],
        "subsampling": encoder.subsampling,
        "subsampling_factor": encoder.factor,
        "subsampling_conv_channels": encoder.channels,
        "conv_kernel_size": encoder.kernel,
        "conv_norm_type": encoder.conv_norm,
        "xscaling": encoder.scales_input,
        "use_bias": encoder.biases,
    }


def _ctc(config: Config) -> Tree:
    return {
        "_target_": f"{_MODULES}.ConvASRDecoder",
        "feat_in": config.encoder.width,
        "num_classes": config.pieces,
        "vocabulary": list(config._tokenizer.model.texts),
    }


def _transducer(config: Config, head: TransducerHead) -> Tree:
    pieces, width = list(config._tokenizer.model.texts), config.encoder.width
    joint = {"joint_hidden": head.joint_width, "encoder_hidden": width, "pred_hidden": head.width}
    tree: Tree = {
        "labels": pieces,
        "model_defaults": {"enc_hidden": width, "pred_hidden": head.width, "joint_hidden": head.joint_width},
        "decoder": {
            "_target_": f"{_MODULES}.RNNTDecoder",
            "blank_as_pad": True,
            "vocab_size": config.pieces,
            "prednet": {"pred_hidden": head.width, "pred_rnn_layers": head.layers},
        },
        "joint": {
            "_target_": f"{_MODULES}.RNNTJoint",
            "num_classes": config.pieces,
            "num_extra_outputs": len(head.durations),
            "vocabulary": list(pieces),
            "jointnet": joint | {"activation": head.activation},
        },
        "decoding": {"greedy": {"max_symbols": head.most_symbols}},
    }
    if head.durations:
        tree["model_defaults"] |= {"tdt_durations": list(head.durations), "num_tdt_durations": len(head.durations)}
        tree["decoding"] |= {"model_type": "tdt", "durations": list(head.durations)}
        tree["loss"] = {"loss_name": "tdt", "tdt_kwargs": {"durations": list(head.durations)}}
    return tree


def _merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> Tree:
    tree = dict(under)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(tree.get(key), dict)
        tree[key] = _merged(tree[key], value) if both else value
    return tree


def describe(config: Config, source: Mapping[str, Any]) -> Tree:
    """`source` is the config that the model was read from, if that was NeMo's. What else it says is kept."""
    tree: Tree = {
        "target": f"nemo.collections.asr.models.{CLASSES[config.heads]}",
        "sample_rate": config.features.sample_rate,
        "preprocessor": _preprocessor(config),
        "encoder": _encoder(config),
    }
    kept = dict(source)
    if config.transducer is None:
        tree["decoder"] = _ctc(config)
        if "joint" in source:
            kept = {key: value for key, value in source.items() if key not in _OF_THE_HEADS}
    else:
        tree |= _transducer(config, config.transducer)
        if config.ctc:
            tree["aux_ctc"] = {"decoder": _ctc(config)}
        else:
            kept.pop("aux_ctc", None)
    missing = {name: _merged(keys, kept.get(name) or {}) for name, keys in _NEEDED.items()}
    return _merged(kept | missing, tree)


def value_at(tree: Any, key: str) -> Any:
    """By a dotted key. None if it isn't there."""
    for part in key.split("."):
        tree = tree.get(part) if isinstance(tree, dict) else None
    return tree
