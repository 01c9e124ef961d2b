"""A draft of a port that is files: what checkpoints and graphs have in common."""

import os
import shutil
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from portamento.formats.folders import files_under
from portamento.formats.text import json_text, read_settings
from portamento.mending.draft import Draft
from portamento.mending.edits import ABSENT, Edit, NewAttribute, NewFile, NewSetting, NewValues
from portamento.model import LoadOptions
from portamento.sources.artifacts import open_artifact
from portamento.verification.probe import Probe


class FileDraft(Draft):
    def __init__(self, folder: Path, entry: str, load_options: LoadOptions, probe: Probe, holds_settings: bool) -> None:
        self.folder, self.holds_settings = folder, holds_settings
        self.entry, self._load_options, self._probe = entry, load_options, probe
        self.artifact = open_artifact(folder / entry, load_options, probe)

    @abstractmethod
    def _edit_network(self, edits: Sequence[NewValues | NewAttribute], folder: Path) -> list[str]:
        """In place, in copies of the artifact's files. Returns a note for whatever those then lose."""

    def _inside(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def edited(self, edits: Sequence[Edit], folder: Path) -> Draft:
        in_network = [edit for edit in edits if isinstance(edit, (NewValues, NewAttribute))]
        changing = {edit.file for edit in edits}
        if in_network:
            changing |= set(map(self._inside, self.artifact.files))
        for name in files_under(self.folder):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            # Drafts share the files that they agree on. None of them is the port's own.
            (shutil.copy if name in changing else _share)(self.folder / name, folder / name)
        notes = self._edit_network(in_network, folder)
        for edit in edits:
            if isinstance(edit, NewFile):
                (folder / edit.file).write_bytes(edit.data)
            elif isinstance(edit, NewSetting):
                _change_setting(folder / edit.file, edit.keys, edit.value)
                if not edit.file.endswith(".json") and b"#" in (self.folder / edit.file).read_bytes():
                    notes.append(f"{edit.file} was written anew, without its comments.")
        draft = type(self)(folder, self.entry, self._load_options, self._probe, self.holds_settings)
        draft.notes = tuple(dict.fromkeys([*self.notes, *notes]))
        return draft


def _share(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has links
        shutil.copy(source, target)


def _change_setting(path: Path, keys: tuple[str, ...], value: Any) -> None:
    settings = branch = read_settings(path)
    for key in keys[:-1]:
        branch = branch[key]
    if value is ABSENT:
        branch.pop(keys[-1], None)
    else:
        branch[keys[-1]] = value
    in_json = path.suffix == ".json"
    text = json_text(settings) if in_json else yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    path.write_text(text, encoding="utf-8")
