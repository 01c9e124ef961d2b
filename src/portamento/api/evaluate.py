"""`evaluate`."""

import gc
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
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
from portamento.sources.adapter_files import AdapterFiles, find_adapter
from portamento.sources.artifacts import open_artifact
from portamento.sources.hearing import Decoding, Transcriber, open_dictation, open_transcriber
from portamento.sources.named import refuse_class
from portamento.sources.source import Place
from portamento.speech.audio import BadAudio, duration
from portamento.speech.dictation import Dictation
from portamento.speech.listen import Search
from portamento.speech.manifests import Utterance, files_of, read_manifest
from portamento.tensors.parallel import cores

_MOST_WORKERS = 4  # by default, since each holds a model
_DIGITS = "It writes numbers as digits where the transcripts spell them, and those count as errors."

_turn = threading.Lock()
_loaded: dict[str, Transcriber] = {}


@dataclass(frozen=True)
class _Setup:
    """What a worker needs to load a model. It must see the same paths."""

    identity: str
    name: str
    source: Path
    load_options: LoadOptions
    decoding: Decoding
    threads: int
    adapter: AdapterFiles | None

    def __hash__(self) -> int:
        return hash(self.identity)


@contextmanager
def _loading() -> Iterator[None]:
    """The last model goes before the next one comes."""
    _loaded.clear()
    gc.collect()
    with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
        yield


def _check(setup: _Setup) -> tuple[Path, ...]:
    """Refuse what can't be done, before any clip is run. For a decoder, gives the files of its weights."""
    with _turn, _loading():
        artifact = open_artifact(setup.source, setup.load_options, infer=False, adapter=setup.adapter)
        if open_dictation(artifact, setup.name, setup.decoding, setup.threads) is None:
            return ()
        weights = (file for file in artifact.files if file.suffix not in (".json", ".txt"))
        return tuple(file.resolve() for file in weights)  # a link may be this worker's own


def _transcriber(setup: _Setup) -> Transcriber:
    if setup.identity not in _loaded:
        with _loading():
            artifact = open_artifact(setup.source, setup.load_options, adapter=setup.adapter)
            transcriber = open_transcriber(artifact, setup.name, setup.decoding, setup.threads)
            if setup.threads and (torch := sys.modules.get("torch")):
                torch.set_num_threads(setup.threads)
            if isinstance(transcriber.listener, Dictation):
                transcriber.listener.warm_up()
        _loaded[setup.identity] = transcriber
    return _loaded[setup.identity]


def _hear(setup: _Setup, utterance: Utterance) -> Heard:
    with _turn:  # a Dask worker has several threads, and a runner takes one run at a time
        transcriber = _transcriber(setup)
        try:
            span = utterance.span
            began = time.perf_counter()
            written = transcriber.transcribe(utterance.audio, span)
            seconds = time.perf_counter() - began
            audio_seconds = (span[1] or duration(utterance.audio)) - span[0]
        except BadAudio as error:
            return Heard(error=" ".join((f"{error.problem}.", *error.advice)))
        notes = assumed(transcriber.assumptions) + list(transcriber.notes if setup.adapter else ())
        notes += written.notes
        if (
            isinstance(transcriber.listener, Dictation)
            and re.search(r"\d", written.text)
            and not re.search(r"\d", utterance.text)
        ):
            notes = [*notes, _DIGITS]
        return Heard(written.text, audio_seconds, seconds, assumed=notes)


def journal_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "portamento", "evaluate")


def _small_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.suffix in (".json", ".yaml", ".txt", ".onnx"))


def _files(path: Path, load_options: LoadOptions, adapter: AdapterFiles | None) -> tuple[set[Path], list[Path]]:
    """The model's weights, and all the files that may change what it writes."""
    checkpoint = open_checkpoint(path)
    beside = _small_files(checkpoint.path.parent)
    weights = {checkpoint.path, *checkpoint.files}
    weights |= {file for file in beside if file.suffix == ".onnx" and checkpoint.path.name == "encoder.onnx"}
    given = [file for file in (load_options.config, load_options.vocab) if file]
    if adapter:
        weights |= {adapter.weights} if adapter.weights else set()
        given += [*adapter.files, *_small_files(adapter.folder)]
    if path.is_dir() and path != checkpoint.path.parent:  # the weights are in a folder of their own
        beside += _small_files(path)
    return weights, [*sorted(weights), *beside, *given]


def evaluate(
    sources: Sequence[Place],
    manifest: Place,
    load_options: LoadOptions,
    search: Search = "greedy",
    chunks: tuple[int | None, int | None] = (None, None),
    workers: int | None = None,
    scheduler: str | None = None,
    language: str | None = None,
    adapter: Place | None = None,
) -> Evaluation:
    for source in sources:
        refuse_class(source, "evaluate")
    utterances = read_manifest(Path(manifest))
    inputs = files_of(utterances)
    workers = min(workers or min(cores(), _MOST_WORKERS), len(utterances))
    threads = 0 if workers == 1 and not scheduler else 1
    decoding = Decoding(search, *chunks, language)
    load_options = replace(
        load_options,
        config=load_options.config and load_options.config.absolute(),
        vocab=load_options.vocab and load_options.vocab.absolute(),
    )
    setups, weights = [], []
    for number, source in enumerate(sources):
        path = locate(source).absolute()
        options = load_options.for_port() if number else load_options
        peft = None if number else find_adapter(adapter)
        stored, files = _files(path, options, peft)
        inputs += files
        weights.append(stored)
        identity = digest(list(map(stamp, files)), options, decoding, extras.versions()["portamento"])
        setups.append(_Setup(identity, str(source), path, options, decoding, threads, peft))
    journals = [journal_folder() / f"{setup.identity}-{number}.jsonl" for number, setup in enumerate(setups)]
    for journal in journals:
        check_output(journal, inputs, force=True)
    try:
        with keeping(journals), executor(workers, scheduler) as pool:
            own_files = dict(pool(_check, setups))
            runs = [
                run_corpus(partial(_hear, setup), utterances, pool, journal, f"Evaluating {setup.name}")
                for setup, journal in zip(setups, journals, strict=True)
            ]
    finally:
        _loaded.clear()
    models = [(setup.name, _size(own_files[setup] or stored)) for setup, stored in zip(setups, weights, strict=True)]
    return score(models, utterances, [heard for heard, _ in runs], sum(resumed for _, resumed in runs))


def _size(files: Collection[Path]) -> int:
    return sum(file.stat().st_size for file in set(files) if file.is_file())
