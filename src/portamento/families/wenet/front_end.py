"""The features that a config calls for, wherever its era and its library keep them."""

from collections.abc import Iterator
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.wenet import options
from portamento.families.wenet.options import part, section, unsupported
from portamento.families.wenet.preprocess import Preprocess, as_fbank_conf
from portamento.model import FrontEnd

_USUAL_MELS = 80


def _stated(settings: dict[str, Any], preprocess: Preprocess | None) -> tuple[dict[str, Any], Any]:
    """`fbank_conf` and `resample_conf`. PaddleSpeech reads nothing but its preprocessing, so that comes first."""
    if preprocess and preprocess.fbank:
        return as_fbank_conf(preprocess.fbank), {"resample_rate": preprocess.fbank.fs}
    dataset, older = part(settings, "dataset_conf"), part(settings, "collate_conf", "feature_extraction_conf")
    kind = dataset.get("feats_type", older.get("feature_type", settings.get("spectrum_type", "fbank")))
    if kind != "fbank" or older.get("using_pitch"):
        raise unsupported("pitch features" if kind == "fbank" else f"{kind} features")
    fbank = {"num_mel_bins" if key == "mel_bins" else key: value for key, value in older.items()}
    fbank = {key: value for key, value in fbank.items() if key not in ("feature_type", "using_pitch")}
    names = {"window_ms": "frame_length", "stride_ms": "frame_shift"}
    fbank |= {names[key]: settings[key] for key in names if key in settings}
    rate = settings.get("resample_rate", settings.get("target_sample_rate"))
    return dataset.get("fbank_conf") or fbank, dataset.get("resample_conf") or (rate and {"resample_rate": rate})


def stated_mels(settings: dict[str, Any], preprocess: Preprocess | None) -> Any:
    values, _ = _stated(settings, preprocess)
    return part(values).get("num_mel_bins", _USUAL_MELS)


def front_end_of(settings: dict[str, Any], preprocess: Preprocess | None, mels: int) -> FrontEnd:
    values, resampling = _stated(settings, preprocess)
    fbank = section(options.Fbank, values, "fbank_conf")
    if "num_mel_bins" in values and fbank.num_mel_bins != mels:
        raise PortamentoError(f"the config has {fbank.num_mel_bins} mel bins, and an input_dim of {mels}", "Mend one.")
    rate = section(options.Resample, resampling, "resample_conf").resample_rate
    return FrontEnd(
        rate, fbank={"num_mel_bins": mels, "frame_length": fbank.frame_length, "frame_shift": fbank.frame_shift}
    )


def front_end_notes(settings: dict[str, Any], preprocess: Preprocess | None, front_end: FrontEnd) -> Iterator[str]:
    described = (preprocess and preprocess.fbank) or part(settings, "dataset_conf", "fbank_conf")
    if not described and not (
        part(settings, "collate_conf", "feature_extraction_conf") and settings.get("raw_wav", True)
    ):
        yield (
            f"The config doesn't say how its features were made. They are taken to be Kaldi's filter banks at "
            f"{front_end.sample_rate} Hz, with no pitch and no CMVN beyond the model's own."
        )
    if channel := part(settings, "dataset_conf", "singal_channel_conf").get("channel"):  # WeNet's spelling
        yield f"WeNet hears only channel {channel} of a recording, by singal_channel_conf. Portamento mixes them all."
