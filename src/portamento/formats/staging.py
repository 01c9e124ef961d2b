"""Build an output beside its place and move it in at the end, so that a failure leaves nothing behind."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from portamento.errors import PortamentoError


def check_output(output: Path, inputs: Iterable[Path], force: bool) -> None:
    place = output.resolve()
    for path in inputs:
        homes = (path.resolve(), path.parent.resolve() / path.name)  # a link's target, and the link
        if any(home.is_relative_to(place) for home in homes) or (
            place.exists() and path.exists() and place.samefile(path)
        ):
            raise PortamentoError(
                f"writing {output} would replace the source, {path}", "Choose another place for the output."
            )
    if Path.cwd().is_relative_to(place):
        raise PortamentoError(f"writing {output} would replace the current folder", "Name a new folder inside it.")
    if place.exists() and not (place.is_file() or place.is_dir()):
        raise PortamentoError(f"{output} is neither a file nor a folder", "Choose another place for the output.")
    if os.path.lexists(output) and not force:
        raise PortamentoError(f"{output} already exists", "Add --force to replace it, or choose another name.")


class Stage:
    """`path` is where to build; `commit` moves it to the output's place."""

    def __init__(self, output: Path, folder: Path) -> None:
        self.path = folder / "new" / output.name
        self._output, self._older = output, folder / "older"

    def recover(self) -> None:
        """Put back an older output that was stepping aside when a run was stopped."""
        if self._older.exists() and not self._output.exists():
            self._older.rename(self._output)

    def commit(self) -> None:
        if self._output.exists():
            # A power cut must not take the older output before the newer one has reached the disk.
            for path in filter(Path.is_file, (self.path, *self.path.rglob("*"))):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            if self._output.is_dir() or self.path.is_dir():
                self._output.rename(self._older)
        self.path.replace(self._output)


@contextmanager
def staged(output: Path) -> Iterator[Stage]:
    output = output.resolve()
    folder = output.with_name(f".{output.name}.partial")
    made = [parent for parent in output.parents if not parent.exists()]
    stage, lock = Stage(output, folder), FileLock(folder / "lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with lock:
            try:
                stage.recover()
                for left in ("new", "older"):  # by a run that was killed
                    shutil.rmtree(folder / left, ignore_errors=True)
                stage.path.parent.mkdir()
                yield stage
            finally:
                stage.recover()
                shutil.rmtree(folder, ignore_errors=True)
                for parent in made:
                    if not any(parent.iterdir()):
                        parent.rmdir()
    except Timeout as error:
        raise PortamentoError(f"another run is writing {output}", "Wait for it, or choose another name.") from error
    except OSError as error:
        raise PortamentoError(
            f"{output} could not be written: {error.strerror or error}",
            "Nothing there was changed. Check the disk's free space and the folder's permissions.",
        ) from error


def write_text(output: Path, text: str) -> None:
    with staged(output) as stage:
        stage.path.write_text(text, encoding="utf-8")
        stage.commit()
