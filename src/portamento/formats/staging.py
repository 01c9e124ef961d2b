"""Build an output beside its place and move it in at the end, so that a failure leaves an older one whole."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from portamento.errors import PortamentoError
from portamento.formats import guard
from portamento.formats.folders import USUAL_NAMES, files_under
from portamento.formats.guard import check_output
from portamento.formats.partial import Partial
from portamento.formats.reads import only_looking
from portamento.formats.rivals import refuse_rivals, refuse_stray_labels
from portamento.formats.signals import uninterrupted

__all__ = ["Stage", "check_output", "staged", "write_text"]

Earlier = Callable[[Path], Collection[str]]
"""The files that an earlier run wrote in this folder, by their paths inside it."""


class Stage:
    """`path` is where to build; `commit` moves it to the output's place."""

    def __init__(self, claim: guard.Claim, partial: Partial, earlier: Earlier | None) -> None:
        self.path = partial.new
        self.kept: list[str] = []
        """After a commit to an older folder, its entries that are not the new output's."""
        self._claim, self._partial, self._earlier = claim, partial, earlier
        self._output, self._place = claim.output, partial.output

    def check(self) -> list[str]:
        """Refuse if what is built so far can't be committed. Returns the files of an older folder that would go."""
        if not (self.path.is_dir() and self._place.is_dir()):
            self._claim.refuse_newer(())
            guard.refuse_full_folder(self._output)
            guard.refuse_inputs(self._output, [self._place])
            return []
        incoming = files_under(self.path)
        with only_looking():
            earlier = self._earlier(self._place) if self._earlier else ()
        outgoing = sorted(name for name in {*incoming, *earlier} if os.path.lexists(self._place / name))
        self._claim.refuse_newer(outgoing)
        guard.refuse_inputs(self._output, [self._place / name for name in outgoing])
        for name in incoming:
            self._refuse_obstacles(name)
        with only_looking():
            refuse_rivals(self._output, self.path, outgoing)
        refuse_stray_labels(self._output, incoming, outgoing)
        return outgoing

    def _refuse_obstacles(self, name: str) -> None:
        advice = "Move it away, or choose another place for the output."
        if (self._place / name).is_dir() and not (self._place / name).is_symlink():
            raise PortamentoError(f"{self._output / name} is a folder, where the port has a file", advice)
        for parent in Path(name).parents[:-1]:
            # Through a link, we would replace files that are outside the output.
            if (self._place / parent).is_symlink() or (self._place / parent).is_file():
                raise PortamentoError(
                    f"{self._output / parent} is a file or a link, where the port has a folder", advice
                )

    def commit(self) -> None:
        incoming = files_under(self.path) if self.path.is_dir() else [""]
        if self._place.exists():
            for name in incoming:
                _prepare(self.path / name, self._place / name)
        outgoing = self.check()
        if self.path.is_dir() and self._place.is_dir():
            # The weights go first and come last, so that a folder caught in between loads as nothing.
            self._partial.merge(
                sorted(outgoing, key=_opens_a_model, reverse=True), sorted(incoming, key=_opens_a_model)
            )
            own = {name.partition("/")[0] for name in incoming}
            self.kept = sorted(path.name for path in self._place.iterdir() if path.name not in own)
        else:
            self._partial.replace()
        guard.note_written(self._output)


def _opens_a_model(name: str) -> bool:
    return Path(name).name in (*USUAL_NAMES, "Manifest.json")


def _prepare(new: Path, older: Path) -> None:
    """Get a file ready to take an older one's place."""
    # A power cut must not take the older output before the newer one has reached the disk.
    with only_looking(), new.open("r+b") as file:
        os.fsync(file.fileno())
    if older.is_file() and not older.is_symlink():
        found, written = older.stat(), new.stat()
        for owner in (-1, found.st_uid):  # the group first, since only root may change the user
            with suppress(OSError, AttributeError):
                os.chown(new, owner, found.st_gid)
        shutil.copystat(older, new)
        os.utime(new, ns=(written.st_atime_ns, written.st_mtime_ns))


@contextmanager
def staged(output: Path, earlier: Earlier | None = None) -> Iterator[Stage]:
    """A folder is merged into an older one: its files replace their namesakes and the `earlier` ones."""
    claim, partial = guard.claim(output), Partial(guard.real(output))
    with guard.writing_to(output):
        made = [parent for parent in partial.output.parents if not parent.exists()]
        try:
            with partial.held():
                yield Stage(claim, partial, earlier)
        except Timeout as error:
            raise PortamentoError(f"another run is writing {output}", "Wait for it, or choose another name.") from error
        finally:
            with uninterrupted(), suppress(OSError):  # one that isn't empty stays
                for parent in made:
                    parent.rmdir()


def write_text(output: Path, text: str) -> None:
    with staged(output) as stage:
        stage.path.write_text(text, encoding="utf-8")
        stage.commit()
