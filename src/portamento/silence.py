"""Exporters and runtimes talk a lot, through logging, warnings, Python's streams and, from C++, the descriptors."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path


@contextmanager
def silenced() -> Iterator[None]:
    if os.environ.get("PORTAMENTO_EXPORT_LOG"):
        yield
        return
    with ExitStack() as undo:
        nowhere = undo.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            kept = os.dup(descriptor)
            undo.callback(os.close, kept)
            undo.callback(os.dup2, kept, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        undo.enter_context(redirect_stdout(nowhere))
        undo.enter_context(redirect_stderr(nowhere))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        yield
