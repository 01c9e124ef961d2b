"""Which CMVN a model has: its checkpoint's, a file's, PaddleSpeech's preprocessing step, or two of them in turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from portamento.errors import PortamentoError
from portamento.families.wenet.cmvn import Statistics, read_cmvn
from portamento.families.wenet.config import CMVN
from portamento.families.wenet.experiment import find_file, passed_over
from portamento.families.wenet.options import PaddleCmvn, part
from portamento.tensors import Tensors


@dataclass(frozen=True)
class Normalising:
    statistics: Statistics | None = None
    """None if the checkpoint's own are used, or there are none."""
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()


def _stated_file(settings: dict[str, Any]) -> Any:
    """WeNet 3 goes by `cmvn`, and a recipe without CMVN may still name a file."""
    if "cmvn_conf" in settings and settings.get("cmvn"):
        return part(settings, "cmvn_conf").get("cmvn_file") or settings.get("cmvn_file")
    return settings.get("cmvn_file")


def _missing(stated: Any, folders: Sequence[Path], more: str = "") -> PortamentoError:
    return PortamentoError(
        f"the config names the CMVN file {stated}, which is not here{more}",
        f"Copy it into {folders[0]}. Without it the model gives nonsense.",
    )


def _agree(first: Statistics, second: Statistics) -> bool:
    return bool(np.allclose(first, second, 1e-3, 1e-4))


def _in_the_network(stated: Any, stored: Statistics | None, mels: int, folders: Sequence[Path]) -> Normalising:
    path = find_file(stated, ("global_cmvn",), folders) if stated else None
    if path is None:
        if stated and not stored:
            raise _missing(stated, folders, ", and the checkpoint holds no CMVN")
        return Normalising()
    statistics = read_cmvn(path, mels)
    if not stored:
        return Normalising(statistics, (path,), passed_over(path, "global_cmvn", folders))
    note = f"{path.name} disagrees with the CMVN in the checkpoint, which is the one that counts."
    return Normalising(None, (path,), () if _agree(statistics, stored) else (note,))


def _of_the_step(step: PaddleCmvn, mels: int, folders: Sequence[Path]) -> tuple[Statistics, tuple[Path, ...]]:
    source = find_file(step.cmvn_path, (), folders) if isinstance(step.cmvn_path, str) else step.cmvn_path
    if source is None:
        raise _missing(step.cmvn_path, folders)
    mean, istd = read_cmvn(source, mels, step.std_floor**2)
    statistics = mean if step.norm_means else np.zeros_like(mean), istd if step.norm_vars else np.ones_like(istd)
    return statistics, (source,) if isinstance(source, Path) else ()


def find_normalising(
    settings: dict[str, Any], step: PaddleCmvn | None, tensors: Tensors, mels: int, folders: Sequence[Path]
) -> Normalising:
    stored = None
    if f"{CMVN}.mean" in tensors:
        stored = tensors[f"{CMVN}.mean"].read().astype(np.float32), tensors[f"{CMVN}.istd"].read().astype(np.float32)
    stated = _stated_file(settings)
    network = _in_the_network(stated, stored, mels, folders)
    if step is None:
        if stored and not stated:
            note = "The checkpoint's CMVN is used, though the config names none, so its own library would drop it."
            return Normalising(notes=(note,))
        if not stated and (unused := part(settings, "cmvn_conf").get("cmvn_file")):
            return Normalising(
                notes=(f"{unused} is not used, here or by WeNet: the config lacks `cmvn: global_cmvn`.",)
            )
        return network

    (mean, istd), files = _of_the_step(step, mels, folders)
    if not stated:
        note = "The checkpoint's CMVN is left out: with no cmvn_file, PaddleSpeech uses that of preprocess_config."
        return Normalising((mean, istd), files, (note,) if stored and not _agree((mean, istd), stored) else ())
    second = network.statistics or stored
    assert second is not None
    note = "This config normalises twice, by preprocess_config and by cmvn_file. The two were folded into one CMVN."
    return Normalising((mean + second[0] / istd, istd * second[1]), (*files, *network.files), (*network.notes, note))
