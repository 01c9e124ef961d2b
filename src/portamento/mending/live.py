"""A live port's weights in a file. The file is verified by lending its values to the model, one run at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from portamento.backends.harness import Harness
from portamento.backends.live import runner_for
from portamento.backends.saved import saved_by
from portamento.errors import PortamentoError, some
from portamento.formats import writing
from portamento.formats.reading import open_checkpoint
from portamento.mending.draft import Draft
from portamento.mending.edits import Edit, NewValues, Remedy, Unwritable
from portamento.mending.values import as_stored, same_bits
from portamento.model import Arrays, Artifact, LoadedModel, Overrides, Rounding, Setting
from portamento.model.altered import Altered
from portamento.tensors import Held, Rounded, Tensor, Tensors


class State:
    """What the model's own framework saves and loads."""

    def __init__(self, port: Artifact) -> None:
        runner = runner_for(port.native(), Harness())
        saved, weights = saved_by(runner), runner.as_saved()
        if saved.opaque:
            raise PortamentoError(
                f"--fix can't write {some(saved.opaque)}, which the port saves in a form of its own",
                "If it is quantised, mend the model from before that. Without --fix, verify lists its faults.",
            )
        self.aliases = saved.paths
        """The runner's name for each. It has a tied weight only once."""
        self.tensors = {name: weights[path] for name, path in saved.paths.items()}
        self.packed = {path for path, tensor in port.weights().items() if isinstance(tensor, Rounded)}
        """Quantised weights, which are written as they are."""


class _Holding(Artifact):
    """The port with other values in some of its weights."""

    def __init__(self, port: Artifact, values: Arrays) -> None:
        self._port, self._values = port, values
        self._tensors: Tensors = {name: Held(array) for name, array in values.items()}
        self.assumptions, self.notes = port.assumptions, port.notes

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        loaded = self._port.load(device, threads)
        return replace(loaded, runner=Altered(loaded.runner, Overrides(weights=self._values)))

    def native(self) -> Any:
        return self._port.native()

    def weights(self) -> Tensors:
        return self._port.weights() | self._tensors

    def settings(self) -> Mapping[str, Setting]:
        return self._port.settings()

    def rounding(self) -> Rounding | None:
        rounding = self._port.rounding()
        if rounding is None or (without := rounding.without) is None:
            return rounding

        def unrounded(exact: Mapping[str, Tensor]) -> Artifact:
            return without({**self._tensors, **exact})

        rounded = {name: self._tensors.get(name, tensor) for name, tensor in rounding.tensors.items()}
        return replace(rounding, without=unrounded, tensors=rounded)


class LiveDraft(Draft):
    def __init__(self, port: Artifact, state: State, container: str, path: Path, tensors: Tensors) -> None:
        """Writes `tensors` at `path`."""
        self._port, self._state, self._container, self.entry = port, state, container, path.name
        self.folder = path.parent
        self.folder.mkdir()
        self._written = open_checkpoint(writing.write(path, container, tensors)).tensors
        if astray := set(self._written) ^ set(tensors):
            raise PortamentoError(f"{some(sorted(astray))} can't be named so in {container}", "Choose another suffix.")
        read = ((name, self._written[name].read()) for name in state.aliases)
        changed = {state.aliases[name]: one for name, one in read if not same_bits(one, state.tensors[name].read())}
        self.artifact = _Holding(port, changed)

    def edited(self, edits: Sequence[Edit], folder: Path) -> Draft:
        new = {edit.name: Held(edit.values) for edit in edits if isinstance(edit, NewValues)}
        return LiveDraft(self._port, self._state, self._container, folder / self.entry, self._written | new)

    def remedy(self, mend: Overrides, layer: str = "") -> Remedy:
        if unsaved := [name for name in mend.weights if name not in self._state.aliases.values()]:
            raise Unwritable(f"{some(unsaved)} is not in the port's state dict, so its code has to make it right")
        if packed := [name for name in mend.weights if name in self._state.packed]:
            raise Unwritable(f"{some(packed)} is quantised, so mend it in the float model, and quantise that again")
        edits = (
            NewValues(self.entry, name, as_stored(name, mend.weights[own], self._written[name]))
            for name, own in self._state.aliases.items()
            if own in mend.weights
        )
        return tuple(edit for edit in edits if not same_bits(edit.values, self._written[edit.name].read()))
