"""What surrounds every command: progress, errors, exit status, and a clean stdout."""

import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from typing import Any

import typer
from rich.console import Console

from portamento import progress
from portamento.errors import PortamentoError, first_line, within_memory
from portamento.formats.signals import interruptible

DIFFERS, UNUSABLE, INTERRUPTED = 1, 2, 130

_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GLOG_minloglevel": "3",
    "HF_HUB_VERBOSITY": "error",
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for torch: page faults otherwise outweigh a short probe's arithmetic
}


@contextmanager
def _progress_bars(console: Console) -> Iterator[None]:
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:

        @contextmanager
        def listener(label: str, total: float | None) -> Iterator[progress.Advance]:
            task = bars.add_task(label, total=total)
            try:
                yield lambda amount: bars.advance(task, amount)
            finally:
                bars.remove_task(task)

        with progress.listening(listener):
            yield


@contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """A user's class may print from native code or a child process, which only the descriptor catches."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def print_error(error: PortamentoError) -> None:
    from portamento.report.text import plain

    print(plain(f"error: {error}").plain, file=sys.stderr)


def _error_keys(error: PortamentoError) -> dict[str, Any]:
    return {"error": error.problem, "advice": error.advice}


def _fail(error: PortamentoError, as_json: bool) -> typer.Exit:
    print_error(error)
    if as_json:
        print(json.dumps(_error_keys(error)))
    return typer.Exit(UNUSABLE)


@contextmanager
def working(as_json: bool) -> Iterator[None]:
    """Run a command's work. Whatever goes wrong ends in a message, and never in the status of a failed check."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    console = Console(stderr=True)
    if not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with interruptible(then_die=False), warnings.catch_warnings(action="ignore"), _stdout_kept_clean():
            from portamento.formats.guard import guarded

            with guarded(), within_memory(), _progress_bars(console) if console.is_terminal else nullcontext():
                yield
    except PortamentoError as error:
        raise _fail(error, as_json) from error
    except KeyboardInterrupt as interruption:
        # Whatever kept something on the way out says so in the exception.
        kept = [*map(str, interruption.args), *getattr(interruption, "__notes__", ())]
        with suppress(OSError):  # after SIGHUP there is no terminal
            print(f"interrupted: {'; '.join(kept) or 'nothing was written'}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    except OSError as error:
        raise _fail(PortamentoError(str(error), "Check the path, its permissions and the disk."), as_json) from error
    except Exception as error:
        if os.environ.get("PORTAMENTO_DEBUG"):
            raise
        advice = "This is a bug. PORTAMENTO_DEBUG=1 shows where."
        raise _fail(PortamentoError(f"unexpected {first_line(error)}", advice), as_json) from error


def print_json(result: Any, error: PortamentoError | None = None) -> None:
    """`error` is for a command that ends with status 2, and has results all the same."""
    from portamento.report.data import as_data

    print(json.dumps(as_data(result) | _error_keys(error) if error else as_data(result)))


def terminal() -> Console:
    return Console(markup=False, highlight=False, emoji=False)
