"""The commands that port and prove: convert, verify and trace."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import portamento
from portamento.cli import options as flags
from portamento.cli.app import app
from portamento.cli.options import Source, key_values, reading, state_pairs
from portamento.cli.session import DIFFERS, print_json, terminal, working
from portamento.errors import PortamentoError


def _conclude(verdict: Any, as_json: bool, layers: bool) -> None:
    from portamento.report.verdict import print_verdict

    if as_json:
        print_json(verdict)
    else:
        print_verdict(terminal(), verdict, details=layers)
    if verdict.passed is False:
        raise typer.Exit(DIFFERS)


@app.command(epilog="Example: portamento convert facebook/wav2vec2-base-960h out --to flax")
def convert(
    paths: Annotated[list[str], Argument(metavar="[PREFIX=]SOURCE... OUTPUT", show_default=False)],
    to: Annotated[
        str,
        Option(
            "--to",
            metavar="TARGET",
            help="A library: transformers, torchaudio, flax, wenet, paddle, diffusers, ace-step, openai-whisper, nemo. "
            "A runtime: onnx, sherpa-onnx, bpu, coreml, litert, ctranslate2, whisper-cpp, mlx. "
            "A container: safetensors, torch, npz, pdparams, msgpack.",
        ),
    ],
    recipe: Annotated[Path | None, Option(metavar="FILE", help="Rules that rename and reshape tensors.")] = None,
    average: Annotated[bool, Option("--average", help="Average the sources.")] = False,
    option: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="An option of the target.")] = None,
    dtype: Annotated[str | None, Option("--dtype", metavar="DTYPE", help="float32, float16 or bfloat16.")] = None,
    shard_size: Annotated[str | None, Option(metavar="SIZE", help="Shard above this size, such as 2GB.")] = None,
    quantize: Annotated[str | None, Option(metavar="SCHEME", help="int8, int5 or int4, within --budget.")] = None,
    chunk_size: flags.ChunkSize = None,
    left_chunks: flags.LeftChunks = None,
    no_verify: Annotated[bool, Option("--no-verify", help="Write without checking.")] = False,
    force: flags.Force = False,
    audio: flags.Audio = None,
    text: flags.Texts = None,
    manifest: flags.Manifest = None,
    inputs: flags.Inputs = None,
    gradients: flags.Gradients = False,
    device: flags.Device = None,
    vary: flags.Vary = None,
    state: flags.State = None,
    require: flags.Require = None,
    budget: flags.Budget = None,
    report: flags.Report = None,
    layers: flags.Layers = False,
    weights: flags.Weights = None,
    adapter: flags.Adapter = None,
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
            manifest=manifest,
            inputs=inputs,
            gradients=gradients,
            device=device,
            vary=vary or None,
            state=state_pairs(state),
            require=require,
            budget=budget,
            report=report,
            weights=weights,
            adapter=flags.one_adapter(adapter),
            **reading(take, config, vocab, settings),
        )
    _conclude(result, as_json, layers)


@app.command(epilog="Example: portamento verify model.pt ported --audio speech.wav")
def verify(
    reference: Source,
    port: Source,
    pairs: flags.Pairs = None,
    audio: flags.Audio = None,
    text: flags.Texts = None,
    manifest: flags.Manifest = None,
    inputs: flags.Inputs = None,
    gradients: flags.Gradients = False,
    device: flags.Device = None,
    vary: flags.Vary = None,
    state: flags.State = None,
    require: flags.Require = None,
    budget: flags.Budget = None,
    report: flags.Report = None,
    layers: flags.Layers = False,
    fix: flags.Fix = None,
    force: flags.Force = False,
    weights: flags.Weights = None,
    adapter: flags.Adapter = None,
    take: flags.Take = None,
    config: flags.Config = None,
    vocab: flags.Vocab = None,
    settings: flags.Set = None,
    as_json: flags.Json = False,
) -> None:
    """Run two models, and name every fault: its layer, its operation and its cause."""
    with working(as_json):
        result = portamento.verify(
            reference,
            port,
            inputs,
            pairs=pairs,
            audio=audio,
            text=text,
            manifest=manifest,
            gradients=gradients,
            device=device,
            vary=vary or None,
            state=state_pairs(state),
            require=require,
            budget=budget,
            report=report,
            fix=fix,
            force=force,
            weights=weights,
            adapter=flags.one_adapter(adapter),
            **reading(take, config, vocab, settings),
        )
    _conclude(result, as_json, layers)


@app.command(epilog="Example: portamento trace model.pt -o reference.safetensors")
def trace(
    model: Source,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The trace to write.")],
    force: flags.Force = False,
    audio: flags.Audio = None,
    text: flags.Texts = None,
    manifest: flags.Manifest = None,
    inputs: flags.Inputs = None,
    gradients: flags.Gradients = False,
    device: flags.Device = None,
    vary: flags.Vary = None,
    weights: flags.Weights = None,
    adapter: flags.Adapter = None,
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
            manifest=manifest,
            gradients=gradients,
            device=device,
            vary=vary or None,
            force=force,
            weights=weights,
            adapter=flags.one_adapter(adapter),
            **reading(take, config, vocab, settings),
        )
    if as_json:
        print_json(traced)
        return
    console = terminal()
    section(console, "Model", [traced.implementation])
    section(console, "Traced", [f"{count(len(traced.layers), 'layer')} on {'; '.join(traced.cases)}"])
    section(console, "Assumed", assumed(traced.assumptions))
    section(console, "Notes", traced.notes)
    section(console, "Wrote", [traced.output])
