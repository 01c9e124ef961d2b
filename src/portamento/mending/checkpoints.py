"""A draft of a checkpoint. A library renames, ties and folds what it loads, so weights are traced by their values."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from portamento.errors import some
from portamento.families.checkpoint_account import StoredLayout
from portamento.families.checkpoint_artifact import CheckpointArtifact
from portamento.families.weight_norms import find_weight_norms, unfolded, with_norms_folded
from portamento.formats import patching, writing
from portamento.formats.reading import open_checkpoint, read_file
from portamento.mending.draft import by_layer
from portamento.mending.edits import NewAttribute, NewValues, Remedy, Unwritable
from portamento.mending.files import FileDraft
from portamento.mending.values import as_stored, differing, same_bits
from portamento.model import Arrays, Artifact, Overrides
from portamento.recipes.select import select
from portamento.tensors import Checkpoint, Held, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT32
from portamento.verification.matching.names import resemblance

_FOLDED_ALIKE = 1e-4  # two foldings of one weight norm


def _alike(a: Tensor, b: Tensor, share: float = 0.0) -> bool:
    if a.shape != b.shape:
        return False
    return bool(np.allclose(a.read().astype(FLOAT32), b.read().astype(FLOAT32), share, 0, equal_nan=True))


def _namesakes(name: str, among: Tensors) -> list[str]:
    """The same name, or the same but for a prefix."""
    prefixed = [other for other in among if other.endswith(f".{name}") or name.endswith(f".{other}")]
    return [name] if name in among else prefixed


def _homes(name: str, loaded: Tensors, stored: Tensors, share: float = 0.0) -> list[str]:
    """Where a loaded weight is stored. A tied one may be stored twice, and loaded from either."""
    alike = {other: tensor for other, tensor in stored.items() if _alike(tensor, loaded[name], share)}
    unclaimed = [other for other in alike if not _namesakes(other, loaded)]
    home = max(_namesakes(name, alike) or unclaimed, key=lambda other: resemblance(name, other), default=None)
    if home is None:
        return []
    only_one = sum(_alike(tensor, loaded[name], share) for tensor in loaded.values()) == 1
    return list(dict.fromkeys([home, *(unclaimed if only_one and np.ptp(loaded[name].read()) else [])]))


class CheckpointDraft(FileDraft):
    artifact: CheckpointArtifact

    @cached_property
    def _whole(self) -> Checkpoint:
        return open_checkpoint(self.artifact.model.checkpoint.path)

    @cached_property
    def _shard_of(self) -> dict[str, str]:
        shards = self._whole.files or (self._whole.path,)
        return {name: self._inside(path) for path in shards for name in read_file(path)}

    def remedy(self, mend: Overrides, layer: str = "") -> Remedy:
        if not mend.weights:
            return ()
        loaded, stored = self.artifact.load().runner.weights(), self.artifact.model.checkpoint.tensors
        placed: Arrays = {}
        homeless = []
        for name, values in mend.weights.items():
            homes = _homes(name, loaded, stored) if name in loaded else []
            placed |= dict.fromkeys(homes, values)
            homeless += [] if homes else [name]
        if not homeless:
            return self._stored(placed)
        # Only one of the two has the weight norm folded.
        norms = find_weight_norms(loaded)
        folded_name = {part: name for name, norm in norms.items() for part in (norm.gain, norm.direction)}
        placed = {}
        mended = with_norms_folded(loaded | {name: Held(values) for name, values in mend.weights.items()})
        loaded, stored = with_norms_folded(loaded), with_norms_folded(stored)
        for name in dict.fromkeys(folded_name.get(name, name) for name in mend.weights):
            if name not in loaded or not (homes := _homes(name, loaded, stored, _FOLDED_ALIKE)):
                raise Unwritable(f"{name} is not stored as it is used, so its place in the checkpoint is unknown")
            placed |= dict.fromkeys(homes, mended[name].read())
        return self._stored(placed)

    def accounted(self, reference: Artifact) -> list[Remedy]:
        source, model = reference.canonical(), self.artifact.model
        if source is None or source.family != model.family:
            return []
        wanted = StoredLayout(self.artifact.family, model).holding(source.tensors)
        return [self._stored(layer) for layer in by_layer(differing(with_norms_folded(model.checkpoint), wanted))]

    def _stored(self, weights: Arrays) -> Remedy:
        """From the model's names, with weight norms folded or not, to the file's."""
        model = self.artifact.model
        norms = find_weight_norms(model.checkpoint)
        parts: Arrays = {}
        for name, values in weights.items():
            if norm := norms.get(name):
                old = model.checkpoint[norm.gain], model.checkpoint[norm.direction]
                parts |= _weight_norm(Held(values.astype(FLOAT32)), *old, norm.gain, norm.direction)
            else:
                parts[name] = values
        if worked_in := [name for name in parts if name in model.folded]:
            raise Unwritable(f"{some(worked_in)} has the setting {model.folded[worked_in[0]]} worked into it")
        plan = select(self._whole, self._load_options.take, if_present=True)
        edits = []
        for name, values in parts.items():
            (own,) = plan.origin(name)
            edits.append(NewValues(self._shard_of[own], own, as_stored(own, values, self._whole[own])))
        return tuple(edit for edit in edits if not same_bits(edit.values, self._whole[edit.name].read()))

    def _edit_network(self, edits: Sequence[NewValues | NewAttribute], folder: Path) -> list[str]:
        notes = []
        for file in dict.fromkeys(edit.file for edit in edits):
            values = {edit.name: edit.values for edit in edits if edit.file == file and isinstance(edit, NewValues)}
            old = read_file(self.folder / file)
            if not _patched(old, values, folder / file):
                _rewrite(old, values, folder / file)
                notes.append(f"{file} was written anew, with its tensors and none of its library's bookkeeping.")
        return notes


def _weight_norm(weight: Tensor, gain: Tensor, direction: Tensor, gain_name: str, direction_name: str) -> Arrays:
    """Whichever of the two is right already stays as it is, unless it is damaged."""
    stored = {gain_name: gain, direction_name: direction}
    new_gain, new_direction = unfolded(weight, gain, direction)
    if not (np.isfinite(new_direction.read()).all() and new_direction.read().any()):
        new_gain, new_direction = unfolded(weight, Held(np.ones(gain.shape, FLOAT32)), weight)
    return differing(stored, {gain_name: new_gain, direction_name: new_direction})


def _patched(old: Checkpoint, values: Arrays, path: Path) -> bool:
    """Whether the values could be put in place, in this copy of the old file."""
    if not all(patching.can_patch(old[name]) for name in values):
        return False
    patching.patch(read_file(path), values)
    # Two tensors may be one storage, and be meant to differ.
    found = read_file(path).items()
    return all(same_bits(tensor.read(), values[name] if name in values else old[name].read()) for name, tensor in found)


def _rewrite(old: Checkpoint, values: Arrays, path: Path) -> None:
    container = old.format.removesuffix("-legacy")
    if container not in writing.CONTAINERS or old.settings or (old.groups and container != "msgpack"):
        raise Unwritable(
            f"{some(values)} can't be changed where it lies in {path.name}, which holds more than a plain state dict"
        )
    writing.write(path, container, old.tensors | {name: Held(array) for name, array in values.items()})
