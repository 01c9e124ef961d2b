"""Run a Whisper model in transformers itself."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, cached_property, partial
from typing import Any

import torch
import transformers

from portamento.backends.harness import Harness
from portamento.backends.torch import pretrained
from portamento.backends.torch.precision import without_tf32
from portamento.backends.torch.runner import TorchRunner, find_device, from_torch, to_torch
from portamento.errors import PortamentoError, some
from portamento.families.companions import optional_settings, preprocessor_in
from portamento.families.whisper.config import OUTPUT_LAYER
from portamento.families.whisper.loading import as_loaded
from portamento.families.whisper.runtime import Step, WhisperRuntime
from portamento.families.whisper.standard import tokenizer_of
from portamento.families.whisper.transformers.generation import GENERATION
from portamento.families.whisper.transformers.names import PREFIX, canonical_names, stored_name, to_canonical
from portamento.families.whisper.transformers.reading import saved_of
from portamento.families.whisper.transformers.settings import config_json, generation_settings, preprocessor_settings
from portamento.model import LoadedModel, Model
from portamento.model.decoder import Dictated, Encoded
from portamento.model.runner import model_errors
from portamento.tensors import Array


def network_of(model: Model) -> Any:
    """In float32: from its folder where that is the model, and from its tensors otherwise."""
    checkpoint, config = model.checkpoint, model.config
    names = canonical_names(checkpoint)
    # How transformers ties a stored output layer depends on its version.
    usual = OUTPUT_LAYER not in checkpoint and all(stored == PREFIX + name for stored, name in names.items())
    from_folder = usual and model.as_saved and not model.edited and pretrained.is_plain_folder(checkpoint)
    tensors = {} if from_folder else to_canonical(checkpoint, config.tied).tensors
    state = {stored_name(name, PREFIX): to_torch(tensor.read()).float() for name, tensor in tensors.items()}
    kind = transformers.WhisperForConditionalGeneration
    network, missing, _ = pretrained.load_transformers(kind, config_json(config), state or checkpoint.path.parent)
    if missing:
        raise PortamentoError(f"transformers finds no weights for {some(missing)}", "Check the folder's config.json.")
    if not from_folder:
        _give_generation_config(network, model)
    return network


def _give_generation_config(network: Any, model: Model) -> None:
    config, saved = model.config, saved_of(model.config)
    stated = optional_settings(saved.folder / GENERATION) if saved and saved.folder else {}
    if not stated and config.ids:
        stated = generation_settings(config, config.ids, config.generation)
    if stated:
        # One that transformers refuses is a finding of the settings' check, and the network runs without it.
        with pretrained.quiet(transformers), suppress(ValueError, TypeError):
            network.generation_config = transformers.GenerationConfig.from_dict(stated)


class InTransformers(WhisperRuntime):
    def __init__(self, model: Model, runner: TorchRunner) -> None:
        super().__init__(model.config, model.config.ids, cache(partial(tokenizer_of, model)))
        self.description = runner.description
        self._runner = runner
        saved = saved_of(model.config)
        self._folder = saved.folder if saved else None
        takes = inspect.signature(runner.model.forward).parameters
        self._cache = "cache" if "cache" in takes else "past_key_values"

    @contextmanager
    def _network(self) -> Iterator[Any]:
        network = self._runner.model
        exact = without_tf32() if network.device.type == "cuda" else nullcontext()
        with model_errors(), torch.no_grad(), exact:
            yield network

    def encode(self, features: Array) -> Encoded:
        with self._network() as network:
            return network.model.encoder(to_torch(features)[None].to(network.device)).last_hidden_state

    def _run(self, tokens: Sequence[int], encoded: Encoded, **cached: Any) -> Any:
        with self._network() as network:
            given = torch.tensor([tokens], device=network.device)
            return network(decoder_input_ids=given, encoder_outputs=(encoded,), return_dict=True, **cached)

    def steps(self, encoded: Encoded) -> Step:
        kept = None

        def step(tokens: Sequence[int]) -> Array:
            nonlocal kept
            result = self._run(tokens, encoded, use_cache=True, **{self._cache: kept})
            kept = result[self._cache]
            return from_torch(result.logits[0, -1])

        return step

    def forced(self, encoded: Encoded, opening: Sequence[int], written: Sequence[int]) -> Array:
        return from_torch(self._run([*opening, *written[:-1]], encoded, use_cache=False).logits[0, -len(written) :])

    @cached_property
    def _extractor(self) -> Any:
        """Without dither, so that a transcript can be had again."""
        stated = (preprocessor_in(self._folder) if self._folder else None) or {}
        padding = {key: stated[key] for key in ("padding_value", "padding_side") if key in stated}
        extractor = transformers.WhisperFeatureExtractor.from_dict(preprocessor_settings(self.config) | padding)
        extractor.n_samples = self.window_samples  # a window of part of a second would make it a float
        return extractor

    @cached_property
    def _own_tokenizer(self) -> Any:
        """None if the folder has none, or if --vocab has taken its place."""
        tokenizer = self.config.tokenizer
        if tokenizer is None or not tokenizer.files or tokenizer.files[0].parent != self._folder:
            return None
        return transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False, local_files_only=True)

    def dictate(self, samples: Array, language: str | None) -> Dictated:
        settings = generation_settings(self.config, self.ids, self.config.generation)
        if language:
            settings["language"] = f"<|{language}|>"
        if "language" in settings:  # `generate` looks it up in lower case
            settings["lang_to_id"] = {name.lower(): token for name, token in settings["lang_to_id"].items()}
        with pretrained.quiet(transformers), self._network() as network:
            heard = self._extractor(samples, sampling_rate=self.sample_rate, return_tensors="pt").input_features
            # `generate` fills in from the model's own generation config, whose beams and penalties are not wanted.
            own = network.generation_config
            network.generation_config = transformers.GenerationConfig(**settings, use_cache=True)
            try:
                tokens = network.generate(heard.to(network.device), force_unique_generate_call=True)[0].tolist()
            finally:
                network.generation_config = own
            text = [token for token in tokens if not self.end <= token < self.ids.first_timestamp]
            text = [token for token in text if token not in self.ids.languages.values()]
            if self._own_tokenizer is None:
                return Dictated(self.text(text), len(text))
            spelled = self._own_tokenizer.decode(text, clean_up_tokenization_spaces=False)
            return Dictated(str(spelled).strip(), len(text))


def _ready(model: Model, device: str | None) -> Any:
    network = network_of(model)
    if model.config.hears_speech:
        network.config.use_cache = False  # or each run would return every layer's keys and values, as outputs
    return network.to(find_device(device)) if device else network


def _runner(model: Model, device: str | None) -> TorchRunner:
    network = _ready(model, device)
    description = f"transformers {transformers.__version__} {type(network).__name__}"
    layers = {path: (path, path.removeprefix(PREFIX)) for path, _ in network.named_modules() if path}
    harness = Harness(description, device=device, owned=True, layers=layers, load=partial(_ready, model, device))
    return TorchRunner(network, harness)


def loaded(model: Model, device: str | None) -> LoadedModel:
    runner = _runner(model, device)
    decoder = InTransformers(model, runner) if model.config.ids else None
    return as_loaded(runner, model.config, decoder, model.assumptions)


def runtime(model: Model, threads: int) -> WhisperRuntime:
    if threads:
        torch.set_num_threads(threads)
    return InTransformers(model, _runner(model, None))
