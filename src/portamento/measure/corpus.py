"""Run one model over a corpus, keeping each result as it comes so that an interrupted run can go on."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

from portamento import progress
from portamento.errors import PortamentoError, first_line
from portamento.speech.manifests import Utterance

_IN_FLIGHT = 256


@dataclass(frozen=True)
class Heard:
    text: str = ""
    audio_seconds: float = 0.0
    seconds: float = 0.0
    """That the model took."""
    error: str = ""
    """Why the clip could not be read, if it couldn't."""


def stamp(path: Path) -> list[object]:
    """Changes when the file does."""
    found = path.stat() if path.is_file() else None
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


def run_corpus(
    hear: Callable[[Utterance], Heard], utterances: Sequence[Utterance], pool: Executor, journal: Path, label: str
) -> tuple[list[Heard], int]:
    """The results in order, and how many came from the journal. `hear` has to be picklable."""
    known, keys = _recall(journal), [digest(stamp(one.audio), one.span) for one in utterances]
    resumed = sum(key in known for key in keys)
    waiting = iter({key: one for key, one in zip(keys, utterances, strict=True) if key not in known}.items())
    running: dict[Future[Heard], str] = {}
    journal.parent.mkdir(parents=True, exist_ok=True)
    with journal.open("a", encoding="utf-8", buffering=1) as file, progress.task(label, len(keys) - resumed) as advance:
        while running := running | {
            pool.submit(hear, one): key for key, one in islice(waiting, _IN_FLIGHT - len(running))
        }:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                key = running.pop(future)
                try:
                    known[key] = future.result()
                except PortamentoError:
                    raise
                except Exception as error:  # a worker died, and each kind of executor has its own word for that
                    raise PortamentoError(
                        f"a worker failed ({first_line(error)})",
                        "Run the same command again to go on; if memory ran out, with fewer --workers.",
                    ) from error
                if not known[key].error:
                    file.write("\n" + json.dumps([key, asdict(known[key])]) + "\n")
                advance(1)
    return [known[key] for key in keys], resumed
