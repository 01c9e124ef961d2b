"""A model that is known only by its library's config: no renaming, and the library's own class to run it."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from portamento import extras
from portamento.errors import MissingExtra, PortamentoError
from portamento.families.checkpoint_artifact import CheckpointArtifact
from portamento.families.companions import check_for_adapter, narrowing_notes
from portamento.families.family import Family
from portamento.families.library.surrounded import LibrarySurroundings, kind_of
from portamento.families.weight_norms import with_norms_folded
from portamento.formats.text import read_settings
from portamento.model import Account, Artifact, Canonical, Decoder, LoadedModel, LoadOptions, Model, Setting, Stated
from portamento.model.facts import typed_choices
from portamento.model.model import Use
from portamento.recipes.ledger import Plan, unchanged
from portamento.targets.target import Target
from portamento.tasks import SIGNAL
from portamento.tensors import Checkpoint, Tensors

LANGUAGE = "language"
"""The key of --set that chooses among a model's language adapters."""
ADAPTER_WIDTH = "adapter_attn_dim"


@dataclass(frozen=True)
class Config:
    class_name: str
    settings: dict[str, Any]
    folder: Path | None
    """Where its tokenizer and preprocessor files are, if it came as a library's folder."""
    load_options: LoadOptions = field(default_factory=LoadOptions)


def library_of(settings: dict[str, Any]) -> str | None:
    return (
        "diffusers"
        if "_class_name" in settings
        else "transformers"
        if {"model_type", "architectures"} & set(settings)
        else None
    )


def class_in(settings: Mapping[str, Any]) -> str:
    """Empty if the config names none."""
    named = settings.get("_class_name") or settings.get("architectures") or ""
    return str(named[0] if isinstance(named, list) else named)


def may_be_installed(model: Model) -> bool:
    """Answered without importing the library, which would bring in torch and several hundred MiB."""
    try:
        library, torch = importlib.util.find_spec(model.layout), importlib.util.find_spec("torch")
    except (ImportError, ValueError):
        return False
    if library is None or torch is None or library.origin is None:
        return False
    return model.layout != "diffusers" or f'"{model.config.class_name}"' in Path(library.origin).read_text("utf-8")


def _installed_class(model: Model) -> Any:
    if not may_be_installed(model) or not extras.optional("torch") or not extras.optional(model.layout):
        return None
    from portamento.families.library.classes import find_class

    return find_class(model)


def _surroundings(model: Model, network: Any) -> LibrarySurroundings | None:
    if model.layout != "transformers":
        return None
    return LibrarySurroundings(
        kind_of(network), model.config.folder, network.config.to_dict(), model.config.load_options
    )


class LibraryArtifact(CheckpointArtifact):
    def surroundings(self) -> LibrarySurroundings | None:
        runner: Any = self.load().runner
        return _surroundings(self.model, runner.model)

    def listening(self, threads: int = 0) -> LoadedModel:
        surroundings = self.surroundings()
        return surroundings.listening(self.load(), None) if surroundings else self.load()

    def account(self, source: Canonical) -> Account | None:
        """Right folders of one class differ in their names: tied weights, saved buffers, a prefix, old spellings."""
        account = super().account(source)
        if account is None or set(source.tensors) == set(self.family.comparable(self.model)):
            return account
        try:
            LibraryFamily().checked(self.model)
        except PortamentoError:
            return account
        return None  # the class finds nothing amiss, so its weights are compared once it has loaded them

    def beside(self, other: Artifact) -> Artifact:
        same_library = isinstance(other, CheckpointArtifact) and other.model.layout == self.model.layout
        return self if same_library or not other.has_family else self._in_its_family() or self

    def decoder(self, threads: int = 0) -> Decoder | None:
        known = self._in_its_family()
        return known.decoder(threads) if known else None

    def _in_its_family(self) -> Artifact | None:
        """If one of ours knows it, and only left it to its class."""
        from portamento.families import recognise

        checkpoint, load_options = self.model.checkpoint, self.model.config.load_options
        family = recognise(checkpoint)
        if family is None or not family.defers(checkpoint, load_options) or family.is_beyond(checkpoint, load_options):
            return None
        model = family.read(checkpoint, load_options)
        return family.artifact(replace(model, as_saved=self.model.as_saved, edited=self.model.edited))


