"""A verdict, for the terminal."""

import io
import re
from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from portamento.errors import some
from portamento.measure.sensitivity import Choice
from portamento.model import Cost
from portamento.recipes.ledger import Entry, SourcePart
from portamento.report.export import print_export
from portamento.report.faults import print_faults
from portamento.report.mended import print_fix
from portamento.report.text import assumed, count, ledger_lines, plain, section, table
from portamento.verification.tolerance import MULTIPLE
from portamento.verification.verdict import Compared, Coverage, Verdict

_STYLES = {"passed": "green", "failed": "bold red", "not_run": "yellow"}
_AROUND = 4  # rows shown on each side of the first wrong one
_MOST_ROWS = 40
_CARRIED = (("file", "changed", "converted"), ("file", "kept", "copied"), ("metadata", "kept", "metadata"))
_MOST_CASES = 16


def _block(name: str) -> str:
    name = name.partition("/")[2] if name.startswith("chunk ") else name
    found = re.match(r".*?(^|\.)\d+(?=\.|$)", name)
    return found[0] if found else name.partition("#")[0]


def _shown(rows: Sequence[Compared]) -> list[tuple[str, Compared]]:
    """The rows around the first wrong one; or if all are right, the worst of each numbered block."""
    wrong = next((index for index, row in enumerate(rows) if not row.passed), None)
    if wrong is not None:
        return [(row.name, row) for row in rows[max(wrong - _AROUND, 0) : wrong + _AROUND + 1]]
    worst: dict[str, Compared] = {}
    for row in rows:
        block = _block(row.name)
        worst[block] = max(worst.get(block, row), row, key=lambda one: one.times_noise)
    highest = sorted(worst, key=lambda block: -worst[block].times_noise)[:_MOST_ROWS]
    return [(block, row) for block, row in worst.items() if block in highest]


def _print_rows(console: Console, title: str, rows: Sequence[Compared]) -> None:
    lines = [
        (
            name,
            f"{row.error:.1e}",
            f"{row.noise:.1e}",
            f"{row.times_noise:.1f}" if row.times_noise < 1000 else f"{row.times_noise:.0e}",
            Text("ok", "green") if row.passed else Text("WRONG", "bold red"),
        )
        for name, row in _shown(rows)
    ]
    console.print(table((title, "error", "noise", "x noise", ""), lines))
    console.print()


def _cases(names: Sequence[str]) -> str:
    rest = f"; and {len(names) - _MOST_CASES} more" if len(names) > _MOST_CASES else ""
    return "; ".join(names[:_MOST_CASES]) + rest


def describe_cost(cost: Cost) -> str:
    where = f" in {cost.output}" if cost.output else ""
    if cost.measure == "spectra":
        return f"{cost.fraction:.2%} of the spectrum is error{where}, phase and timing aside (budget {cost.budget:.2%})"
    what = f"of {cost.labels} changed, near-ties aside" if cost.measure == "labels" else "of the signal is error"
    return f"{cost.fraction:.2%} {what}{where} (SNR {cost.snr_db:.1f} dB; budget {cost.budget:.2%})"


def describe_coverage(coverage: Coverage) -> list[str]:
    lines = []
    if coverage.shortest_input and coverage.longest_input:
        lines.append(f"inputs from {coverage.shortest_input:,} to {coverage.longest_input:,} long")
    if coverage.variations:
        lines.append(f"varied: {', '.join(coverage.variations)}")
    if coverage.windowed:
        lines.append(f"run in windows: {some(coverage.windowed)}")
    if coverage.outputs_only:
        lines.append(f"only outputs on {some(coverage.outputs_only, 2)}; layers on the others")
    by_reason = defaultdict(list)
    for one in coverage.skipped:
        by_reason[one.reason].append(one.case or one.variation)
    lines += [f"not tried: {some(names)} ({reason})" for reason, names in by_reason.items()]
    if coverage.outputs_left_out:
        lines.append(f"outputs left out: {some(coverage.outputs_left_out)}")
    if coverage.weights_unreached:
        lines.append(f"weights that no input reached: {some(coverage.weights_unreached)}")
    return lines


