"""Find the files of an experiment folder, and tell its era from its YAML."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.wenet.config import MaskRule
from portamento.families.wenet.options import Fbank, part, section, unsupported
from portamento.formats.text import read_yaml
from portamento.model import FrontEnd, LoadOptions
from portamento.model.facts import typed
from portamento.tensors import Checkpoint

RECORDED = "portamento"
"""The section of the YAML where we write what neither library has a key for. Both ignore it."""


@dataclass(frozen=True)
class Era:
    name: str
    eps: float
    mask_rule: MaskRule


def find_settings(checkpoint: Checkpoint, load_options: LoadOptions) -> tuple[dict[str, Any], Path]:
    folder = checkpoint.path.parent
    usual = [folder / "train.yaml", folder / "config.yaml", checkpoint.path.with_suffix(".yaml")]
    beside = [path for path in (*usual, *sorted(folder.glob("*.y*ml"))) if path.is_file()]
    given = [load_options.config] if load_options.config else []
    for path in beside + given if load_options.gaps_only else given or beside:
        settings = read_yaml(path)
        if isinstance(settings, dict) and "encoder_conf" in settings:
            return settings, path
    raise PortamentoError(
        f"{load_options.config or folder} has no WeNet config: no YAML there has `encoder_conf`",
        "Put the experiment's train.yaml beside the checkpoint, or give it with --config FILE.",
    )


def find_file(stated: Any, usual: Iterable[str], folders: Iterable[Path]) -> Path | None:
    """A path in the YAML is from the machine that trained the model, so look for its ending here first."""
    parts = PureWindowsPath(stated).parts if isinstance(stated, str) else ()  # which splits on both kinds of slash
    tails = [Path(*parts[-count:]) for count in range(1, len(parts) + 1) if not PureWindowsPath(*parts[-count:]).anchor]
    places = [folder / name for name in (*tails, *map(Path, usual)) for folder in folders]
    places += [Path(stated)] if parts else []
    return next((place for place in places if place.is_file()), None)


def era_of(settings: dict[str, Any], checkpoint: Checkpoint, layout: str) -> Era:
    if {"cmvn_conf", "tokenizer_conf", "ctc_conf", "tokenizer"} & set(settings):
        return Era("WeNet 3", 1e-5, "new")
    if "collate_conf" in settings or "raw_wav" in settings:
        return Era("WeNet of 2021", 1e-12, "old")
    if layout == "paddle" and "fbank_conf" not in part(settings, "dataset_conf"):
        return Era("PaddleSpeech", 1e-12, "old")
    if any(".concat_linear" in name for name in checkpoint):
        return Era("WeNet between 1.0 and 2.0", 1e-5, "old")
    return Era("WeNet 2", 1e-5, "new")


def front_end_of(settings: dict[str, Any], mels: int) -> FrontEnd:
    dataset, older = part(settings, "dataset_conf"), part(settings, "collate_conf", "feature_extraction_conf")
    kind = dataset.get("feats_type", older.get("feature_type", "fbank"))
    if kind != "fbank" or older.get("using_pitch"):
        raise unsupported("pitch features" if kind == "fbank" else f"{kind} features")
    names = {"mel_bins": "num_mel_bins", "frame_length": "frame_length", "frame_shift": "frame_shift"}
    values = dataset.get("fbank_conf") or {names[key]: older[key] for key in names if key in older}
    fbank = section(Fbank, values, "fbank_conf")
    if "num_mel_bins" in values and fbank.num_mel_bins != mels:
        raise PortamentoError(f"the config has {fbank.num_mel_bins} mel bins, and an input_dim of {mels}", "Mend one.")
    rate = typed(part(dataset, "resample_conf").get("resample_rate", 16_000), int, "resample_rate")
    if not 1000 <= rate <= 384_000:
        raise PortamentoError(f"resample_rate can't be {rate}", "Give it in hertz.")
    return FrontEnd(
        rate, fbank={"num_mel_bins": mels, "frame_length": fbank.frame_length, "frame_shift": fbank.frame_shift}
    )
