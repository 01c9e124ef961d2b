"""The recordings in a folder."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

_AUDIO = "wav wave flac mp3 mp2 ogg oga opus m4a m4b aac aif aiff aifc caf sph au amr wma w64 rf64 mka weba 3gp"
_VIDEO = "mp4 m4v mov webm mkv avi flv mpg mpeg ogv wmv"
_ENDINGS = {f".{ending}" for ending in f"{_AUDIO} {_VIDEO}".split()}


@dataclass(frozen=True)
class Listing:
    recordings: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    """Files with other endings, links to folders, and folders that can't be read. Hidden ones are in neither list."""


def list_recordings(folder: Path) -> Listing:
    """At any depth, with `2.wav` before `10.wav`."""
    found = Listing()
    for place, folders, files in os.walk(folder, onerror=lambda error: found.others.append(Path(error.filename))):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found.others.extend(path for name in folders if (path := Path(place, name)).is_symlink())
        for path in (Path(place, name) for name in files if not name.startswith(".")):
            (found.recordings if path.suffix.lower() in _ENDINGS else found.others).append(path)
    found.recordings.sort(key=_natural_order)
    found.others.sort(key=_natural_order)
    return found


def _natural_order(path: Path) -> list[str]:
    return [re.sub(r"\d+", lambda number: number[0].zfill(20), part) for part in path.parts]
