"""The commands. Each imports what it needs when it runs, which keeps `--help` quick."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import portamento
from portamento.cli import options as flags
from portamento.cli.options import key_values
from portamento.cli.session import DIFFERS, print_json, terminal, working
from portamento.errors import PortamentoError

app = typer.Typer(
    help="Port speech and audio models between frameworks, and show that the port is the same model.",
    epilog="Exit status: 0 done or passed; 1 the models differ; 2 the command or its input can't be used.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[str, Argument(help="A file, a folder or a Hugging Face id.", show_default=False)]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"portamento {version('portamento')}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _reading(take: str | None, config: Path | None, vocab: Path | None, settings: list[str] | None) -> dict[str, Any]:
    return {"take": take, "config": config, "vocab": vocab, "settings": key_values(settings, "--set")}


def _conclude(verdict: Any, as_json: bool, last_line: str = "") -> None:
    from portamento.report.text import plain
    from portamento.report.verdict import print_verdict

    if as_json:
        print_json(verdict)
    else:
        print_verdict(terminal(), verdict, getattr(verdict, "ledger", ()), getattr(verdict, "quantisation", None))
        if last_line:
            terminal().print(plain(last_line), soft_wrap=True)
    if verdict.passed is False:
        raise typer.Exit(DIFFERS)


@app.command(epilog="Example: portamento inspect checkpoint_best.pt")
def inspect(
    source: Source,
    tensors: Annotated[bool, Option("--tensors", help="List every tensor and setting.")] = False,
    take: flags.Take = None,
    config: flags.Config = None,
    vocab: flags.Vocab = None,
    settings: flags.Set = None,
    as_json: flags.Json = False,
) -> None:
    """Show what a checkpoint holds, and what model it is."""
    with working(as_json):
        from portamento.report.checkpoints import print_inspection
        from portamento.report.data import as_data

        found = portamento.open(source, **_reading(take, config, vocab, settings))
    if as_json:
        print_json(found)
    else:
        print_inspection(terminal(), as_data(found), tensors)


@app.command(epilog="Example: portamento convert facebook/wav2vec2-base-960h out --to flax")
def convert(
    paths: Annotated[list[str], Argument(metavar="[PREFIX=]SOURCE... OUTPUT", show_default=False)],
    to: Annotated[
        str,
        Option(
            "--to",
            metavar="TARGET",
            help="A library: transformers, torchaudio, flax, wenet, paddle, diffusers, ace-step. "
            "A runtime: onnx, sherpa-onnx, bpu. A container: safetensors, torch, npz, pdparams, msgpack.",
        ),
    ],
    recipe: Annotated[Path | None, Option(metavar="FILE", help="Rules that rename and reshape tensors.")] = None,
    average: Annotated[bool, Option("--average", help="Average the sources.")] = False,
    option: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="An option of the target.")] = None,
    dtype: Annotated[str | None, Option("--dtype", metavar="DTYPE", help="float32, float16 or bfloat16.")] = None,
    shard_size: Annotated[str | None, Option(metavar="SIZE", help="Shard above this size, such as 2GB.")] = None,
    quantize: Annotated[str | None, Option(metavar="int8", help="Quantise, within --budget.")] = None,
    chunk_size: flags.ChunkSize = None,
    left_chunks: flags.LeftChunks = None,
    no_verify: Annotated[bool, Option("--no-verify", help="Write without checking.")] = False,
    force: flags.Force = False,
    audio: flags.Audio = None,
    text: flags.Texts = None,
    inputs: flags.Inputs = None,
    gradients: flags.Gradients = False,
    device: flags.Device = None,
    budget: flags.Budget = None,
    report: flags.Report = None,
    take: flags.Take = None,
    config: flags.Config = None,
    vocab: flags.Vocab = None,
    settings: flags.Set = None,
    as_json: flags.Json = False,
) -> None:
    """Port a model, and verify the port. Nothing is written if it fails."""
    with working(as_json):
        if len(paths) < 2:
            raise PortamentoError("convert needs a SOURCE and an OUTPUT", "portamento convert model.pt out --to TARGET")
        result = portamento.convert(
            paths[:-1],
            paths[-1],
            to,
            recipe=recipe,
            average=average,
            options=key_values(option, "--option"),
            dtype=dtype,
            quantize=quantize,
            shard_size=shard_size,
            chunk_size=chunk_size,
            left_chunks=left_chunks,
            verify=not no_verify,
            force=force,
            audio=audio,
            text=text,
            inputs=inputs,
            gradients=gradients,
            device=device,
            budget=budget,
            report=report,
            **_reading(take, config, vocab, settings),
        )
    _conclude(result, as_json, f"Wrote {result.output}" if result.output else "Nothing was written.")


@app.command(epilog="Example: portamento diff epoch_9.pt model.safetensors")
def diff(a: Source, b: Source, take: flags.Take = None, as_json: flags.Json = False) -> None:
    """Compare two checkpoints' weights: names, shapes, and how far values moved."""
    with working(as_json):
        from portamento.api.inspect import diff
        from portamento.report.checkpoints import print_difference
        from portamento.report.data import as_data

        found = diff(a, b, take=take)
    if as_json:
        print_json(found)
    else:
        print_difference(terminal(), as_data(found))
    if not found.equal:
        raise typer.Exit(DIFFERS)


