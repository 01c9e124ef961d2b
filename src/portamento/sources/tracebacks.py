"""An error in the user's code, shown with their frames and none of ours."""

import site
import sysconfig
from pathlib import Path
from traceback import StackSummary, TracebackException

_OURS = Path(__file__).parents[1]
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def is_installed(path: Path) -> bool:
    return "site-packages" in path.parts or any(path.is_relative_to(folder) for folder in _LIBRARIES)


def is_ours(file: str) -> bool:
    return Path(file).is_relative_to(_OURS)


def _is_theirs(file: str, package: str) -> bool:
    if file.startswith("<") or is_ours(file):
        return False
    return not is_installed(Path(file)) or package in Path(file).with_suffix("").parts


def their_traceback(error: BaseException, package: str = "") -> list[str]:
    """Its lines, as Python prints them. Of installed code, only the frames of `package` are kept."""
    whole = link = TracebackException.from_exception(error)
    while True:
        link.stack = StackSummary.from_list([frame for frame in link.stack if _is_theirs(frame.filename, package)])
        earlier = link.__cause__ or link.__context__
        if earlier is None or not any(_is_theirs(frame.filename, package) for frame in earlier.stack):
            link.__cause__ = link.__context__ = None
            return "".join(whole.format()).splitlines()
        link = earlier
