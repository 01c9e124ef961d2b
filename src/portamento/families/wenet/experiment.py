"""Find the files of an experiment folder, and tell its era from its YAML."""

import filecmp
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.wenet.config import MaskRule
from portamento.families.wenet.options import part
from portamento.formats.text import read_yaml
from portamento.model import LoadOptions
from portamento.tensors import Checkpoint

RECORDED = "portamento"
"""The section of the YAML where we write what neither library has a key for. Both ignore it."""

_RECIPE_DEPTH = 3  # from a recipe's root to exp/NAME/checkpoints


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


def find_file(stated: Any, usual: Iterable[str], folders: Sequence[Path]) -> Path | None:
    """A path in the YAML is from the machine that trained the model, so look for its ending here first.

    A file of a `usual` name stands in only for one that is nowhere.
    """
    parts = PureWindowsPath(stated).parts if isinstance(stated, str) else ()  # which splits on both kinds of slash
    tails = [Path(*parts[first:]) for first in range(len(parts)) if not PureWindowsPath(*parts[first:]).anchor]
    places = [folder / name for name in tails for folder in folders]
    if len(tails) == len(parts) > 1:  # it starts from the recipe's root
        places += [root / tails[0] for folder in folders for root in folder.absolute().parents[:_RECIPE_DEPTH]]
    places += [Path(stated)] if parts else []
    places += [folder / name for name in usual for folder in folders]
    return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113, as a name may be too long


def passed_over(used: Path | None, usual: str, folders: Sequence[Path]) -> tuple[str, ...]:
    """A note, if the config led away from a file of the usual name. A download unpacked in a recipe has both."""
    beside = find_file(None, (usual,), folders)
    if used is None or beside is None or used == beside or filecmp.cmp(used, beside, shallow=False):
        return ()
    return (f"{used} is used, since the config names it, and not {beside}, which differs.",)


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
