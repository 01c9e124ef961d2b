"""What models are run on: --audio, --text, --inputs, --vary and --device."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import PositiveInt

from portamento.backends.live import as_numpy
from portamento.backends.structure import leaves
from portamento.errors import PortamentoError, some, suggest
from portamento.formats.reading import open_checkpoint
from portamento.formats.reads import note_read
from portamento.model import VARIATIONS, Variation
from portamento.model.facts import typed
from portamento.sources.source import Place
from portamento.speech.calibration import spread
from portamento.speech.manifests import read_manifest
from portamento.verification.probe import Probe
from portamento.verification.trace import TraceArtifact, is_trace
from portamento.verification.verdict import LEVELS, Level

MANIFEST_CLIPS = 8
"""Spread evenly through the list. Running a whole corpus is `evaluate`'s job."""

_LOWEST_RATE = 1000  # Hz; a lower one was meant in kHz

WAVEFORM_SETTINGS = {"sample_rate": PositiveInt, "samples": PositiveInt}

Words = str | Sequence[str] | None
"""As typed, with commas or spaces between them, or as a list."""

_Word = TypeVar("_Word", bound=str)


def listed(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, (str, os.PathLike)) else list(value)


def _words(given: Words) -> list[str]:
    return [word for item in listed(given) for word in re.split(r"[\s,;]+", str(item).lower()) if word]


def _among(words: list[str], known: Sequence[_Word], flag: str, advice: str) -> tuple[_Word, ...]:
    for word in words:
        if word not in known:
            raise PortamentoError(f"{flag} {word} is not one of {', '.join(known)}", suggest(word, known), advice)
    return tuple(word for word in known if word in words)


def variations_of(vary: Words) -> tuple[Variation, ...]:
    words = _words(vary)
    if vary is None or words == ["all"]:
        return VARIATIONS
    if words == ["none"]:
        return ()
    if isinstance(vary, str) and not words:
        raise PortamentoError("--vary names no variation", "For the given inputs alone, write --vary none.")
    return _among(words, VARIATIONS, "--vary", "Join several with commas, or give none by itself.")


def levels_of(require: Words) -> tuple[Level, ...]:
    return _among(_words(require), LEVELS, "--require", "Repeat it to require several.")


def state_of(state: Mapping[str, str] | None) -> dict[str, str]:
    """An input or an output that has no name goes by its position."""
    if state is None:
        return {}
    if not isinstance(state, Mapping):
        raise PortamentoError(
            f"state is a {type(state).__name__}, and not a mapping",
            'Map each input to the output that is fed back into it: state={"cache": "cache_out"}',
        )
    for fed, output in state.items():
        if not all(isinstance(name, (str, int)) and str(name).strip() for name in (fed, output)):
            raise PortamentoError(f"--state {fed}={output} lacks a name", "Write it as --state INPUT=OUTPUT")
    return {str(fed): str(output) for fed, output in state.items()}


def state_waveform(probe: Probe, settings: Mapping[str, Any]) -> None:
    """The keys of --set that are for a model of no known family."""
    given = {key.strip().lower().replace("-", "_"): value for key, value in settings.items()}
    probe.sample_rate, probe.samples = (
        typed(given[key], kind, f"--set {key}") if key in given else None for key, kind in WAVEFORM_SETTINGS.items()
    )
    if probe.sample_rate and probe.sample_rate < _LOWEST_RATE:
        raise PortamentoError(f"--set sample_rate={probe.sample_rate} is too low", "Give it in Hz, such as 16000.")


def probe_of(
    audio: Place | Sequence[Place] | None,
    text: str | Sequence[str] | None,
    inputs: Any,
    device: str | Sequence[str] | None,
    gradients: bool,
    manifest: Place | None = None,
    vary: Words = None,
    state: Mapping[str, str] | None = None,
) -> Probe:
    probe = Probe([Path(path) for path in listed(audio)], listed(text), gradients=gradients, vary=variations_of(vary))
    probe.state = state_of(state)
    for_a_voice = not probe.audio and inputs is None and manifest is None
    if probe.texts and len(probe.texts) != len(probe.audio) and not for_a_voice:
        raise PortamentoError(
            f"{len(probe.texts)} --text for {len(probe.audio)} --audio",
            "Give one text for each recording, or none.",
        )
    if manifest is not None:
        utterances = read_manifest(Path(manifest))
        note_read(one.audio for one in utterances)  # those that aren't taken are the user's corpus too
        rows = spread(utterances, MANIFEST_CLIPS)
        if probe.audio:
            raise PortamentoError("both --audio and --manifest were given", "Give one.")
        probe.audio, probe.texts, probe.spans = [r.audio for r in rows], [r.text for r in rows], [r.span for r in rows]
    probe.files = [Path(one) for one in (*probe.audio, manifest, inputs) if isinstance(one, (str, os.PathLike))]
    note_read(probe.files)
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
    if is_trace(stored):
        trace = TraceArtifact(stored)
        probe.constants, probe.traced = dict(trace.arguments), [run.case for run in trace.runs]
    else:
        probe.inputs = {name: tensor.read() for name, tensor in stored.items()}
        # torch's exporter names an input `input.1`, which a live model would read as an item of a list.
        if len(stored) == 1:
            probe.inputs = {re.sub(r"\.([1-9]\d*)$", r"_\1", name): values for name, values in probe.inputs.items()}
