"""The models of one command, of which some may be the user's classes, and which of --weights each gets."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from portamento.errors import PortamentoError
from portamento.families import LIBRARY
from portamento.families.checkpoint_artifact import CheckpointArtifact
from portamento.families.library.exported import ClassExport
from portamento.formats.hub_files import WEIGHT_ENDINGS
from portamento.formats.reading import open_checkpoint
from portamento.model import Artifact, LoadOptions
from portamento.model.facts import typed_choices
from portamento.recipes.peft.adapter import is_whole_state
from portamento.sources.adapter_files import AdapterFiles
from portamento.sources.adapting import with_adapter
from portamento.sources.artifacts import open_artifact
from portamento.sources.classes import ClassArtifact
from portamento.sources.fitting import Misfit
from portamento.sources.probes import WAVEFORM_SETTINGS, listed, state_waveform
from portamento.sources.rates import stated_rate
from portamento.sources.source import Place, take_from
from portamento.sources.user_code import class_named
from portamento.tensors import Checkpoint, Rounded, Tensor
from portamento.tensors.dtypes import FLOAT32, DType, is_float
from portamento.verification.probe import Probe

Weights = Place | Sequence[Place | None] | None
"""One checkpoint, or one for each class in order. None or `none` leaves a class with what its code gave it."""


def with_classes(
    given: Sequence[Any],
    weights: Weights,
    load_options: LoadOptions,
    probe: Probe | None = None,
    share: bool = True,
    adapter: AdapterFiles | None = None,
) -> list[Any]:
    """`given`, with a ClassArtifact in place of each class that it names.

    With `share`, a single checkpoint is for every class, and otherwise for the first. The adapter is for the first
    of `given`, and is merged here if that is a class.
    """
    names = {place: named for place, one in enumerate(given) if (named := class_named(one))}
    files = listed(weights)
    _check_count(files, len(names))
    # A slip in a path is found before any code runs.
    checkpoints = [None if _is_none(file) else open_checkpoint(file) for file in files]
    models = list(given)
    built: list[ClassArtifact] = []
    for number, (place, named) in enumerate(names.items()):
        models[place] = artifact = ClassArtifact(named, probe.constants if probe else {})
        if (len(files) > 1 or adapter) and any(artifact.native() is other.native() for other in built):
            raise PortamentoError(
                f"{named} is one object on both sides, so it can't hold two sets of weights",
                "Name its class, or a function that builds a new one.",
            )
        built.append(artifact)
        options = load_options.for_port() if number else load_options
        pending = adapter if place == 0 else None
        if number < len(checkpoints) and (checkpoint := checkpoints[number]) is not None:
            if pending and is_whole_state(checkpoint):
                _fill_merged(checkpoint, artifact, options, pending)
                continue
            artifact.fill(checkpoint, options)
        elif share and len(checkpoints) == 1 and checkpoints[0] is not None:
            _share(checkpoints[0], artifact, options)
        if pending:
            artifact.adapt(pending)
    if load_options.take and len(built) == len(given) and not files:
        raise PortamentoError("--take chooses among the tensors of --weights, which was not given", "Give both.")
    return models


def _fill_merged(state: Checkpoint, artifact: ClassArtifact, load_options: LoadOptions, adapter: AdapterFiles) -> None:
    source = with_adapter(take_from(state, load_options), adapter, load_options)
    artifact.fill(replace(state, tensors=source.plan.tensors, groups=frozenset()), replace(load_options, take=None))
    artifact.notes = (*artifact.notes, *source.adapter_notes)


def _is_none(file: Place | None) -> bool:
    return file is None or (str(file) == "none" and not Path(file).exists())


def _check_count(files: list[Any], classes: int) -> None:
    if files and not classes:
        raise PortamentoError(
            "--weights is loaded into a class, and no class was named",
            "Name yours as FILE.py:NAME or MODULE:NAME, or give the checkpoint itself as the model.",
        )
    if len(files) > 1 and len(files) != classes:
        raise PortamentoError(
            f"--weights was given {len(files)} times, for {classes} {'class' if classes == 1 else 'classes'}",
            "Give it once, or once for each class in their order.",
        )


def _share(checkpoint: Checkpoint, artifact: ClassArtifact, load_options: LoadOptions) -> None:
    """Weights that a port's own code loads are part of the port. To load over them would hide a fault in them."""
    if source := _loaded_from(artifact, checkpoint):
        artifact.notes = (
            f"{artifact.named} keeps the weights that its own code gave it, which come from {source.path.name}. "
            "To load others, give --weights twice.",
        )
        return
    try:
        artifact.fill(checkpoint, load_options)
    except Misfit as misfit:
        advice = (
            "One --weights is for both classes. Give a second for this one, or `--weights none` if it loads its own."
        )
        raise Misfit(misfit.problem, *misfit.advice, advice) from None


