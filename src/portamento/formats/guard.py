"""The one guard of every path that we write: no input is replaced, nor anything that the user didn't agree to lose."""

import os
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from portamento.errors import OutOfDisk, PortamentoError, some
from portamento.formats.folders import companions_of
from portamento.formats.partial import Partial, clear_abandoned, stamp
from portamento.formats.reads import files_read, note_read, noting_reads, only_looking
from portamento.formats.scratch import clear_abandoned_scratch
from portamento.formats.signals import interruptible

ELSEWHERE = "Choose another place for the output."


def real(path: Path) -> Path:
    """Unlike Path.resolve, it leaves a loop of links for the first use to report."""
    return Path(os.path.realpath(path))


@dataclass
class Claim:
    """An output's place, and what was there when the command began."""

    output: Path
    """As the user wrote it."""
    before: dict[str, list[int] | None]
    """The stamp of each entry of a folder; or of a file, under the empty name."""

    def refuse_newer(self, names: Collection[str]) -> None:
        """These are about to be replaced. --force was given for what was there, and not for what came since."""
        now = _stamps(real(self.output))
        entries = {"", *(name.partition("/")[0] for name in names)}
        if any(now.get(entry) not in (None, self.before.get(entry)) for entry in entries):
            raise PortamentoError(
                f"{self.output} was written by something else while this run was at work",
                "That is kept, and this run's result is not. Choose another name, or run it again with --force.",
            )


@dataclass
class _Command:
    claims: dict[Path, Claim] = field(default_factory=dict)
    written: list[Path] = field(default_factory=list)


_command: ContextVar[_Command | None] = ContextVar("command", default=None)


@contextmanager
def guarded() -> Iterator[None]:
    """Around a whole command, or as its decorator. An interruption gets a note of each output that was finished."""
    if _command.get():
        yield
        return
    clear_abandoned_scratch()
    command = _Command()
    token = _command.set(command)
    try:
        with interruptible(then_die=True), noting_reads():
            yield
    except KeyboardInterrupt as interruption:
        for output in command.written:
            interruption.add_note(f"{output} was written")
        raise
    finally:
        _command.reset(token)


@contextmanager
def writing_to(output: Path) -> Iterator[None]:
    try:
        yield
    except OutOfDisk:
        raise  # it names its own place
    except OSError as error:
        raise PortamentoError(
            f"{output} could not be written: {error.strerror or error}",
            "Nothing there was changed. Check the disk's free space and the folder's permissions.",
        ) from error


def _stamps(place: Path) -> dict[str, list[int] | None]:
    return {path.name: stamp(path) for path in place.iterdir()} if place.is_dir() else {"": stamp(place)}


def claim(output: Path) -> Claim:
    """The first call of a command looks at the place. Make it before anything slow."""
    place, claims = real(output), (_command.get() or _Command()).claims
    if place not in claims:
        with writing_to(output), only_looking():
            clear_abandoned(place.parent)
            claims[place] = Claim(output, _stamps(place))
    return claims[place]


def note_written(output: Path) -> None:
    command = _command.get() or _Command()
    command.claims.pop(real(output), None)
    command.written.append(output)


def _identity(path: Path) -> tuple[int, int] | None:
    """The same through any link, and under any spelling of the path."""
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return (found.st_dev, found.st_ino) if stat.S_ISREG(found.st_mode) else None


def refuse_inputs(output: Path, replaced: Iterable[Path], inputs: Iterable[Path] = ()) -> None:
    """None of the files that writing `output` replaces may be one that the command reads."""
    doomed = set(map(_identity, replaced)) - {None}
    if not doomed:
        return
    if found := next((path for path in (*inputs, *files_read()) if _identity(path) in doomed), None):
        raise PortamentoError(f"writing {output} would replace the source or another input: {found}", ELSEWHERE)


def refuse_full_folder(output: Path) -> None:
    """For an output that is one file."""
    if output.is_dir() and (held := sorted(path.name for path in output.iterdir())):
        raise PortamentoError(
            f"{output} is a folder that holds {some(held)}, and this output is one file",
            "Give the file a name of its own, inside that folder or elsewhere.",
        )


def _refuse_holding(output: Path, sources: Iterable[Path]) -> None:
    if not output.is_dir():
        return
    for path in sources:
        homes = (real(path), real(path.parent) / path.name)  # a link's target, and the link
        if any(home.is_relative_to(real(output)) for home in homes):
            raise PortamentoError(f"writing {output} would replace the source, {path}", ELSEWHERE)


def check_place(output: Path) -> None:
    """Find out now, and not after the work, if nothing can be written there."""
    place = real(output)
    if Path.cwd().is_relative_to(place):
        raise PortamentoError(f"writing {output} would replace the current folder", "Give a new name inside it.")
    with writing_to(output):
        if stamp(place) and not (place.is_file() or place.is_dir()):
            raise PortamentoError(f"{output} is neither a file nor a folder", ELSEWHERE)
        nearest = next(parent for parent in place.parents if parent.exists())
        if not nearest.is_dir():
            raise PortamentoError(f"{output} can't be written, since {nearest} is a file", ELSEWHERE)
        stamp(nearest / Partial(place).folder.name)  # which fails if the name is too long
        with only_looking():
            tempfile.TemporaryFile(dir=nearest).close()


def check_output(output: Path, inputs: Iterable[Path], force: bool, may_be_folder: bool = False) -> None:
    """Refuse, before the work starts, what `staged` would refuse after it.

    `inputs` are the models' files. The files beside them that are part of a model count too, and so does any file
    that the command opens, before this call or after it.
    """
    place, before = real(output), claim(output).before
    if place.exists():
        inputs = list(inputs)
        _refuse_holding(output, inputs)
        inputs += companions_of(inputs)
        note_read(inputs)
        refuse_inputs(output, [place], inputs)
    check_place(output)
    if not may_be_folder:
        refuse_full_folder(output)
    if force or not os.path.lexists(output):
        return
    advice = "Add --force to replace it, or choose another name."
    if place.is_dir() and before:
        advice = "Add --force to write a port's files into it and keep the rest, or choose another name."
    raise PortamentoError(f"{output} already exists", advice)
