"""What models are run on: --audio, --text, --inputs and --device."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from portamento.sources.source import Place
from portamento.errors import PortamentoError, some
from portamento.formats.reading import open_checkpoint
from portamento.model import Arrays, CannotRun, FrontEnd, LoadedModel
from portamento.verification import cases, trace
from portamento.model import Case
from portamento.verification.streams import stream_cases
from portamento.verification.runs import Replay
from portamento.backends.live import as_numpy
from portamento.backends.structure import leaves
from portamento.speech.audio import WHOLE, Clip, Span, bundled_clip, read_clip
from portamento.speech.calibration import spread
from portamento.speech.features import network_inputs
from portamento.speech.manifests import read_manifest
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float

MANIFEST_CLIPS = 8
"""Spread evenly through the list. Running a whole corpus is `evaluate`'s job."""


class NoInputs(PortamentoError):
    """Nothing was given to run the model on, and nothing could be made."""


def listed(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, (str, os.PathLike)) else list(value)


@dataclass
class Probe:
    audio: list[Path] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    inputs: Arrays | None = None
    constants: dict[str, Any] = field(default_factory=dict)
    """Arguments of a live model that aren't arrays."""
    traced: list[Case] | None = None
    """The cases of a trace that was given as the inputs."""
    devices: tuple[str | None, str | None] = (None, None)
    gradients: bool = False
    files: list[Path] = field(default_factory=list)
    """All that it is read from, which no output may replace."""

    def clips(self, front_end: FrontEnd, least_samples: int = 1) -> list[Clip]:
        texts: Sequence[str | None] = self.texts or [None] * len(self.audio)
        given = zip(self.audio, texts, self.spans or [WHOLE] * len(texts), strict=True)
        read = [read_clip(path, front_end.sample_rate, least_samples, text, span) for path, text, span in given]
        return read or [bundled_clip(front_end.sample_rate)]

    def known_speech(self, front_end: FrontEnd) -> Clip:
        """A clip whose words are known: the user's if there is one, which suits the model's language."""
        return self.clips(front_end)[0] if self.texts else bundled_clip(front_end.sample_rate)

    def _utterances(self, front_end: FrontEnd, least_samples: int, inputs: Arrays) -> dict[str, Array]:
        """(time, mels) features, by name."""
        if not inputs:
            clips = self.clips(front_end, least_samples)
            names = [clip.name if len(clips) == 1 else f"{clip.name} ({n})" for n, clip in enumerate(clips, 1)]
            return {
                name: network_inputs(front_end, [clip.samples])["feats"][0]
                for name, clip in zip(names, clips, strict=True)
            }
        feats = inputs.get("feats", np.zeros(0))
        if feats.ndim != 3:
            raise PortamentoError(
                "the inputs need `feats`, of shape (batch, time, mels)", "`feats_lengths` is optional."
            )
        lengths = inputs.get("feats_lengths", [None] * len(feats))
        return {
            f"item {n}": item[:length].astype(np.float32)
            for n, (item, length) in enumerate(zip(feats, lengths, strict=False))
        }

    def cases(self, reference: LoadedModel, port: LoadedModel | None = None) -> list[Case]:
        sides = [reference, *([port] if port else [])]
        if self.traced:
            return self.traced
        inputs = self.inputs or {}
        for side in sides if inputs else ():
            inputs = side.check_inputs(inputs)
        replay = next((side.runner for side in sides if isinstance(side.runner, Replay)), None)
        if replay and not self.audio and (self.inputs is None or replay.find(inputs)):
            return [take.case for take in replay.takes]
        exported = next((s for s in sides if s.streaming and s.runner.framework == "onnx"), None)
        if exported and exported.streaming and exported.front_end:
            return stream_cases(
                self._utterances(exported.front_end, exported.least_samples, inputs), exported.streaming
            )
        if self.inputs is not None:
            return cases.from_inputs(inputs, lambda tried: accepts(reference, tried))
        heard = next((side for side in sides if side.front_end), None)
        if heard is None or heard.front_end is None:
            examples = [example for side in sides for example in side.examples]
            example = next((tried for tried in examples if accepts(reference, tried)), None)
            if example and (not self.audio or any(side.runner.framework == "mil" for side in sides)):
                return cases.from_inputs(example, lambda tried: accepts(reference, tried))
            raise NoInputs(
                f"it isn't known what to feed {reference.runner.description}",
                "Give the network's own inputs: --inputs FILE, or inputs=(x, ...) in Python.",
            )
        least = max(side.least_samples for side in sides)
        clips = self.clips(heard.front_end, least)
        if lengths := next((side.lengths for side in reversed(sides) if side.lengths), None):
            return cases.at_lengths(clips, heard.front_end, lengths)
        made = cases.from_clips(clips, heard.front_end, least)
        made[: len(clips)] = [replace(case, text=clip.text) for case, clip in zip(made, clips, strict=False)]
        if heard.complete is None:
            return made
        texts = {case.name: case.text for case in made}
        complete = heard.complete
        return [replace(c, inputs=complete(c.inputs, [texts.get(name) for name in c.items or [c.name]])) for c in made]


