"""Start the converter's process, and hand it jobs."""

import atexit
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import asdict

from portamento import extras
from portamento.backends.export import Stopped
from portamento.backends.litert.converter.job import ConverterJob, Reply

PURPOSE = "exporting to LiteRT"

_IDLE_SECONDS = 30  # it takes a third of that to start, so it waits for the next route or model
_SETTINGS = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "LITERT_TORCH_SHOW_PROGRESS": "n"}


class _Child:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  # closed with the process
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.serving"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | _SETTINGS | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )

    def ask(self, job: ConverterJob) -> Reply:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):  # its death is told below
            os.write(self.process.stdin.fileno(), json.dumps(asdict(job)).encode() + b"\n")
        line = self.process.stdout.readline()
        return Reply(**json.loads(line)) if line else self._cause_of_death()

    def _cause_of_death(self) -> Reply:
        status = self.process.wait()
        if status < 0 and -status == signal.SIGKILL:
            return Reply("memory", "the system killed LiteRT's converter")
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").splitlines()
        checks = [line.partition("] ")[2] or line for line in said if "Check failed" in line or "LLVM ERROR" in line]
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Reply("model", ": ".join([f"LiteRT's converter crashed ({how})", *checks[-1:]]))

    def end(self) -> None:
        with self.process, self._log:
            self.process.kill()


class _Converter:
    def __init__(self) -> None:
        self._child: _Child | None = None
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()

    def ask(self, job: ConverterJob) -> Reply:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            if self._child is None or self._child.process.poll() is not None:
                self.end()
                self._child = _Child()
            try:
                reply = self._child.ask(job)
            except BaseException:  # such as Ctrl-C, which leaves it in the middle of a job
                self.end()
                raise
            self._timer = threading.Timer(_IDLE_SECONDS, self.end)
            self._timer.daemon = True
            self._timer.start()
            return reply

    def end(self) -> None:
        with self._lock:
            if self._child:
                self._child.end()
            self._child = None


_CONVERTER = _Converter()
atexit.register(_CONVERTER.end)


def convert(job: ConverterJob) -> None:
    reply = _CONVERTER.ask(job)
    if reply.trouble == "model":
        raise Stopped(reply.problem, reply.layer, reply.file, reply.line)
    if reply.trouble:
        _CONVERTER.end()
    if reply.trouble == "extra":
        raise extras.missing("litert_torch", PURPOSE, reply.problem)
    if reply.trouble:
        raise (MemoryError if reply.trouble == "memory" else OSError)(reply.problem)
