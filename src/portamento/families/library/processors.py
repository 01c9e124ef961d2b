"""The processor of a transformers audio model: its own where it has one, and else the usual one of its kind."""

import importlib
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from portamento import extras
from portamento.backends.patches import seeded_python
from portamento.backends.structure import leaves
from portamento.errors import first_line
from portamento.families.companions import NO_CODE, has_tokenizer, preprocessor_in
from portamento.model import Arrays, CannotRun, Processor
from portamento.model.runner import model_errors
from portamento.speech.features import normalize, pad
from portamento.tensors import Array

TOKENS, SPECTROGRAM, DECODER_TOKENS = "input_ids", "spectrogram", "decoder_input_ids"

_WAVEFORM_EXTRACTOR = "Wav2Vec2FeatureExtractor"
_SENTENCES = ("The north wind and the sun were talking.", "A traveller came along.")
_WORDS, _LETTERS_IN_A_WORD = 7, 4
_DECODER_STEPS = 11
_POSITIONS_A_SECOND = 50
# Arguments of feature extractors that mean the same in a model's config.
_SHARED_WITH_THE_CONFIG = (
    *("sampling_rate", "num_mel_bins", "max_length", "hop_length", "chunk_length_s", "overlap", "model_in_channels"),
)


@dataclass(frozen=True)
class NetworkFacts:
    """What a processor has to know of the model."""

    folder: Path | None
    config: Mapping[str, Any]
    """With its defaults filled in, where the class is at hand."""
    takes: Collection[str]
    """The arguments of its `forward`, the main one first."""

    @property
    def main(self) -> str:
        return next(iter(self.takes))

    def setting(self, *keys: str) -> Any:
        """The first that it has, at the top or else in the config of a part."""
        values = {path.rpartition(".")[2]: value for path, value in leaves(self.config)} | dict(self.config)
        return next((values[key] for key in keys if values.get(key) is not None), None)


def processor_of(network: NetworkFacts, reads_text: bool) -> Processor | None:
    """None unless it takes speech, or with `reads_text` text. Raises CannotRun if its own can't be loaded."""
    if network.main == TOKENS:
        return _of_text(network) if reads_text and network.folder and has_tokenizer(network.folder) else None
    stated = preprocessor_in(network.folder) if network.folder else None
    if stated is not None and "image_processor_type" in stated:
        return None
    if stated and _is_plain_waveform(stated) and network.main != SPECTROGRAM and not _has_transformers():
        return Processor(partial(_inputs, network, partial(_waveforms, stated)), stated.get("sampling_rate", 16_000))
    library = extras.require("transformers", "running this model's processor")
    caveat = ""
    if stated is not None:
        extractor = _quietly(partial(library.AutoFeatureExtractor.from_pretrained, network.folder, **NO_CODE))
    elif (extractor := _quietly(partial(_usual_extractor, library, network))) is None:
        return None
    else:
        caveat = (
            f"The model has no feature extractor of its own, so its inputs were made from speech at "
            f"{extractor.sampling_rate:,} Hz by the usual one of its kind, {type(extractor).__name__}."
        )
    rate = getattr(extractor, "sampling_rate", None)
    if not isinstance(rate, int) or rate < 1:
        return None
    return Processor(partial(_inputs, network, partial(_extracted, extractor, network)), rate, caveat=caveat)


def _has_transformers() -> bool:
    return all(importlib.util.find_spec(package) for package in ("torch", "transformers"))


def _is_plain_waveform(stated: Mapping[str, Any]) -> bool:
    kind = stated.get("feature_extractor_type")
    return kind == _WAVEFORM_EXTRACTOR and stated.get("padding_side", "right") == "right"


def _waveforms(stated: Mapping[str, Any], clips: Sequence[Array]) -> Arrays:
    """What the commonest extractor does, so that an export of such a model can be run with no framework."""
    prepared = [normalize(clip, 1e-7) if stated.get("do_normalize", True) else clip for clip in clips]
    audio, lengths = pad(prepared, stated.get("padding_value", 0.0))
    mask = (np.arange(audio.shape[1]) < lengths[:, None]).astype(np.int32)
    return {"input_values": audio} | ({"attention_mask": mask} if stated.get("return_attention_mask") else {})


def _quietly(work: Callable[[], Any]) -> Any:
    """A file's values can make the library raise anything. Whatever it draws is the same in every call."""
    import torch
    import transformers

    from portamento.backends.torch.pretrained import quiet

    with quiet(transformers), seeded_python():
        torch.default_generator.manual_seed(0)
        try:
            with model_errors():
                return work()
        except OSError as error:  # the library's word for a file that it can't use
            raise CannotRun(first_line(error)) from error


