"""What the output will be made of, and the outputs and ports that are refused before any work is done."""

import shutil
import stat
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from portamento.backends.live import LiveArtifact
from portamento.errors import PortamentoError, some
from portamento.families.checkpoint_artifact import CheckpointArtifact
from portamento.formats import writing
from portamento.formats.folders import USUAL_NAMES, companions_of, files_under
from portamento.formats.graph_files import SUBFOLDER
from portamento.formats.guard import ELSEWHERE, real
from portamento.formats.reads import only_looking
from portamento.formats.text import read_settings
from portamento.mending.checkpoints import CheckpointDraft
from portamento.mending.draft import Draft
from portamento.mending.files import FileDraft
from portamento.mending.live import LiveDraft, State
from portamento.model import Artifact, LoadOptions
from portamento.tensors import Checkpoint
from portamento.verification.probe import Probe

_CONTAINERS = {
    ".safetensors": "safetensors",
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), "torch"),
    ".npz": "npz",
    ".pdparams": "pdparams",
    ".msgpack": "msgpack",
}
_KINDS = _CONTAINERS | {".onnx": "onnx", ".tflite": "litert", ".mlmodel": "coreml", ".mlpackage": "coreml"}
_TORCH = ("torch", "torch-legacy", "lightning", "torchscript")
_BUNDLES = (".mlpackage", ".mlmodelc")
_HISTORY = (".git", ".cache")


class MendedOutput(ABC):
    def __init__(self, output: Path) -> None:
        self.output = output
        self.is_folder = False
        self.data: Path | None = None
        """A second output, beside the first: a graph's external data."""
        self.reads_otherwise = False
        """It will lie beside other files than the port does, so an unchanged copy may get another verdict."""
        self.notes: list[str] = []

    @abstractmethod
    def first_draft(self, folder: Path, probe: Probe) -> Draft:
        """A copy of the port, as it would be read in the output's place."""


class _Weights(MendedOutput):
    """For a live port."""

    def __init__(self, output: Path, port: Artifact) -> None:
        super().__init__(output)
        if output.suffix not in _CONTAINERS:
            raise PortamentoError(
                f"--fix {output} has no suffix that says how to store a live model's weights",
                f"End it with one of {', '.join(_CONTAINERS)}.",
            )
        self._port, self._state, self._container = port, State(port), _CONTAINERS[output.suffix]
        writing.check_writable(self._container, self._state.tensors)

    def first_draft(self, folder: Path, probe: Probe) -> Draft:
        return LiveDraft(self._port, self._state, self._container, folder / self.output.name, self._state.tensors)