def accepts(side: LoadedModel, inputs: Arrays) -> bool:
    if side.runner.declines(inputs):
        return False
    try:
        outputs = side.runner.run(inputs).values()
    except CannotRun:
        return False
    return all(values.size and (not is_float(values.dtype) or np.isfinite(values).all()) for values in outputs)


def probe_of(
    audio: Place | Sequence[Place] | None,
    text: str | Sequence[str] | None,
    inputs: Any,
    device: str | Sequence[str] | None,
    gradients: bool,
    manifest: Place | None = None,
) -> Probe:
    probe = Probe([Path(path) for path in listed(audio)], listed(text), gradients=gradients)
    if probe.texts and len(probe.texts) != len(probe.audio):
        raise PortamentoError(
            f"{len(probe.texts)} --text for {len(probe.audio)} --audio",
            "Give one text for each recording, or none.",
        )
    if manifest is not None:
        rows = spread(read_manifest(Path(manifest)), MANIFEST_CLIPS)
        if probe.audio:
            raise PortamentoError("both --audio and --manifest were given", "Give one.")
        probe.audio, probe.texts, probe.spans = [r.audio for r in rows], [r.text for r in rows], [r.span for r in rows]
    probe.files = [Path(one) for one in (*probe.audio, manifest, inputs) if isinstance(one, (str, os.PathLike))]
    if inputs is not None and probe.audio:
        raise PortamentoError("both --audio and --inputs were given", "Give one: --inputs skips the front end.")
    devices = [name.strip().lower() for name in (device.split(",") if isinstance(device, str) else device or ())]
    if len(devices) > 2:
        raise PortamentoError("--device names more than two devices", "Give one for both sides, or REFERENCE,PORT.")
    probe.devices = (devices[0], devices[-1]) if devices else (None, None)
    if isinstance(inputs, (str, os.PathLike)):
        _read_inputs(probe, Path(inputs))
    elif inputs is not None:
        given = dict(leaves(inputs if isinstance(inputs, (tuple, list, Mapping)) else (inputs,)))
        probe.inputs = {name: array for name, value in given.items() if (array := as_numpy(value)) is not None}
        probe.constants = {name: value for name, value in given.items() if name not in probe.inputs}
    if probe.inputs is not None and not any(array.size for array in probe.inputs.values()):
        raise PortamentoError(
            f"the inputs hold no values ({some(probe.inputs) or 'no array'})", "Give at least one array."
        )
    return probe


def _read_inputs(probe: Probe, path: Path) -> None:
    stored = open_checkpoint(path)
    if trace.is_trace(stored):
        side, probe.constants = trace.read_trace(stored)
        assert isinstance(side.runner, Replay)
        probe.traced = [take.case for take in side.runner.takes]
    else:
        probe.inputs = {name: tensor.read() for name, tensor in stored.items()}
