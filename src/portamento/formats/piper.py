"""The `X.onnx.json` that Piper keeps beside a voice's `X.onnx`."""

from pathlib import Path

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, field_validator

from portamento.errors import PortamentoError
from portamento.formats.text import read_json

_MARKS = ("^", "$", "_", " ")


class Scales(BaseModel, allow_inf_nan=False):
    """In the order in which the graph takes them, with Piper's defaults."""

    noise_scale: float = 0.667
    length_scale: float = Field(default=1.0, gt=0)
    noise_w: float = 0.8


class Audio(BaseModel):
    sample_rate: PositiveInt | None = None


class Espeak(BaseModel):
    voice: str | None = None


class VoiceConfig(BaseModel):
    phoneme_id_map: dict[str, list[NonNegativeInt]]
    phoneme_type: str = "espeak"
    num_speakers: NonNegativeInt = 1
    speaker_id_map: dict[str, int] = {}
    inference: Scales = Scales()
    audio: Audio = Audio()
    espeak: Espeak = Espeak()

    @field_validator("phoneme_id_map")
    @classmethod
    def _has_phonemes(cls, id_map: dict[str, list[int]]) -> dict[str, list[int]]:
        if all(symbol in _MARKS for symbol in id_map):
            raise ValueError("it has no phonemes")
        return id_map


def config_beside(graph: Path) -> Path:
    return graph.with_name(f"{graph.name}.json")


def read_voice_config(path: Path) -> VoiceConfig | None:
    """None if there is no such file, or it is some other JSON."""
    stated = read_json(path) if path.is_file() else None
    if not isinstance(stated, dict) or "phoneme_id_map" not in stated:
        return None
    try:
        return VoiceConfig.model_validate(stated)
    except ValidationError as error:
        first = error.errors()[0]
        raise PortamentoError(
            f"{path} is not a Piper voice's config: {'.'.join(map(str, first['loc']))}: {first['msg']}",
            "Download it again. Or move it away, and give the graph's own inputs with --inputs.",
        ) from error
