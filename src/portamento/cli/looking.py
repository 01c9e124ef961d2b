"""The commands that look at weights and graphs: inspect, diff, match and lint."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

import portamento
from portamento.cli import options as flags
from portamento.cli.app import app
from portamento.cli.options import Source, reading
from portamento.cli.session import DIFFERS, print_json, terminal, working


@app.command(epilog="Example: portamento inspect checkpoint_best.pt")
def inspect(
    source: Source,
    tensors: Annotated[bool, Option("--tensors", help="List every tensor and setting.")] = False,
    weights: flags.Weights = None,
    adapter: flags.Adapter = None,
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

        found = portamento.open(
            source, weights=weights, adapter=flags.one_adapter(adapter), **reading(take, config, vocab, settings)
        )
    if as_json:
        print_json(found)
    else:
        print_inspection(terminal(), as_data(found), tensors)


@app.command(epilog="Example: portamento diff epoch_9.pt model.safetensors")
def diff(
    a: Source,
    b: Source,
    weights: flags.Weights = None,
    adapter: flags.Adapter = None,
    take: flags.Take = None,
    as_json: flags.Json = False,
) -> None:
    """Compare two checkpoints' weights: names, shapes, and how far values moved."""
    with working(as_json):
        from portamento.api.inspect import diff
        from portamento.report.checkpoints import print_difference
        from portamento.report.data import as_data

        found = diff(a, b, weights=weights, adapter=flags.one_adapter(adapter), take=take)
    if as_json:
        print_json(found)
    else:
        print_difference(terminal(), as_data(found))
    if not found.equal:
        raise typer.Exit(DIFFERS)


@app.command(epilog="Example: portamento match model.pt model.pdparams -o recipe.yaml")
def match(
    a: Source,
    b: Source,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The recipe to write.")],
    force: flags.Force = False,
    inputs: flags.Inputs = None,
    weights: flags.Weights = None,
    take: flags.Take = None,
    as_json: flags.Json = False,
) -> None:
    """Work out the recipe that turns A into B, from two saves of one model, or a class and its untrained twin."""
    with working(as_json):
        from portamento.errors import some
        from portamento.report.proof import headline
        from portamento.report.text import count, section

        found = portamento.match(a, b, output, inputs, force=force, weights=weights, take=take)
    if as_json:
        print_json(found)
    else:
        console = terminal()
        section(console, "Matched", [f"{count(found.matched, 'tensor')} of B, in {count(found.rules, 'rule')}"])
        section(console, "Ambiguous", found.ambiguous)
        for label, names in (("Unused", found.unused), ("Not filled", found.unfilled)):
            section(console, label, [some(names, 8)] if names else [])
        if found.verdict is not None:
            section(console, "Verified", [headline(found.verdict)])
        section(console, "Notes", found.notes)
        section(console, "Wrote", [found.output])
    if not found.passed:
        raise typer.Exit(DIFFERS)


@app.command(epilog="Example: portamento lint encoder.onnx --for xj3")
def lint(
    model: Source,
    device: Annotated[Literal["xj3", "ane"], Option("--for", help="Whose limits to hold it to.", case_sensitive=False)],
    as_json: flags.Json = False,
) -> None:
    """List the nodes that break a device's limits, or fall back to its CPU."""
    with working(as_json):
        from portamento.api.lint import lint
        from portamento.report.data import as_data
        from portamento.report.lint import print_lint

        found = lint(model, device)
    if as_json:
        print_json(found)
    else:
        print_lint(terminal(), as_data(found))
    if not found.passed:
        raise typer.Exit(DIFFERS)
