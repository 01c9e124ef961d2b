"""The command line: parse, call the API, print. Each command imports what it needs, which keeps `--help` quick."""

import atexit
import gc
import io
import os
import sys

from portamento.cli import looking, porting, speech
from portamento.cli.app import app

__all__ = ["app", "looking", "main", "porting", "speech"]


def main() -> None:
    gc.set_threshold(200_000)  # imports and headers make many objects and no garbage
    atexit.register(gc.freeze)  # nor need they be searched for any on the way out
    # Once NumPy is imported, each of its BLAS threads would spin for 2**28 cycles before it slept.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a transcript may be in any script, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    app(prog_name="portamento")
