"""Read a NeMo archive in place. Nothing is unpacked, and nothing that its config names is imported."""

import tarfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any, cast

from portamento.errors import DamagedFile, PortamentoError, first_line, some
from portamento.formats import limits, torch
from portamento.formats.inner_files import GzipIndex, InflatedFile, InnerFile
from portamento.formats.nemo.marks import CONFIG, GZIP_MARK, WEIGHTS
from portamento.formats.storage import Opener, Span, members
from portamento.formats.text import parse_yaml
from portamento.tensors import Checkpoint

FORMAT = "nemo"

_MOST_MEMBERS = 100_000


def _tar_of(path: Path) -> tuple[Opener, int]:
    """How to open the tar, and its size."""
    with path.open("rb") as file:
        gzipped = file.read(len(GZIP_MARK)) == GZIP_MARK
    if not gzipped:
        return lambda: path.open("rb", buffering=0), path.stat().st_size
    try:
        index = GzipIndex(path)
    except zlib.error as error:
        raise DamagedFile(path, f"is corrupt: it can't be inflated ({first_line(error)})") from error
    return lambda: cast(IO[bytes], InflatedFile(index)), index.size


def _name_of(path: Path, member: tarfile.TarInfo) -> str:
    written = PureWindowsPath(member.name)  # which splits on both kinds of slash
    if written.anchor or ".." in written.parts:
        how = f"{member.name} leads outside it"
    elif member.issym() or member.islnk():
        how = f"{member.name} is a link, to {member.linkname}, which may lead outside it"
    elif member.issparse() or not (member.isreg() or member.isdir()):
        how = f"{member.name} is not a plain file"
    else:
        return PurePosixPath(member.name).as_posix()
    raise PortamentoError(f"{path} is not a safe archive: its member {how}", "Get the file from its maker again.")


def _members(path: Path) -> dict[str, Span]:
    open_tar, size = _tar_of(path)
    found = {}
    try:
        with open_tar() as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for count, member in enumerate(archive, 1):
                limits.check(path, "the number of members", count, _MOST_MEMBERS)
                name = _name_of(path, member)
                if member.offset_data + member.size > size:
                    raise DamagedFile(path, f"is cut off: it ends in the middle of {name}")
                if member.isreg():
                    found[name] = Span(path, 0, member.size, partial(_open_member, open_tar, member))
            # tarfile takes a header that is damaged, or missing, for the end.
            file.seek(archive.offset)
            if (end := file.read(tarfile.BLOCKSIZE)) != bytes(tarfile.BLOCKSIZE):
                how = "corrupt" if len(end) == tarfile.BLOCKSIZE else "cut off"
                raise DamagedFile(path, f"is {how} after its first {len(found)} files")
    except tarfile.TarError as error:
        raise DamagedFile(path, f"is cut off, or is no tar archive ({first_line(error)})") from error
    return found


def _open_member(open_tar: Opener, member: tarfile.TarInfo) -> IO[bytes]:
    return cast(IO[bytes], InnerFile(open_tar(), member.offset_data, member.size))


def _beside_the_config(found: dict[str, Span]) -> dict[str, Span]:
    """An archive that was packed again by hand has its files in a folder."""
    homes = [name.removesuffix(CONFIG) for name in found if PurePosixPath(name).name == CONFIG]
    home = min(homes, key=len, default="")
    return {name.removeprefix(home): span for name, span in found.items()}


def _small_file(name: str, span: Span) -> bytes:
    limits.check(f"{name} in {span.path}", "bytes in a text file", span.nbytes, limits.TEXT_BYTES)
    return span.read()


def _weights(path: Path, found: dict[str, Span]) -> Checkpoint:
    if WEIGHTS not in found:
        if spread := [name for name in found if name.startswith(("model_weights/", "mp_rank_", "tp_rank_"))]:
            raise PortamentoError(
                f"{path} is a NeMo archive whose tensors are spread over ranks: {some(spread, 2)}",
                "Restore it in NeMo on one device, and save its state dict with torch.save.",
            )
        raise DamagedFile(path, f"is a NeMo archive without {WEIGHTS}: it holds {some(found) or 'nothing'}")
    whole = found[WEIGHTS]
    with whole.opened() as file:
        zipped = file.read(2) == b"PK"
    return torch.read_zip(path, members(path, whole)) if zipped else torch.read_legacy(path, whole)


def _config(path: Path, found: dict[str, Span]) -> dict[str, Any]:
    if CONFIG not in found:
        return {}
    config = parse_yaml(f"{CONFIG} in {path}", _small_file(CONFIG, found[CONFIG]))
    if not isinstance(config, dict):
        raise DamagedFile(path, f"is a NeMo archive whose {CONFIG} holds no named settings")
    return config


def read(path: Path) -> Checkpoint:
    """Its settings are its config."""
    found = _beside_the_config(_members(path))
    weights = _weights(path, found)
    enclosed: dict[str, Callable[[], bytes]] = {
        name: partial(_small_file, name, span) for name, span in found.items() if name not in (CONFIG, WEIGHTS)
    }
    settings = weights.settings | _config(path, found)
    return Checkpoint(weights.tensors, FORMAT, path, settings, weights.groups, enclosed=enclosed)
