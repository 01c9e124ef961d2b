"""The hidden folder beside an output, where it is built and from where it is moved in.

Every move can be undone from what is on the disk, so the run after a kill puts the older output back.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from portamento.errors import PortamentoError, some
from portamento.formats.folders import files_under
from portamento.formats.signals import uninterrupted

_ENDING = ".partial"


def stamp(path: Path) -> list[int] | None:
    """Changes when the file does, and not when it is moved. None if there is no such file."""
    try:
        found = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [found.st_ino, found.st_size, found.st_mtime_ns]


def _prune(root: Path, names: Iterable[str]) -> None:
    """Remove the folders that these files' going has left empty."""
    for name in names:
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (root / parent).rmdir()


def _move(name: str, start: Path, end: Path) -> None:
    (end / name).parent.mkdir(parents=True, exist_ok=True)
    (start / name).rename(end / name)


class Partial:
    def __init__(self, output: Path) -> None:
        """`output` is absolute, and has no link in it."""
        self.output = output
        self.folder = output.with_name(f".{output.name}{_ENDING}")
        self.new = self.folder / "new" / output.name
        self._lock = self.folder / "lock"
        self._older = self.folder / "older"  # the whole older output
        self._aside = self.folder / "aside"  # or some of its files
        self._journal = self.folder / "moving.json"  # there for as long as a merge is unfinished

    @contextmanager
    def held(self) -> Iterator[None]:
        """Raises filelock's Timeout if another run holds it."""
        from filelock import FileLock  # slow to import, and most commands write nothing

        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)  # the output may be private
        own = (self.new.parent, self._lock, self._older, self._aside, self._journal)
        if strangers := sorted(path.name for path in self.folder.iterdir() if path not in own):
            raise PortamentoError(
                f"{self.folder} is where {self.output.name} would be built, and it holds {some(strangers)}",
                "Move that folder away, or choose another name for the output.",
            )
        with FileLock(self._lock, timeout=0):
            try:
                self._undo()
                self.new.parent.mkdir()
                yield
            finally:
                with uninterrupted():
                    self._undo()
                    shutil.rmtree(self.folder, ignore_errors=True)

    def replace(self) -> None:
        """Put the new output where there is nothing, a file or an empty folder."""
        if self.output.exists() and (self.output.is_dir() or self.new.is_dir()):
            self.output.rename(self._older)
        self.new.replace(self.output)

    def merge(self, outgoing: Sequence[str], incoming: Sequence[str]) -> None:
        """Exchange files of the older folder for the new ones, in this order, and touch no other."""
        with self._journal.open("w", encoding="utf-8") as journal:
            json.dump({name: stamp(self.new / name) for name in incoming}, journal)
            journal.flush()
            os.fsync(journal.fileno())
        for name in outgoing:
            _move(name, self.output, self._aside)
        for name in incoming:
            _move(name, self.new, self.output)
        self._journal.unlink()
        _prune(self.output, outgoing)

    def _undo(self) -> None:
        """Put back an older output that was stepping aside, and drop everything else."""
        if self._older.exists() and not os.path.lexists(self.output):
            self._older.rename(self.output)
        if self._journal.exists():
            self._undo_merge()
            self._journal.unlink()
        if self._older.is_file():
            self._older.unlink()
        for folder in (self._older, self._aside, self.new.parent):
            shutil.rmtree(folder, ignore_errors=True)

    def _undo_merge(self) -> None:
        try:
            incoming = json.loads(self._journal.read_bytes())
        except ValueError:  # it was cut off, so nothing had moved yet
            return
        arrived = [name for name, new in incoming.items() if new and stamp(self.output / name) == new]
        for name in reversed(arrived):
            (self.output / name).unlink()
        for name in files_under(self._aside):
            if not os.path.lexists(self.output / name):
                _move(name, self._aside, self.output)
        _prune(self.output, incoming)


def clear_abandoned(folder: Path) -> None:
    """Undo and remove what killed runs left beside any output in this folder."""
    for left in folder.glob(f".?*{_ENDING}/new"):
        name = left.parent.name.removeprefix(".").removesuffix(_ENDING)
        # One that is in use, or isn't ours, is left alone.
        with suppress(OSError, PortamentoError):
            if left.with_name("lock").is_file() and not left.parent.is_symlink():
                with Partial(folder / name).held():
                    pass
