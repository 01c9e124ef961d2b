"""`dataset_conf` as today's WeNet needs it, from a config of any era."""

from typing import Any

from portamento.families.wenet.config import Config
from portamento.families.wenet.options import part
from portamento.model import FrontEnd

_NEEDED: dict[str, dict[str, Any]] = {
    "filter_conf": {},
    "batch_conf": {"batch_type": "static", "batch_size": 16},
    "shuffle_conf": {"shuffle_size": 1500},
    "sort_conf": {"sort_size": 500},
}
"""WeNet's scripts index these sections, with no default."""
_GROUPED = {
    "filter_conf": ("max_length", "min_length", "token_max_length", "token_min_length"),
    "batch_conf": ("batch_type", "batch_size", "max_frames_in_batch"),
}
"""Keys that stood directly in `dataset_conf` in 2021."""
_FROM_COLLATE = ("speed_perturb", "spec_aug", "spec_aug_conf", "spec_sub", "spec_sub_conf")
_GONE = "warp_for_time"  # of `spec_aug_conf`


def dither_of(config: Config) -> Any:
    """It applies in training only."""
    if config._preprocess and config._preprocess.fbank:
        return float(config._preprocess.fbank.dither)
    older = part(config._settings, "collate_conf", "wav_distortion_conf").get("wav_dither", 0.0)
    return part(config._settings, "dataset_conf", "fbank_conf").get("dither", older)


def dataset_conf(config: Config, front_end: FrontEnd) -> dict[str, Any]:
    collate = part(config._settings, "collate_conf")
    dataset = {key: collate[key] for key in _FROM_COLLATE if key in collate} | part(config._settings, "dataset_conf")
    if _GONE in part(dataset, "spec_aug_conf"):
        dataset["spec_aug_conf"] = {key: value for key, value in dataset["spec_aug_conf"].items() if key != _GONE}
    for name, needed in _NEEDED.items():
        flat = {key: dataset.pop(key) for key in _GROUPED.get(name, ()) if key in dataset}
        dataset[name] = part(dataset, name) or needed | flat
    fbank = {key: int(value) if value == int(value) else value for key, value in (front_end.fbank or {}).items()}
    return dataset | {
        "fbank_conf": part(dataset, "fbank_conf") | fbank | {"dither": dither_of(config)},
        "resample_conf": {"resample_rate": front_end.sample_rate},
    }


def gone_since_2021(settings: dict[str, Any]) -> list[str]:
    """The keys of `collate_conf` that today's WeNet has no equal of."""
    collate = part(settings, "collate_conf")
    taken = (*_FROM_COLLATE, "feature_extraction_conf", "wav_distortion_conf")
    keys = [key for key in collate if key not in taken]
    keys += [f"wav_distortion_conf.{key}" for key in part(collate, "wav_distortion_conf") if key != "wav_dither"]
    if _GONE in part(collate, "spec_aug_conf"):
        keys.append(f"spec_aug_conf.{_GONE}")
    return [f"collate_conf.{key}" for key in keys]