class _Copy(MendedOutput):
    def __init__(self, output: Path, port: Artifact, checkpoint: Checkpoint, load_options: LoadOptions) -> None:
        super().__init__(output)
        self._port, self._checkpoint, self._load_options = port, checkpoint, load_options
        self._home = checkpoint.path.parent
        if self._home.name == SUBFOLDER and any(path.parent == self._home.parent for path in port.files):
            self._home = self._home.parent
        self._kind = "torch" if checkpoint.format in _TORCH else checkpoint.format
        named = getattr(getattr(port, "model", None), "files", ())
        found = [path for path in named if path not in (load_options.config, load_options.vocab) or self._has(path)]
        self._settings = {self._inside(path) if self._has(path) else path.name: path for path in found}
        """What it is read with, by its name in the output. A config may point to a file outside its folder."""
        several = len(set(port.files) - set(checkpoint.files if self._kind == "onnx" else ())) > 1
        own_suffix = bool(output.suffix) and output.suffix == checkpoint.path.suffix
        self.is_folder = not own_suffix and output.suffix not in _KINDS
        if not self.is_folder:
            self._check_file(own_suffix, several)
        elif not (checkpoint.named_by_folder or several or self._settings or companions_of([self._home])):
            raise self._misfit("one file", f"End it with {checkpoint.path.suffix or 'a suffix'}.")

    def _has(self, path: Path) -> bool:
        return path.is_relative_to(self._home) and ".." not in path.relative_to(self._home).parts

    def _inside(self, path: Path) -> str:
        return path.relative_to(self._home).as_posix()

    def _misfit(self, what: str, advice: str) -> PortamentoError:
        return PortamentoError(f"--fix {self.output} doesn't fit the port, which is {what}", advice)

    def _check_file(self, own_suffix: bool, several: bool) -> None:
        as_folder = f"Name a folder, such as {self.output.with_suffix('')}."
        moves = real(self.output.parent) != real(self._home)
        if self._checkpoint.named_by_folder or several:
            raise self._misfit("a folder" if self._checkpoint.named_by_folder else "several files", as_folder)
        if not own_suffix and _KINDS[self.output.suffix] != self._kind:
            advice = f"End it with {self._checkpoint.path.suffix}: the mended port keeps its format."
            raise self._misfit(f"a file in {self._kind}'s format", advice)
        if moves and self._settings:
            raise self._misfit(f"read with {some(self._settings)} beside it", as_folder)
        self.reads_otherwise = moves and bool(_beside(self._home) or _beside(self.output.parent))
        if self._checkpoint.files:
            self.data = self.output.with_name(f"{self.output.name}.data")

    def _carried(self) -> dict[str, Path]:
        """The files of a folder output, by their paths inside it."""
        names = self._settings | {self._inside(path): path for path in (*self._port.files, *_beside(self._home))}
        if brought := [str(path) for path in names.values() if not self._has(path)]:
            self.notes.append(f"Copied in from outside the port's folder: {some(brought)}.")
        if not self._checkpoint.named_by_folder:
            return names
        everything = [name for name in files_under(self._home) if name not in names]
        rivals = [name for name in everything if name in USUAL_NAMES]
        for index in [name for name in rivals if name.endswith(".index.json")]:
            rivals += sorted(set(map(str, read_settings(self._home / index).get("weight_map", {}).values())))
        if rivals:
            self.notes.append(f"Left out, as other copies of the weights that are not mended: {some(rivals, 6)}.")
        unread = [name for name in everything if name.split("/")[0] in _HISTORY or not (self._home / name).is_file()]
        if unread:
            tops = dict.fromkeys(name.split("/")[0] for name in unread)
            self.notes.append(f"Left out, as history, caches or links to no file: {some(tops)}.")
        left_out = {*rivals, *unread}
        return names | {name: self._home / name for name in everything if name not in left_out}

    def first_draft(self, folder: Path, probe: Probe) -> Draft:
        source = self._checkpoint.path
        if self.is_folder:
            _copy(self._carried(), folder)
            entry = "" if self._checkpoint.named_by_folder else self._inside(source)
        else:
            around = self.output.parent
            with only_looking():
                _copy(self._settings | {path.relative_to(around).as_posix(): path for path in _beside(around)}, folder)
            entry = self.output.name
            self._copy_file(source, folder / entry)
            if stay := some(path.name for path in _beside(self._home)):
                self.notes.append(f"The output is one file, without {stay}. Name a folder to copy and mend those too.")
        return self._draft_class()(folder, entry, self._load_options, probe, holds_settings=self.is_folder)

    def _copy_file(self, source: Path, target: Path) -> None:
        if self.data is None:
            _copy({target.name: source}, target.parent)
            return
        from portamento.backends.onnx.editing import OnnxFile

        file = OnnxFile(source)
        file.gather_external_data(target.with_name(self.data.name))
        file.save(target)

    def _draft_class(self) -> type[FileDraft]:
        if self._kind != "onnx":
            return CheckpointDraft
        from portamento.mending.graphs import GraphDraft

        return GraphDraft


def _beside(folder: Path) -> list[Path]:
    """The files of settings and labels that a model in this folder is read with."""
    found = companions_of([folder]) if folder.is_dir() else []
    return sorted(path for path in found if path.is_file() and ".onnx" not in path.name and path.suffix != ".md")


def _copy(files: Mapping[str, Path], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
        (folder / name).chmod(stat.S_IMODE(source.stat().st_mode) | stat.S_IWUSR)  # as private as it was


def _checkpoint_of(artifact: Artifact) -> Checkpoint | None:
    if isinstance(artifact, CheckpointArtifact):
        return artifact.model.checkpoint
    if isinstance(named := getattr(artifact, "named", None), Checkpoint):  # one of several precisions in its folder
        return named
    if export := getattr(artifact, "export", None):
        first: Checkpoint = export.first
        return replace(first, named_by_folder=first.named_by_folder or len(export.files) > 1)
    checkpoint = getattr(artifact, "checkpoint", None)
    return checkpoint if isinstance(checkpoint, Checkpoint) else None


def refuse_inside(output: Path, side: str, artifact: Artifact) -> None:
    """A file that is added to a model's folder changes that model."""
    checkpoint = _checkpoint_of(artifact)
    folders = [parent for path in artifact.files for parent in path.parents if parent.suffix in _BUNDLES]
    if checkpoint is not None and checkpoint.named_by_folder:
        folders.append(checkpoint.path.parent)
    for folder in folders:
        if real(output).is_relative_to(real(folder)):
            raise PortamentoError(f"--fix {output} would write into the {side}, {folder}", ELSEWHERE)


def destination_of(output: Path, port: Artifact, load_options: LoadOptions) -> MendedOutput:
    if isinstance(port, LiveArtifact):
        return _Weights(output, port)
    checkpoint = _checkpoint_of(port)
    if checkpoint is not None and checkpoint.format in (*_TORCH, *writing.CONTAINERS, "onnx"):
        return _Copy(output, port, checkpoint, load_options)
    raise PortamentoError(
        f"--fix can't write a port like {port.files[0]}: it writes checkpoints, folders, ONNX files and live weights",
        "Mend the model that this was made from, and make it again. Without --fix, verify lists its faults.",
    )
