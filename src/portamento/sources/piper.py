"""A Piper voice: an ONNX graph like any other, whose config says what to feed it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from portamento.backends.onnx.artifact import OnnxArtifact
from portamento.backends.onnx.graph import OnnxGraph
from portamento.backends.onnx.twin import twin_of
from portamento.formats.piper import VoiceConfig, config_beside, read_voice_config
from portamento.model import Arrays, LoadedModel, Setting
from portamento.speech.phonemes import sentences_for
from portamento.tensors import Checkpoint, Tensor

_INPUTS = {"input", "input_lengths", "scales"}
_SPEAKER = "sid"


class PiperVoice(OnnxArtifact):
    def __init__(self, checkpoint: Checkpoint, config: VoiceConfig, graph: OnnxGraph | None = None) -> None:
        super().__init__(checkpoint, graph)
        self._config = config
        self.files = (*self.files, config_beside(checkpoint.path))

    def _utterances(self, has_speakers: bool) -> tuple[Arrays, ...]:
        """Each sentence is said by another speaker, where there are several."""
        config = self._config
        sentences = sentences_for(config.phoneme_id_map, config.phoneme_type == "text")
        speakers = np.linspace(max(config.num_speakers, 1) - 1, 0, len(sentences)).round()
        scales = np.array(list(config.inference.model_dump().values()), np.float32)
        utterances = []
        for ids, speaker in zip(sentences, speakers, strict=True):
            inputs: Arrays = {
                "input": np.array([ids], np.int64),
                "input_lengths": np.array([len(ids)], np.int64),
                "scales": scales,
            }
            if has_speakers:
                inputs[_SPEAKER] = np.array([speaker], np.int64)
            utterances.append(inputs)
        return tuple(utterances)

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        loaded = super().load(device, threads)
        names = set(loaded.runner.declared_inputs())
        if names - {_SPEAKER} != _INPUTS:  # a part of a voice, such as its decoder
            return loaded
        first, *others = self._utterances(_SPEAKER in names)
        return replace(loaded, examples=(first,), calibration=tuple(others))

    def without_rounding(self, exact: Mapping[str, Tensor]) -> "PiperVoice":
        return PiperVoice(self.checkpoint, self._config, twin_of(self.graph).holding(exact))

    def settings(self) -> Mapping[str, Setting]:
        config = self._config
        return {
            "phoneme_id_map": Setting("vocabulary", config.phoneme_id_map),
            "phoneme_type": Setting("vocabulary", config.phoneme_type),
            "espeak.voice": Setting("vocabulary", config.espeak.voice),
            "speaker_id_map": Setting("vocabulary", config.speaker_id_map),
            "num_speakers": Setting("decoding", config.num_speakers),
            "inference": Setting("decoding", config.inference.model_dump()),
            "audio.sample_rate": Setting("decoding", config.audio.sample_rate),
        }


def open_voice(checkpoint: Checkpoint) -> PiperVoice | None:
    config = read_voice_config(config_beside(checkpoint.path))
    return PiperVoice(checkpoint, config) if config else None
