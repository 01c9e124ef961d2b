"""Temporary folders that don't outlive a kill for long: the next command clears them."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_PREFIX = "portamento-"
_LOCK, _MARK = "lock", ".scratch"

_UNMARKED_FILES = {"spool", "largest.onnx", "listening.onnx", "switched.onnx"}
_UNMARKED_SECONDS = 24 * 3600


def _lock_of(folder: Path) -> Any:
    from filelock import FileLock  # slow to import, and every command looks for leftovers

    return FileLock(folder / _LOCK, timeout=0, thread_local=False)


class Scratch(tempfile.TemporaryDirectory[str]):
    """It is locked for as long as its process lives, which is how a later one knows that it was abandoned."""

    def __init__(self) -> None:
        super().__init__(prefix=_PREFIX)
        self._lock = _lock_of(Path(self.name))
        self._lock.acquire()
        Path(self.name, _MARK).touch()

    def cleanup(self) -> None:
        self._lock.release()
        super().cleanup()


def _is_abandoned(folder: Path) -> bool:
    if (folder / _MARK).exists():
        with _lock_of(folder):
            return True
    # Version 0.1.0 took no lock, so its folders are known by what they hold and by their age.
    files = list(folder.iterdir())
    if not files or not all(file.name.removesuffix(".data") in _UNMARKED_FILES for file in files):
        return False
    return time.time() - max(file.stat().st_mtime for file in files) > _UNMARKED_SECONDS


def clear_abandoned_scratch() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*{os.sep}"):
        with suppress(OSError):  # it is in use, or another user's
            if _is_abandoned(folder):
                shutil.rmtree(folder)
