"""What each target can't hold, and why."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from portamento.errors import PortamentoError
from portamento.families.parakeet.config import EMBEDDING, Config
from portamento.speech.nemo_mel import NemoMel
from portamento.tensors import Tensors

_ONNX_ASR_MELS = (80, 128)


def _other_features(features: NemoMel, fixed: NemoMel, consumer: str) -> Iterator[str]:
    """`fixed` are those that the consumer would compute for this model."""
    own = asdict(features)
    for key, value in asdict(fixed).items():
        if own[key] != value:
            yield f"its features have {key} {own[key]:g}, and those of {consumer} always have {value:g}"


def _over_all_frequencies(features: NemoMel) -> NemoMel:
    return replace(features, low_hz=0.0, high_hz=features.sample_rate / 2, log_guard=2**-24, normalised=True)


def _only_fast_conformers(config: Config, consumer: str) -> Iterator[str]:
    if config.encoder.subsampling != "dw_striding":
        yield f"its subsampling is {config.encoder.subsampling}, and {consumer} has only dw_striding"
    if config.encoder.conv_norm != "batch_norm":
        yield f"its conv modules have a {config.encoder.conv_norm}, and {consumer} has only batch_norm"


def _durations(config: Config, consumer: str) -> Iterator[str]:
    if config.transducer and not config.transducer.durations_are_indices:
        durations = list(config.transducer.durations)
        yield f"its durations are {durations}, and {consumer} takes a duration's index for its value"


def _of_transformers(config: Config) -> Iterator[str]:
    features, head = config.features, config.transducer
    yield from _only_fast_conformers(config, "transformers")
    yield from _durations(config, "transformers")
    yield from _other_features(features, _over_all_frequencies(features), "transformers")
    if features.mels % config.encoder.factor:
        yield f"transformers' subsampling needs a multiple of {config.encoder.factor} mels, and it has {features.mels}"
    if head and head.width != head.joint_width:
        yield f"its LSTM is {head.width} wide and its joint {head.joint_width}, and transformers has one width for both"


def _of_onnx_asr(config: Config) -> Iterator[str]:
    mels = config.features.mels
    yield from _durations(config, "onnx-asr")
    if mels not in _ONNX_ASR_MELS:
        yield f"it takes {mels} mels, and onnx-asr computes only 80 or 128"
    yield from _other_features(config.features, NemoMel(mels), "onnx-asr")


def _of_sherpa(config: Config) -> Iterator[str]:
    features = config.features
    yield from _durations(config, "sherpa-onnx")
    yield from _other_features(features, NemoMel(features.mels, normalised=features.normalised), "sherpa-onnx")


def _of_mlx(config: Config) -> Iterator[str]:
    yield from _only_fast_conformers(config, "parakeet-mlx")
    yield from _other_features(config.features, _over_all_frequencies(config.features), "parakeet-mlx")


_LIMITS = {"transformers": _of_transformers, "onnx": _of_onnx_asr, "sherpa-onnx": _of_sherpa, "mlx": _of_mlx}


def starts_from_zeros(config: Config, tensors: Tensors) -> bool:
    """Some decoders start a text with the blank's embedding, and some with zeros. NeMo's training keeps them equal."""
    return config.transducer is None or not tensors[f"{EMBEDDING}.weight"].read()[config.pieces].any()


def obstacles(target: str, config: Config) -> list[str]:
    found = list(_LIMITS[target](config)) if target in _LIMITS else []
    if target != "transformers" and config._tokenizer.blank != config.pieces:
        found.append(f"its blank is label {config._tokenizer.blank}, and NeMo's is always the last")
    return found


def refuse_obstacles(target: str, config: Config, tensors: Tensors) -> None:
    found = obstacles(target, config)
    if target == "mlx" and not starts_from_zeros(config, tensors):
        found.append("the embedding of its blank is not zero, and parakeet-mlx starts every text from zeros")
    if not found:
        return
    able = [name for name in ("nemo", *_LIMITS) if name != target and not obstacles(name, config)]
    raise PortamentoError(
        f"--to {target} can't hold this model: {'; '.join(found)}",
        f"These can: {', '.join(able)}." if able else "Convert its weights alone, with --to safetensors.",
    )
