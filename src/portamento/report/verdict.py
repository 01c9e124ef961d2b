"""A verdict, for the terminal: the result first, and the layers only on a failure or on request."""

import io
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from portamento.conversion.parts.settings import INERT
from portamento.conversion.result import Conversion
from portamento.errors import some
from portamento.measure.sensitivity import Choice
from portamento.recipes.ledger import SourcePart
from portamento.report.export import print_export
from portamento.report.faults import print_faults
from portamento.report.layers import print_layers
from portamento.report.mended import print_fix
from portamento.report.proof import against_the_noise, describe_cost, describe_coverage, headline, not_proven, proven
from portamento.report.text import assumed, count, ledger_lines, plain, section
from portamento.verification.verdict import Verdict

_STYLES = {"passed": "green", "failed": "bold red", "not_run": "yellow"}
_CARRIED = (("file", "changed", "converted"), ("file", "kept", "copied"), ("metadata", "kept", "metadata"))
_MOST_CASES = 16
_MOST_TRANSCRIPTS = 3
_LONGEST_TRANSCRIPT = 200  # characters


def print_verdict(console: Console, verdict: Verdict, details: bool = False) -> None:
    """`details` adds every layer, and all that was run."""
    style = "yellow" if verdict.passed is None else "bold green" if verdict.passed else "bold red"
    console.print(plain(headline(verdict), style), soft_wrap=True)
    print_faults(console, verdict.divergences)
    console.print()
    if details or verdict.passed is False:
        print_layers(console, verdict, every_row=details)
    section(console, "Levels", [_levels(verdict)])
    if verdict.passed:
        section(console, "Proven", proven(verdict))
        section(console, "Not proven", not_proven(verdict))
    for label, side in (("Reference", verdict.reference), ("Port", verdict.port)):
        section(console, label, [side.name] if side else [])
    if details or verdict.passed is False:
        _print_runs(console, verdict)
    _print_transcripts(console, verdict, only_unequal=not details)
    section(console, "Cost", [describe_cost(verdict.cost)] if verdict.cost else [])
    section(console, "Assumed", assumed(verdict.assumptions))
    if isinstance(verdict, Conversion):
        _print_conversion(console, verdict, details)
    section(console, "Notes", verdict.notes if details else _brief_notes(verdict))
    print_fix(console, verdict.fix)
    if isinstance(verdict, Conversion):
        _print_output(console, verdict)


def as_text(verdict: Verdict) -> str:
    text = io.StringIO()
    console = Console(file=text, width=100, markup=False, highlight=False, color_system=None, force_jupyter=False)
    print_verdict(console, verdict)
    return text.getvalue().rstrip()


def _levels(verdict: Verdict) -> Text:
    levels = [
        Text.assemble(f"{name} ", (state.replace("_", " "), _STYLES[state]))
        for name, state in vars(verdict.levels).items()
    ]
    return Text(", ").join(levels)


def _brief_notes(verdict: Verdict) -> list[str]:
    """Without those that are told above, and with the harmless ones in one line."""
    told = {one.note for one in verdict.coverage.skipped}
    if verdict.passed:
        told.update(not_proven(verdict))
    notes = [note for note in verdict.notes if note not in told]
    telling = [note for note in notes if f"({INERT})" not in note]
    if len(telling) < len(notes):
        telling.append("Settings that change no result at inference were left out. --layers names them.")
    return telling


def _print_runs(console: Console, verdict: Verdict) -> None:
    if verdict.layers:
        cases = "; ".join(verdict.cases[:_MOST_CASES])
        if len(verdict.cases) > _MOST_CASES:
            cases += f"; and {len(verdict.cases) - _MOST_CASES} more"
        section(console, "Compared", [f"{count(len(verdict.layers), 'layer')} on {cases}", against_the_noise(verdict)])
    section(console, "Coverage", describe_coverage(verdict.coverage))
    if verdict.padding:
        how = "padded in the same way" if verdict.padding == "padded" else "run on each item alone"
        section(console, "Padding", [f"the port matches the reference {how}"])
    unpaired = (("reference", verdict.unpaired.reference), ("port", verdict.unpaired.port))
    section(console, "Unpaired", [f"in the {side}: {some(names)}" for side, names in unpaired if names])


def _print_transcripts(console: Console, verdict: Verdict, only_unequal: bool) -> None:
    shown = [said for said in verdict.transcripts if not (only_unequal and said.equal)]
    for said in shown[:_MOST_TRANSCRIPTS]:
        reference, port = said.reference[:_LONGEST_TRANSCRIPT], said.port[:_LONGEST_TRANSCRIPT]
        section(console, "Transcript", [said.audio, f"reference: {reference}", f"port:      {port}"])


def _print_conversion(console: Console, result: Conversion, details: bool) -> None:
    no_file = result.export is not None and result.export.route is None
    if result.ledger and not no_file:
        section(console, "Tensors", ledger_lines(result.ledger, with_changes=details or not result.layers))
    print_export(console, result.export)
    section(console, "Carried", _carried(result.parts) if details else [])
    section(console, "Quantised", _precisions(result.quantisation) if result.quantisation else [])


def _precisions(choice: Choice) -> list[str]:
    lines = [f"{choice.share:.0%} of the {choice.of}, at a cost of {choice.cost:.2%} on the calibration audio"]
    for scheme in dict.fromkeys(layer.scheme for layer in choice.layers):
        layers = sorted((layer for layer in choice.layers if layer.scheme == scheme), key=lambda layer: -layer.cost)
        lines.append(f"{count(len(layers), 'layer')} {scheme}: {some((one.layer for one in layers), 2)}")
    return lines


def _carried(parts: Sequence[SourcePart]) -> list[str]:
    """Those that were left out are in the notes."""
    lines = []
    for kind, action, label in _CARRIED:
        if names := [part.name for part in parts if (part.kind, part.action) == (kind, action)]:
            lines.append(f"{label}: {some(names, 12)}")
    if settings := sum(part.kind == "setting" and part.action != "dropped" for part in parts):
        lines.append(count(settings, "setting"))
    return lines


def _print_output(console: Console, result: Conversion) -> None:
    if result.usage:  # in one line, so that it can be copied
        console.print(Text.assemble(("Load it     ", "bold"), plain(result.usage)), soft_wrap=True)
    console.print()
    console.print(plain(f"Wrote {result.output}" if result.output else "Nothing was written."), soft_wrap=True)
