"""Run commands in processes of their own, and report their time and peak memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


@dataclass(frozen=True)
class Usage:
    wall: float
    cpu: float
    peak_mib: float
    disk_mib: float = 0.0
    """The most that its temporary folder held."""
    output: str = ""

    def __str__(self) -> str:
        return f"{self.wall:6.2f} s wall {self.cpu:6.2f} s CPU {self.peak_mib:7.0f} MiB {self.disk_mib:5.0f} on disk"


def _most_on_disk(folder: Path, ended: threading.Event) -> int:
    most = 0
    while not ended.wait(0.1):
        with suppress(FileNotFoundError):  # files come and go while they are counted
            most = max(most, sum(path.stat().st_size for path in folder.rglob("*")))
    return most


def measure(*arguments: object, status: int = 0) -> Usage:
    """Run Python with these arguments. Keep the caller small: a child's peak starts at its parent's size."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled, as the peers' are
    start = time.perf_counter()
    with scratch() as temporary, ThreadPoolExecutor(1) as watcher:
        ended = threading.Event()
        disk = watcher.submit(_most_on_disk, temporary, ended)
        command, environment = [sys.executable, *map(str, arguments)], os.environ | {"TMPDIR": str(temporary)}
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        output = process.stdout.read()
        _, code, used = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        ended.set()
    if os.waitstatus_to_exitcode(code) != status:
        raise SystemExit(f"{arguments} ended with {os.waitstatus_to_exitcode(code)}:\n{output[-3000:]}")
    mib = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Usage(wall, used.ru_utime + used.ru_stime, mib, disk.result() / 2**20, output)


def portamento(*arguments: object, status: int = 0) -> Usage:
    return measure("-m", "portamento", *arguments, status=status)


def call(function: Callable[..., object], *arguments: object) -> Usage:
    """Run a benchmark's own function in a fresh process. It gets its arguments as text."""
    file = Path(function.__code__.co_filename)
    module = f"{file.parent.name}.{file.stem}"
    return measure("-c", f"import sys, {module} as m; m.{function.__name__}(*sys.argv[1:])", *arguments)


def alternate(ways: dict[str, Callable[[], Usage]], rounds: int) -> dict[str, Usage]:
    """Medians, with the ways taking turns so that drift reaches them all alike."""
    runs = [{name: way() for name, way in ways.items()} for _ in range(rounds)]
    figures = ("wall", "cpu", "peak_mib", "disk_mib")
    medians = {
        name: Usage(*(statistics.median(getattr(run[name], key) for run in runs) for key in figures)) for name in ways
    }
    for name, usage in medians.items():
        print(f"  {name:<44}{usage}")
    return medians


def goal(what: str, found: float, *, at_most: float | None = None, at_least: float | None = None) -> None:
    met = found <= at_most if at_least is None else found >= at_least
    bound = f"at most {at_most:g}" if at_least is None else f"at least {at_least:g}"
    print(f"{what}: {found:.3g} ({bound}: {'met' if met else 'NOT MET'})", flush=True)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="portamento-bench-") as folder:
        yield Path(folder)
