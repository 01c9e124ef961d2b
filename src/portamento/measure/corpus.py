"""Run one model over a corpus, keeping each result as it comes so that an interrupted run can go on."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from portamento import progress
from portamento.errors import PortamentoError
from portamento.measure.executors import Pool
from portamento.speech.manifests import Utterance


@dataclass(frozen=True)
class Heard:
    text: str = ""
    audio_seconds: float = 0.0
    seconds: float = 0.0
    """That the model took."""
    error: str = ""
    """Why the clip could not be read, if it couldn't."""
    assumed: Sequence[str] = ()
    """The model's assumptions, in words. Only the worker has loaded it."""


def stamp(path: Path) -> list[object]:
    """Changes when the file does."""
    found = path.stat() if os.path.isfile(path) else None  # noqa: PTH113, it never raises
    return [str(path.absolute()), found and found.st_size, found and found.st_mtime_ns]


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


def _recall(journal: Path) -> dict[str, Heard]:
    known = {}
    for line in journal.read_bytes().splitlines() if journal.is_file() else ():
        with suppress(ValueError, TypeError):  # the last line may have been cut off
            key, heard = json.loads(line)
            known[key] = Heard(**heard)
    return known


@contextmanager
def keeping(journals: Sequence[Path]) -> Iterator[None]:
    """A run that stops says what it has kept. One that finishes keeps nothing, so that timings are taken afresh."""
    try:
        yield
    except (KeyboardInterrupt, PortamentoError) as error:
        count = sum(len(_recall(journal)) for journal in journals)
        if not count:
            _forget(journals)
            raise
        kept = f"{count:,} result is kept" if count == 1 else f"{count:,} results are kept"
        note = f"{kept}, and the same command resumes from there"
        if isinstance(error, PortamentoError):
            error.advice += (f"{note}.",)
        else:
            error.add_note(note)
        raise
    _forget(journals)


def _forget(journals: Sequence[Path]) -> None:
    for journal in journals:
        journal.unlink(missing_ok=True)


def run_corpus(
    hear: Callable[[Utterance], Heard], utterances: Sequence[Utterance], pool: Pool, journal: Path, label: str
) -> tuple[list[Heard], int]:
    """The results in order, and how many came from the journal. `hear` has to be picklable."""
    known = _recall(journal)
    keys = [digest(stamp(one.audio), one.times) for one in utterances]
    resumed = sum(key in known for key in keys)
    waiting = {key: one for key, one in zip(keys, utterances, strict=True) if key not in known}
    key_of = {one: key for key, one in waiting.items()}
    journal.parent.mkdir(parents=True, exist_ok=True)
    with journal.open("a", encoding="utf-8", buffering=1) as file, progress.task(label, len(waiting)) as advance:
        for utterance, heard in pool(hear, key_of):
            key = key_of[utterance]
            known[key] = heard
            if not heard.error:
                file.write("\n" + json.dumps([key, asdict(heard)]) + "\n")
            advance(1)
    return [known[key] for key in keys], resumed
