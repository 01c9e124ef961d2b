"""PaddleSpeech's `preprocess_config`: the steps from samples to features, in a file or inside the config."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.wenet import options
from portamento.families.wenet.experiment import find_file
from portamento.families.wenet.options import section, unsupported
from portamento.formats.text import read_yaml
from portamento.model import FrontEnd

FBANK, NORMALISE = "fbank_kaldi", "cmvn_json"

_AUGMENTING = (
    *("identity", "time_warp", "time_mask", "freq_mask", "spec_augment", "speed_perturbation"),
    *("speed_perturbation_sox", "volume_perturbation", "noise_injection", "bandpass_perturbation", "rir_convolve"),
)
"""Steps that do nothing outside training."""


@dataclass(frozen=True)
class Preprocess:
    steps: tuple[dict[str, Any], ...]
    """As they were read."""
    fbank: options.PaddleFbank | None
    """None where the features were made beforehand."""
    cmvn: options.PaddleCmvn | None
    path: Path | None

    @property
    def augmenting(self) -> list[str]:
        return [step["type"] for step in self.steps if step["type"] in _AUGMENTING]


def read_preprocess(settings: dict[str, Any], folders: Sequence[Path]) -> Preprocess | None:
    stated, path = settings.get("preprocess_config"), None
    if not stated:
        return None
    if isinstance(stated, str):
        if (path := find_file(stated, (), folders)) is None:
            raise PortamentoError(
                f"the config names the preprocess_config {stated}, which is not here",
                f"Copy it into {folders[0]}. It has the model's sample rate and its CMVN.",
                "If the model had neither there, remove the key.",
            )
        stated = read_yaml(path)
    steps = stated.get("process") if isinstance(stated, dict) else None
    if not isinstance(steps, list) or not all(isinstance(step, dict) and "type" in step for step in steps):
        raise PortamentoError(
            f"{path or 'preprocess_config'} doesn't list PaddleSpeech's preprocessing steps",
            "Expected `process:`, with a `type` in each of its items.",
        )
    if stated.get("mode", "sequential") != "sequential":
        raise unsupported(f"the preprocessing mode {stated['mode']}")
    used = [step for step in steps if step["type"] not in _AUGMENTING]
    kinds = [str(step["type"]) for step in used]
    if other := next((kind for kind in kinds if kind not in (FBANK, NORMALISE)), None):
        raise unsupported(f"the preprocessing step {other}")
    if kinds not in ([], [FBANK], [NORMALISE], [FBANK, NORMALISE]):
        raise unsupported(f"the preprocessing steps {', '.join(kinds)}, in that order")
    given = dict(zip(kinds, used, strict=True))
    return Preprocess(
        tuple(steps),
        section(options.PaddleFbank, given[FBANK], FBANK) if FBANK in given else None,
        section(options.PaddleCmvn, given[NORMALISE], NORMALISE) if NORMALISE in given else None,
        path,
    )


def as_fbank_conf(fbank: options.PaddleFbank) -> dict[str, Any]:
    """In WeNet's words, which has milliseconds for samples."""
    return {
        "num_mel_bins": fbank.n_mels,
        "frame_length": fbank.win_length * 1000 / fbank.fs,
        "frame_shift": fbank.n_shift * 1000 / fbank.fs,
        "dither": fbank.dither,
    }


def written_steps(front_end: FrontEnd, dither: float, source: Preprocess | None) -> list[dict[str, Any]]:
    """With no CMVN, which our ports keep in the network."""
    settings, rate = front_end.fbank or {}, front_end.sample_rate
    fbank = {
        "type": FBANK,
        "fs": rate,
        "n_mels": int(settings["num_mel_bins"]),
        "n_shift": _samples(settings["frame_shift"], rate),
        "win_length": _samples(settings["frame_length"], rate),
        "dither": dither,
    }
    steps = [step for step in source.steps if step["type"] != NORMALISE] if source else []
    if not any(step["type"] == FBANK for step in steps):
        return [fbank, *steps]
    return steps


def _samples(milliseconds: float, rate: int) -> float:
    """25 ms at 22,050 Hz is no whole number. PaddleSpeech takes a fraction, and turns it back into milliseconds."""
    samples = round(milliseconds * rate / 1000, 6)
    return int(samples) if samples.is_integer() else samples