def describe_choice(choice: Choice) -> list[str]:
    lines = [f"{choice.share:.0%} of the {choice.of}, at a cost of {choice.cost:.2%} on the calibration audio"]
    for scheme in dict.fromkeys(layer.scheme for layer in choice.layers):
        layers = sorted((layer for layer in choice.layers if layer.scheme == scheme), key=lambda layer: -layer.cost)
        lines.append(f"{count(len(layers), 'layer')} {scheme}: {some((one.layer for one in layers), 2)}")
    return lines


def describe_carried(parts: Sequence[SourcePart]) -> list[str]:
    """Those that were left out are in the notes."""
    lines = []
    for kind, action, label in _CARRIED:
        if names := [part.name for part in parts if (part.kind, part.action) == (kind, action)]:
            lines.append(f"{label}: {some(names, 12)}")
    if settings := sum(part.kind == "setting" and part.action != "dropped" for part in parts):
        lines.append(count(settings, "setting"))
    return lines


def headline(verdict: Verdict) -> str:
    if verdict.passed is None:
        return "NOT VERIFIED"
    if verdict.first_divergence:
        return f"FAILED at {verdict.first_divergence.layer}: {verdict.first_divergence.cause}"
    if not verdict.passed:
        return "FAILED: nothing could be checked"
    if verdict.levels.outputs == "passed":
        return "PASSED"
    if verdict.cost:
        return "PASSED on its cost only: layers were not compared" + (" exactly" if verdict.layers else "")
    return "PASSED on weights only: outputs were not run"


def print_verdict(
    console: Console, verdict: Verdict, ledger: Sequence[Entry] = (), choice: Choice | None = None
) -> None:
    for title, rows in (("Layer", verdict.layers), ("Loss or gradient", verdict.gradients)):
        if rows:
            _print_rows(console, title, rows)
    export = getattr(verdict, "export", None)
    if ledger and not (export and export.route is None):  # with no file, nothing became of any tensor
        section(console, "Tensors", ledger_lines(ledger))
    print_export(console, export)
    section(console, "Carried", describe_carried(getattr(verdict, "parts", ())))
    for label, side in (("Reference", verdict.reference), ("Port", verdict.port)):
        section(console, label, [side.name] if side else [])
    if verdict.layers:
        worst = max(row.times_noise for row in (*verdict.layers, *verdict.gradients))
        compared = f"{count(len(verdict.layers), 'layer')} on {_cases(verdict.cases)}"
        section(console, "Compared", [compared, f"at worst {worst:.2g} times the noise, of {MULTIPLE} allowed"])
    section(console, "Coverage", describe_coverage(verdict.coverage))
    if verdict.padding:
        how = "padded in the same way" if verdict.padding == "padded" else "run on each item alone"
        section(console, "Padding", [f"the port matches the reference {how}"])
    unpaired = (("reference", verdict.unpaired.reference), ("port", verdict.unpaired.port))
    section(console, "Unpaired", [f"in the {side}: {some(names)}" for side, names in unpaired if names])
    for said in verdict.transcripts[:3]:
        section(
            console,
            "Transcript",
            [said.audio, f"reference: {said.reference[:200]}", f"port:      {said.port[:200]}"],
        )
    section(console, "Quantised", describe_choice(choice) if choice else [])
    section(console, "Cost", [describe_cost(verdict.cost)] if verdict.cost else [])
    section(console, "Assumed", assumed(verdict.assumptions))
    section(console, "Notes", verdict.notes)
    levels = [
        Text.assemble(f"{name} ", (state.replace("_", " "), _STYLES[state]))
        for name, state in vars(verdict.levels).items()
    ]
    section(console, "Levels", [Text(", ").join(levels)])
    console.print()
    style = "yellow" if verdict.passed is None else "bold green" if verdict.passed else "bold red"
    console.print(plain(headline(verdict), style), soft_wrap=True)
    print_faults(console, verdict.divergences)
    print_fix(console, verdict.fix)


def as_text(verdict: Verdict) -> str:
    console = Console(file=io.StringIO(), width=100, markup=False, highlight=False, emoji=False, color_system=None)
    with console.capture() as captured:
        print_verdict(console, verdict)
    return captured.get()