def _usual_extractor(library: Any, network: NetworkFacts) -> Any:
    stacked = network.setting("feature_projection_input_dim")
    if network.main == SPECTROGRAM:
        kind = library.SpeechT5FeatureExtractor
    elif stacked:  # the library's table has a waveform's extractor for such a model
        kind = library.SeamlessM4TFeatureExtractor
    else:
        table = importlib.import_module("transformers.models.auto.feature_extraction_auto")
        name = table.FEATURE_EXTRACTOR_MAPPING_NAMES.get(network.config.get("model_type"))
        if not name:
            return None
        kind = getattr(library, name)
    defaults = {key: one.default for key, one in inspect.signature(kind.__init__).parameters.items()}
    values = {key: network.setting(key) for key in _SHARED_WITH_THE_CONFIG}
    values["chunk_length"] = (network.setting("max_source_positions") or 0) // _POSITIONS_A_SECOND or None
    mels = stacked // defaults.get("stride", 1) if stacked else network.setting("num_mel_bins", "model_in_dim")
    takes_samples = defaults.get("feature_size") == 1
    values |= {"num_mel_bins": mels, "feature_size": network.setting("audio_channels") if takes_samples else mels}
    return kind(**{key: value for key, value in values.items() if key in defaults and value is not None})


def _extracted(extractor: Any, network: NetworkFacts, clips: Sequence[Array]) -> Arrays:
    parameters = inspect.signature(extractor.__call__).parameters
    arguments: dict[str, Any] = {"sampling_rate": extractor.sampling_rate, "return_tensors": "np"}
    if "padding" in parameters and parameters["padding"].default is False:
        arguments["padding"] = True
    batch = [np.ascontiguousarray(clip, np.float32) for clip in clips]
    if network.setting("audio_channels") == 2:  # channels that are equal would hide their being mixed up
        batch = [np.stack([clip, np.roll(clip, 7) * np.float32(0.8)]) for clip in batch]
    if network.main == SPECTROGRAM and "audio_target" in parameters:
        return {SPECTROGRAM: _quietly(lambda: extractor(audio_target=batch, **arguments))["input_values"]}
    return dict(_quietly(lambda: extractor(batch, **arguments)))


def _inputs(network: NetworkFacts, make: Callable[[Sequence[Any]], Arrays], batch: Sequence[Any]) -> Arrays:
    """In the order of `forward`, and in the processor's own integer types."""
    made = make(batch)
    made |= _beside_the_signal(network, len(batch))
    arrays = {name: np.asarray(made[name]) for name in network.takes if made.get(name) is not None}
    if network.main not in arrays or not arrays[network.main].size:
        raise CannotRun(f"it makes no {network.main}")
    return {name: one.astype(np.float32) if one.dtype == np.float64 else one for name, one in arrays.items()}


def _beside_the_signal(network: NetworkFacts, items: int) -> Arrays:
    """What no processor makes. Without an input for it, an export would have one speaker, or no decoder."""
    made = {}
    if (network.setting("num_speakers") or 1) > 1:
        made["speaker_id"] = np.array([1])
    if DECODER_TOKENS in network.takes:
        tokens = np.random.default_rng(0).integers(network.setting("vocab_size") or 2, size=(items, _DECODER_STEPS))
        tokens[:, 0] = network.setting("decoder_start_token_id") or 0
        made[DECODER_TOKENS] = tokens
    return made


def load_tokenizer(folder: Path) -> Any:
    library = extras.require("transformers", "running this model's tokenizer")
    return _quietly(partial(library.AutoTokenizer.from_pretrained, folder, **NO_CODE))


def _of_text(network: NetworkFacts) -> Processor:
    assert network.folder is not None
    tokenizer = load_tokenizer(network.folder)

    def encoded(texts: Sequence[str]) -> Arrays:
        made = dict(_quietly(lambda: tokenizer(list(texts), padding=len(texts) > 1, return_tensors="np")))
        if not set(made[TOKENS].ravel().tolist()).difference(tokenizer.all_special_ids):
            raise CannotRun(f"its vocabulary spells none of {texts[0]!r}")
        return made

    english = _quietly(lambda: tokenizer(_SENTENCES[0])[TOKENS])
    spells_english = len(set(english).difference(tokenizer.all_special_ids)) > _WORDS
    sentences = _SENTENCES if spells_english else _made_up_sentences(tokenizer)
    encoded(sentences[:1])
    return Processor(partial(_inputs, network, encoded), sentences=sentences)


def _made_up_sentences(tokenizer: Any) -> tuple[str, str]:
    """From the vocabulary's own letters, for a voice of another script."""
    letters = sorted(token for token in tokenizer.get_vocab() if token.isalpha()) or sorted(tokenizer.get_vocab())
    drawn = np.random.default_rng(0).choice(letters, (_WORDS, _LETTERS_IN_A_WORD))
    words = ["".join(word) for word in drawn]
    return " ".join(words), " ".join(words[:2:-1])
