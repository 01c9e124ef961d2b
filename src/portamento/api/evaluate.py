"""`evaluate`."""

import os
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from portamento import extras
from portamento.formats.hub import locate
from portamento.formats.reading import open_checkpoint
from portamento.formats.staging import check_output
from portamento.measure.corpus import Heard, digest, keeping, run_corpus, stamp
from portamento.measure.executors import executor
from portamento.measure.scores import Evaluation, score
from portamento.model import LoadOptions
from portamento.report.text import assumed
from portamento.sources.artifacts import open_artifact
from portamento.sources.named import refuse_class
from portamento.sources.source import Place
from portamento.speech.audio import BadAudio, duration
from portamento.speech.listen import Listener, Search
from portamento.speech.manifests import Utterance, files_of, read_manifest
from portamento.tensors.parallel import cores

_MOST_WORKERS = 4  # by default, since each holds a model

_turn = threading.Lock()
_loaded: dict[str, Listener] = {}


@dataclass(frozen=True)
class _Setup:
    """What a worker needs to load a model. It must see the same paths."""

    identity: str
    source: Path
    load_options: LoadOptions
    search: Search
    chunks: tuple[int | None, int | None]
    threads: int


def _listener(setup: _Setup) -> Listener:
    if setup.identity not in _loaded:
        _loaded.clear()
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
            model = open_artifact(setup.source, setup.load_options).load(None, setup.threads)
        if setup.threads and model.runner.framework == "torch":
            sys.modules["torch"].set_num_threads(setup.threads)
        _loaded[setup.identity] = Listener(model, setup.search, *setup.chunks)
    return _loaded[setup.identity]


def _hear(setup: _Setup, utterance: Utterance) -> Heard:
    with _turn:  # a Dask worker has several threads, and a runner takes one run at a time
        listener = _listener(setup)
        try:
            span = utterance.span
            began = time.perf_counter()
            text = listener.transcribe(utterance.audio, span)
            seconds = time.perf_counter() - began
            audio_seconds = (span[1] or duration(utterance.audio)) - span[0]
            return Heard(text, audio_seconds, seconds, assumed=assumed(listener.model.assumptions))
        except BadAudio as error:
            return Heard(error=" ".join((f"{error.problem}.", *error.advice)))


def journal_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "portamento", "evaluate")


def evaluate(
    sources: Sequence[Place],
    manifest: Place,
    load_options: LoadOptions,
    search: Search = "greedy",
    chunks: tuple[int | None, int | None] = (None, None),
    workers: int | None = None,
    scheduler: str | None = None,
) -> Evaluation:
    for source in sources:
        refuse_class(source, "evaluate")
    utterances = read_manifest(Path(manifest))
    inputs, setups, models = files_of(utterances), [], []
    workers = min(workers or min(cores(), _MOST_WORKERS), len(utterances))
    load_options = replace(
        load_options,
        config=load_options.config and load_options.config.absolute(),
        vocab=load_options.vocab and load_options.vocab.absolute(),
    )
    for number, source in enumerate(sources):
        path = locate(source).absolute()
        checkpoint = open_checkpoint(path)
        beside = sorted(
            file for file in checkpoint.path.parent.iterdir() if file.suffix in (".json", ".yaml", ".txt", ".onnx")
        )
        weights = {checkpoint.path, *checkpoint.files}
        weights |= {file for file in beside if file.suffix == ".onnx" and checkpoint.path.name == "encoder.onnx"}
        given = [file for file in (load_options.config, load_options.vocab) if file]
        files = [*sorted(weights), *beside, *given]
        inputs += files
        identity = digest(
            list(map(stamp, files)),
            load_options,
            search,
            chunks,
            extras.versions()["portamento"],
        )
        threads = 0 if workers == 1 and not scheduler else 1
        setups.append(
            _Setup(identity, path, load_options.for_port() if number else load_options, search, chunks, threads)
        )
        models.append((str(source), sum(file.stat().st_size for file in weights if file.is_file())))
    journals = [journal_folder() / f"{setup.identity}-{number}.jsonl" for number, setup in enumerate(setups)]
    for journal in journals:
        check_output(journal, inputs, force=True)
    try:
        with keeping(journals), executor(workers, scheduler) as pool:
            runs = [
                run_corpus(partial(_hear, setup), utterances, pool, journal, f"Evaluating {name}")
                for setup, journal, (name, _) in zip(setups, journals, models, strict=True)
            ]
    finally:
        _loaded.clear()
    return score(models, utterances, [heard for heard, _ in runs], sum(resumed for _, resumed in runs))
