"""Open what the user named, and recognise the model in it."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError, some
from portamento.families import FAMILIES, LIBRARY, recognise
from portamento.families.family import Family
from portamento.formats.graph_files import JoinedGraphs
from portamento.formats.reads import note_read
from portamento.model import LoadOptions, Model
from portamento.recipes.conform import look_inside
from portamento.recipes.ledger import Plan, unchanged
from portamento.recipes.select import select
from portamento.tensors import Checkpoint

Place = str | os.PathLike[str]


def load_options_of(
    take: str | None, config: Place | None, vocab: Place | None, settings: Mapping[str, Any] | None
) -> LoadOptions:
    for flag, place in (("--config", config), ("--vocab", vocab)):
        if place is not None and not Path(place).is_file():
            raise PortamentoError(f"{flag} {place} is not a file", "Check the path.")
    note_read(place for place in (config, vocab) if place)
    return LoadOptions(take, Path(config) if config else None, Path(vocab) if vocab else None, settings or {})


@dataclass(frozen=True)
class Adapted:
    """What merging an adapter has made of a source's files."""

    files: tuple[Path, ...]
    """The adapter's config and tensors."""
    origins: Mapping[Path, Path]
    """If `whole` now lies in a folder of links: the user's file that each stands for."""
    replaces_config: bool
    """That folder has the config, brought up to date, even if --config named it."""
    notes: tuple[str, ...]
    language: str | None = None
    """Whose adapter it got, if it has one for each language."""

    def with_own_paths(self, message: str) -> str:
        for link, origin in self.origins.items():
            message = message.replace(str(link), str(origin))
        return message


@dataclass(frozen=True)
class Source:
    whole: Checkpoint
    plan: Plan
    """From everything in the file to the model's own tensors."""
    composed: bool = False
    """Several sources, under prefixes."""
    adapted: Adapted | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        return replace(self.whole, tensors=self.plan.tensors)

    @property
    def altered(self) -> bool:
        return any(entry.action != "kept" for entry in self.plan.ledger)

    @property
    def adapter_notes(self) -> tuple[str, ...]:
        return self.adapted.notes if self.adapted else ()

    def family(self, load_options: LoadOptions, among: Collection[str] | None = None) -> Family | None:
        """The family to read it as: one of `among`, or else one that can be run."""
        family = recognise(self.checkpoint)
        suits = family is not None and (family.runs if among is None else family.name in among)
        if family and suits and not family.defers(self.checkpoint, load_options):
            return family
        # A config beside the file describes the whole file, not a part of it nor several files together.
        whole = not load_options.take or (load_options.gaps_only and not self.altered)
        described = load_options.config or (whole and not self.composed and LIBRARY.layout_of(self.checkpoint))
        if described and (among is None or LIBRARY.name in among):
            return LIBRARY
        return family if suits or among is None else None

    def read(self, family: Family, load_options: LoadOptions) -> Model:
        if self.adapted is None:
            model = family.read(self.checkpoint, load_options)
            return replace(model, as_saved=model.as_saved and not self.altered)
        if self.adapted.replaces_config:
            load_options = replace(load_options, config=None)
        try:
            model = family.read(self.checkpoint, load_options)
        except PortamentoError as error:
            problem, *advice = map(self.adapted.with_own_paths, (error.problem, *error.advice))
            raise PortamentoError(f"with the adapter, {problem}", *advice) from error
        notes = (*self.adapted.notes, *map(self.adapted.with_own_paths, model.notes))
        return replace(model, as_saved=False, edited=True, notes=notes)


CLASS = "class"
"""The format of the tensors of a user's class. They are all the model's, and --take has chosen them already."""


def take_from(whole: Checkpoint, load_options: LoadOptions) -> Source:
    if not whole:
        raise PortamentoError(f"{whole.path} holds no tensors", "Give the file with the model's weights.")
    if whole.format == CLASS:
        return Source(whole, unchanged(dict(whole)))
    return Source(whole, select(whole, load_options.take, if_present=load_options.gaps_only))


def unknown_architecture(checkpoint: Checkpoint, *advice: str) -> PortamentoError:
    if isinstance(checkpoint, JoinedGraphs):
        return PortamentoError(
            f"{some(checkpoint.graphs)} are graphs, which can be run and verified, and not read back into a model",
            "Give the model that they were exported from.",
        )
    known = ", ".join(name for name in FAMILIES if name != LIBRARY.name)
    return PortamentoError(
        f"{checkpoint.path.name} is of an unknown architecture: its tensors fit none of the families ({known})",
        *advice,
        look_inside(checkpoint.path),
    )