@app.command(epilog="Example: portamento verify model.pt ported --audio speech.wav")
def verify(
    reference: Source,
    port: Source,
    pairs: flags.Pairs = None,
    audio: flags.Audio = None,
    text: flags.Texts = None,
    inputs: flags.Inputs = None,
    gradients: flags.Gradients = False,
    device: flags.Device = None,
    budget: flags.Budget = None,
    report: flags.Report = None,
    take: flags.Take = None,
    config: flags.Config = None,
    vocab: flags.Vocab = None,
    settings: flags.Set = None,
    as_json: flags.Json = False,
) -> None:
    """Run two models, and name the first layer that differs and its cause."""
    with working(as_json):
        result = portamento.verify(
            reference,
            port,
            inputs,
            pairs=pairs,
            audio=audio,
            text=text,
            gradients=gradients,
            device=device,
            budget=budget,
            report=report,
            **_reading(take, config, vocab, settings),
        )
    _conclude(result, as_json)


@app.command(epilog="Example: portamento trace model.pt -o reference.safetensors")
def trace(
    model: Source,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The trace to write.")],
    force: flags.Force = False,
    audio: flags.Audio = None,
    text: flags.Texts = None,
    inputs: flags.Inputs = None,
    gradients: flags.Gradients = False,
    device: flags.Device = None,
    take: flags.Take = None,
    config: flags.Config = None,
    vocab: flags.Vocab = None,
    settings: flags.Set = None,
    as_json: flags.Json = False,
) -> None:
    """Save every layer's output, to verify against on another machine."""
    with working(as_json):
        from portamento.report.text import assumed, count, section

        traced = portamento.trace(
            model,
            output,
            inputs,
            audio=audio,
            text=text,
            gradients=gradients,
            device=device,
            force=force,
            **_reading(take, config, vocab, settings),
        )
    if as_json:
        print_json(traced)
        return
    console = terminal()
    section(console, "Model", [traced.implementation])
    section(console, "Traced", [f"{count(len(traced.layers), 'layer')} on {'; '.join(traced.cases)}"])
    section(console, "Assumed", assumed(traced.assumptions))
    section(console, "Wrote", [traced.output])


@app.command(epilog="Example: portamento match model.pt model.pdparams -o recipe.yaml")
def match(
    a: Source,
    b: Source,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The recipe to write.")],
    force: flags.Force = False,
    take: flags.Take = None,
    as_json: flags.Json = False,
) -> None:
    """Work out the recipe that turns A into B, from two saves of one model."""
    with working(as_json):
        from portamento.errors import some
        from portamento.report.text import count, section

        found = portamento.match(a, b, output, force=force, take=take)
    if as_json:
        print_json(found)
    else:
        console = terminal()
        section(console, "Matched", [f"{count(found.matched, 'tensor')} of B, in {count(found.rules, 'rule')}"])
        section(console, "Ambiguous", found.ambiguous)
        for label, names in (("Unused", found.unused), ("Not filled", found.unfilled)):
            section(console, label, [some(names, 8)] if names else [])
        section(console, "Wrote", [found.output])
    if not found.passed:
        raise typer.Exit(DIFFERS)


@app.command(epilog="Example: portamento transcribe facebook/wav2vec2-base-960h speech.flac")
def transcribe(
    model: Source,
    audio: Annotated[list[str], Argument(help="WAV, FLAC, MP3 or OGG.", show_default=False)],
    search: flags.Search = "greedy",
    chunk_size: flags.ChunkSize = None,
    left_chunks: flags.LeftChunks = None,
    take: flags.Take = None,
    config: flags.Config = None,
    vocab: flags.Vocab = None,
    settings: flags.Set = None,
    as_json: flags.Json = False,
) -> None:
    """Turn speech into text, with a model of any layout."""
    with working(as_json):
        from portamento.api.sources import reading_of
        from portamento.api.transcribe import transcribe
        from portamento.report.text import assumed, plain, section

        heard = transcribe(
            model, audio, reading_of(**_reading(take, config, vocab, settings)), search, chunk_size, left_chunks
        )
        section(terminal(), "Assumed", assumed(heard.assumptions))
    if as_json:
        print_json(heard)
        return
    for said in heard.results:
        print(*([plain(said.audio)] if len(audio) > 1 else []), plain(said.text), sep="\t")


@app.command(epilog="Example: portamento lint encoder.onnx --for xj3")
def lint(
    model: Source,
    device: Annotated[Literal["xj3"], Option("--for", help="Whose limits to hold it to.", case_sensitive=False)],
    as_json: flags.Json = False,
) -> None:
    """List the nodes that break a device's limits, or fall back to its CPU."""
    with working(as_json):
        from portamento.api.lint import lint
        from portamento.report.data import as_data
        from portamento.report.lint import print_lint

        found = lint(model)
    if as_json:
        print_json(found)
    else:
        print_lint(terminal(), as_data(found))
    if not found.passed:
        raise typer.Exit(DIFFERS)