def _loaded_from(artifact: ClassArtifact, shared: Checkpoint) -> Checkpoint | None:
    # Native code reads a file unseen, so a function is also held to the shared one.
    candidates = [] if artifact.is_class else [shared]
    for path in artifact.read:
        if path.suffix in WEIGHT_ENDINGS:
            with suppress(PortamentoError):
                candidates.append(open_checkpoint(path))
    floats = [one for one in artifact.weights().values() if is_float(one.dtype) and not isinstance(one, Rounded)]
    dtypes = {tensor.dtype for tensor in floats}
    own = _fingerprints(floats, {FLOAT32}) if candidates else set()
    return next((one for one in candidates if 2 * len(own & _fingerprints(one.values(), dtypes)) > len(own)), None)


def _fingerprints(tensors: Iterable[Tensor], dtypes: Collection[DType]) -> set[tuple[int, int]]:
    """Of their values as each of these dtypes holds them, and the same in any layout."""
    found = set()
    for tensor, dtype in product(tensors, dtypes):
        if is_float(tensor.dtype) and tensor.size:
            values = tensor.read().astype(dtype).astype(FLOAT32)
            if np.ptp(values):  # a new layer's ones and zeros say nothing of where it came from
                found.add((values.size, int(values.view(np.uint32).sum(dtype=np.uint64))))
    return found


def open_model(
    given: Any, load_options: LoadOptions, probe: Probe | None = None, adapter: AdapterFiles | None = None
) -> Artifact:
    """For one of what `with_classes` returns."""
    artifact = given if isinstance(given, ClassArtifact) else open_artifact(given, load_options, probe, adapter=adapter)
    if probe is not None:
        stored = given.weights_file if isinstance(given, ClassArtifact) else getattr(artifact, "checkpoint", None)
        if probe.inputs is None and (rate := stated_rate(artifact, stored)):
            probe.stated_rates.append(rate)
        state_waveform(probe, load_options.settings)
    return artifact


def meant_beside(artifact: Artifact, other: Artifact) -> Artifact:
    """One file of several stands for its whole model only beside a model that is known to be whole."""
    if isinstance(other, ClassExport) and isinstance(artifact, CheckpointArtifact):
        model = artifact.model
        if artifact.family.exported_as(model.checkpoint, LoadOptions()) == "class" and (model.as_saved or model.edited):
            by_class = LIBRARY.read(model.checkpoint, LoadOptions())
            return LIBRARY.artifact(replace(by_class, as_saved=model.as_saved, edited=model.edited, notes=model.notes))
    return artifact.beside(other) if other.has_family or other.settings() else artifact.alone(())


def refuse_idle_settings(load_options: LoadOptions, *models: Artifact) -> None:
    if not any(model.has_family for model in models):
        typed_choices(load_options.settings, WAVEFORM_SETTINGS, "--set", "a model of no known family")


def checkpoint_of(given: Any, weightless: bool = False) -> Checkpoint:
    """For one of what `with_classes` returns."""
    return given.checkpoint() if isinstance(given, ClassArtifact) else open_checkpoint(given, weightless)


def notes_of(*given: Any) -> list[str]:
    """Where the classes among them got their weights."""
    return list(dict.fromkeys(note for one in given if isinstance(one, ClassArtifact) for note in one.notes))


def refuse_class(given: Any, command: str) -> None:
    """For a command that decodes. The class is not run."""
    if named := class_named(given):
        raise PortamentoError(
            f"{command} needs a model's labels and front end, which a class such as {named} doesn't state",
            "Give a checkpoint, a folder or an export of a known family. `verify` and `trace` take a class.",
        )
