"""A Whisper model that has transformers' names."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from portamento import extras
from portamento.families.library import family as library
from portamento.families.library.family import class_in, library_of
from portamento.families.whisper.layout import Layout
from portamento.families.whisper.transformers.effects import by_effect
from portamento.families.whisper.transformers.names import holds_more, prefix_of, to_canonical
from portamento.families.whisper.transformers.reading import CLASS, LAYOUT, config_beside, read_model, saved_of
from portamento.formats.text import read_settings
from portamento.model import Decoder, Divergence, LoadedModel, LoadOptions, Model, Setting
from portamento.recipes.ledger import Plan
from portamento.tensors import Checkpoint

_WITHOUT_A_HEAD = "WhisperModel"


class TransformersLayout(Layout):
    name = LAYOUT
    library = "transformers"

    def recognises(self, checkpoint: Checkpoint) -> bool:
        """A class that has more than Whisper's tensors, or code of its own, is its library's to run."""
        if prefix_of(checkpoint) is None:
            return False
        settings = config_beside(checkpoint)
        if class_in(settings) in (CLASS, _WITHOUT_A_HEAD):
            return True
        return not holds_more(checkpoint) and not (settings.get("model_type") == "whisper" and "auto_map" in settings)

    def defers(self, checkpoint: Checkpoint, load_options: LoadOptions) -> bool:
        """A WhisperModel returns no logits, so it is ours only where it has to write text."""
        settings = config_beside(checkpoint)
        if load_options.config and not (load_options.gaps_only and settings):
            settings = read_settings(load_options.config)
        if settings.get("model_type") != "whisper":
            return library_of(settings) is not None and class_in(settings) != CLASS
        return class_in(settings) == _WITHOUT_A_HEAD or (not class_in(settings) and prefix_of(checkpoint) == "")

    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        return read_model(checkpoint, load_options)

    def canonical(self, model: Model) -> Plan:
        return to_canonical(model.checkpoint, model.config.tied)

    def settings(self, model: Model) -> Mapping[str, Setting]:
        """Two folders are compared in all that transformers makes of their files."""
        saved = saved_of(model.config)
        assert saved is not None
        settings = {}
        if saved.settings is not None:
            described = replace(model, config=library.Config(CLASS, saved.settings, saved.folder))
            found = by_effect(library.LibraryFamily().settings(described), model.config)
            settings = {name: replace(setting, kin=self.library) for name, setting in found.items()}
        if not saved.states_features:
            settings |= {name: Setting("input", value, True) for name, value in asdict(model.config.features).items()}
        return settings

    def defects(self, model: Model) -> list[Divergence]:
        saved = saved_of(model.config)
        return list(saved.defects) if saved else []

    def loaded(self, model: Model, device: str | None) -> LoadedModel:
        _require_the_library()
        from portamento.families.whisper.transformers.runtime import loaded

        return loaded(model, device)

    def runtime(self, model: Model, threads: int) -> Decoder:
        _require_the_library()
        from portamento.families.whisper.transformers.runtime import runtime

        return runtime(model, threads)

    def native(self, model: Model) -> Any:
        _require_the_library()
        from portamento.families.whisper.transformers.runtime import network_of

        return network_of(model)


def _require_the_library() -> None:
    for package in ("torch", "transformers"):
        extras.require(package, "running a transformers model")
