"""The commands that run a model on speech for its own sake: transcribe, align and evaluate."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from portamento.cli import options as flags
from portamento.cli.app import app
from portamento.cli.options import Source, reading
from portamento.cli.session import INTERRUPTED, UNUSABLE, print_error, print_json, terminal, working
from portamento.errors import PortamentoError

_AUDIO = "Audio or video: WAV, FLAC, MP3, Ogg, M4A, MP4, WebM and more."
_MANIFEST = "JSON lines, CSV, TSV, wav.scp, lhotse cuts, or a LibriSpeech or Hugging Face folder."


@app.command(epilog="Example: portamento transcribe facebook/wav2vec2-base-960h speech.flac")
def transcribe(
    model: Source,
    audio: Annotated[list[str], Argument(help=f"{_AUDIO} Or a folder of them.", show_default=False)],
    language: flags.Language = None,
    search: flags.Search = "greedy",
    chunk_size: flags.ChunkSize = None,
    left_chunks: flags.LeftChunks = None,
    adapter: flags.Adapter = None,
    take: flags.Take = None,
    config: flags.Config = None,
    vocab: flags.Vocab = None,
    settings: flags.Set = None,
    as_json: flags.Json = False,
) -> None:
    """Turn speech into text, with a model of any layout."""
    with working(as_json):
        from portamento.api.transcribe import transcribe
        from portamento.report.text import assumed, one_line, plain, section
        from portamento.sources.source import load_options_of

        given = load_options_of(**reading(take, config, vocab, settings))
        heard = transcribe(model, audio, given, search, chunk_size, left_chunks, language, flags.one_adapter(adapter))
        section(terminal(), "Assumed", assumed(heard.assumptions))
        section(terminal(), "Notes", heard.notes)
    errors = [PortamentoError(one.error, *one.advice) for one in heard.failed]
    if as_json:
        print_json(heard, errors[0] if errors else None)
    else:
        one_file = len(audio) == 1 and not os.path.isdir(audio[0])  # noqa: PTH112, it never raises
        for said in heard.results:
            print(plain(said.text) if one_file else f"{one_line(said.audio)}\t{one_line(said.text)}")
    for error in errors:
        print_error(error)
    if heard.interrupted or errors:
        raise typer.Exit(INTERRUPTED if heard.interrupted else UNUSABLE)


@app.command(epilog='Example: portamento align mms speech.wav --text "hello there" --format ctm')
def align(
    model: Source,
    audio: Annotated[Path, Argument(help=_AUDIO, show_default=False)],
    text: Annotated[str | None, Option("--text", metavar="TEXT", help="What is said.")] = None,
    text_file: Annotated[Path | None, Option(metavar="FILE", help="The same, from a file.")] = None,
    form: Annotated[
        Literal["json", "ctm", "srt", "vtt", "textgrid"], Option("--format", case_sensitive=False)
    ] = "json",
    lines: Annotated[
        bool | None,
        Option(
            "--lines/--no-lines",
            help="Group the words into lines, as vtt does by default.",
            show_default=False,
        ),
    ] = None,
    adapter: flags.Adapter = None,
    take: flags.Take = None,
    config: flags.Config = None,
    vocab: flags.Vocab = None,
    settings: flags.Set = None,
    as_json: flags.Json = False,
) -> None:
    """Find when each word of a known text is said."""
    with working(as_json):
        from portamento.api.align import align
        from portamento.formats.text import read_text
        from portamento.report import timings
        from portamento.report.text import assumed, plain, section
        from portamento.sources.source import load_options_of
        from portamento.speech.captions import each_word, in_lines

        if (text is None) == (text_file is None):
            raise PortamentoError("align needs the words, once", "Give --text TEXT, or --text-file FILE.")
        if lines and form not in ("srt", "vtt"):
            raise PortamentoError(f"--lines is for subtitles, and the format is {form}", "Add --format srt or vtt.")
        text = read_text(text_file) if text_file else text or ""
        given = load_options_of(**reading(take, config, vocab, settings))
        found = align(model, audio, text, given, flags.one_adapter(adapter))
        section(terminal(), "Assumed", assumed(found.assumptions))
        section(terminal(), "Notes", found.notes)
    if as_json or form == "json":
        print_json(found)
        return
    if form == "ctm":
        written = timings.ctm(audio.stem, found.words)
    elif form == "textgrid":
        written = timings.textgrid(found.words, found.seconds)
    else:
        grouped = form == "vtt" if lines is None else lines
        cues = in_lines(found.words, text, found.seconds) if grouped else each_word(found.words)
        written = timings.vtt(cues) if form == "vtt" else timings.srt(cues)
    print(plain(written), end="")


@app.command(epilog="Example: portamento evaluate float int8 --manifest data.list")
def evaluate(
    models: Annotated[list[str], Argument(help="The others are compared with the first.", show_default=False)],
    manifest: Annotated[Path, Option(metavar="FILE", help=_MANIFEST)],
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    workers: Annotated[int | None, Option(metavar="N", min=1, help="Local processes; by default up to 4.")] = None,
    language: flags.Language = None,
    search: flags.Search = "greedy",
    chunk_size: flags.ChunkSize = None,
    left_chunks: flags.LeftChunks = None,
    adapter: flags.Adapter = None,
    take: flags.Take = None,
    config: flags.Config = None,
    vocab: flags.Vocab = None,
    settings: flags.Set = None,
    as_json: flags.Json = False,
) -> None:
    """Measure error rates, speed and size over a corpus. An interrupted run resumes."""
    with working(as_json):
        from portamento.api.evaluate import evaluate
        from portamento.report.evaluation import print_evaluation
        from portamento.sources.source import load_options_of

        given = load_options_of(**reading(take, config, vocab, settings))
        found = evaluate(
            models,
            manifest,
            given,
            search,
            (chunk_size, left_chunks),
            workers,
            scheduler,
            language,
            flags.one_adapter(adapter),
        )
    if as_json:
        print_json(found)
    else:
        print_evaluation(terminal(), found)
