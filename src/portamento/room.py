"""Say before starting that a job plainly won't fit this machine."""

import os
import shutil
import sys
from pathlib import Path

from portamento.errors import OutOfDisk, OutOfMemory

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def memory_bytes() -> int | None:
    """The most that this process could have, with nothing else running. None if the system doesn't say."""
    if sys.platform == "win32":
        return None
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    stated = (path.read_text().strip() for path in _CONTAINER_LIMITS if os.access(path, os.R_OK))
    limits += [int(text) for text in stated if text.isdigit()]
    return min(limit for limit in limits if limit > 0)


def _amount(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.0f} MB"


def require_memory(nbytes: int, what: str, advice: str) -> None:
    most = memory_bytes()
    if most is not None and nbytes > most:
        raise OutOfMemory(f"{what} takes at least {_amount(nbytes)} of memory, and there is {_amount(most)}", advice)


def require_disk(place: Path, nbytes: int, what: str, advice: str) -> None:
    """`place` need not exist yet."""
    folder = next(folder for folder in (place.absolute(), *place.absolute().parents) if folder.is_dir())
    free = shutil.disk_usage(folder).free
    if nbytes > free:
        raise OutOfDisk(f"{what} takes about {_amount(nbytes)} in {folder}, which has {_amount(free)} free", advice)