class LibraryFamily(Family):
    name = "library"

    def layout_of(self, checkpoint: Checkpoint) -> str | None:
        path = checkpoint.path.with_name("config.json")
        return library_of(read_settings(path)) if path.is_file() else None

    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        own = checkpoint.path.with_name("config.json")
        path = own if load_options.config is None or (load_options.gaps_only and own.is_file()) else load_options.config
        settings = read_settings(path)
        library = library_of(settings)
        if library is None:
            raise PortamentoError(
                f"{path} names no model class",
                "A diffusers config has `_class_name`; a transformers config has `model_type` and `architectures`.",
            )
        if settings.get("quantization_config"):
            raise PortamentoError(f"{path} is of a quantised model", "Give the model from before it was quantised.")
        choices = {LANGUAGE: str} if settings.get(ADAPTER_WIDTH) else {}
        typed_choices(load_options.settings, choices, "--set", "a model that is described by its config")
        config = Config(class_in(settings), settings, own.parent if path == own else None, load_options)
        notes = narrowing_notes(settings, checkpoint) if library == "transformers" and path == own else []
        notes += check_for_adapter(checkpoint)
        # The class reads its own config, and a port has it whole but for where it was loaded from.
        uses: dict[str, Use] = {"_name_or_path": "inert"}
        stated = tuple(Stated(path.name, key, value, uses.get(key, "read")) for key, value in settings.items())
        model = Model(self.name, library, checkpoint, config, None, notes=tuple(notes), as_saved=path == own)
        return replace(model, files=(path,), stated=stated)

    def canonical(self, model: Model) -> Plan:
        return unchanged(model.checkpoint.tensors)

    def tied(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> list[list[str]] | None:
        if library_of(dict(settings)) != "transformers":
            return []
        model = Model(self.name, "transformers", checkpoint, Config(class_in(settings), dict(settings), None), None)
        if (kind := _installed_class(model)) is None:
            return None
        from portamento.families.library.classes import tied_names

        return tied_names(model, kind)

    def comparable(self, model: Model) -> Tensors:
        return with_norms_folded(model.checkpoint)

    def artifact(self, model: Model) -> Artifact:
        return LibraryArtifact(self, model)

    def settings(self, model: Model) -> Mapping[str, Setting]:
        """Only the class knows their defaults. Without it the model can't be run either."""
        if (kind := _installed_class(model)) is None:
            return {}
        from portamento.families.library.settings import settings_of

        return settings_of(model, kind)

    def checked(self, model: Model) -> Plan:
        """The tensors to write, held strictly to the class where that is installed."""
        if kind := _installed_class(model):
            from portamento.families.library.classes import conform_to_class

            return conform_to_class(model, kind)
        plan = self.canonical(model)
        plan.notes.append(f"Names and shapes were not checked: {model.config.class_name} is not installed.")
        return plan

    def _class(self, model: Model) -> Any:
        if kind := _installed_class(model):
            return kind
        raise MissingExtra(
            f"{model.config.class_name or 'its class'} is not in an installed {model.layout}",
            "Code that comes with a model is never run. If the library has it: pip install 'portamento[torch]'",
        )

    def load(self, model: Model) -> Any:
        kind = self._class(model)
        from portamento.families.library.classes import load

        return load(model, kind)

    def exporters(self) -> Sequence[Target]:
        from portamento.families.library.exporters import EXPORTERS

        return EXPORTERS

    def loaded(self, model: Model, device: str | None = None) -> LoadedModel:
        network = self.load(model)
        from portamento.backends.modules import Harness
        from portamento.backends.torch.runner import TorchRunner
        from portamento.families.library.examples import examples

        description = f"{model.layout} {extras.versions()[model.layout]} {type(network).__name__}"
        runner = TorchRunner(network, Harness(description, device=device))
        loaded = LoadedModel(runner, SIGNAL, examples=examples(network))
        surroundings = _surroundings(model, network)
        return surroundings.around(loaded) if surroundings else loaded
