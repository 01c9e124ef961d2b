"""A verdict as one HTML file, with no script and nothing to fetch."""

import base64
import html
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure

from portamento.conversion.result import Conversion
from portamento.report.faults import side_by_side
from portamento.report.mended import fix_headline, fix_sections
from portamento.report.proof import describe_cost, describe_coverage, headline, not_proven, proven
from portamento.report.text import assumed, ledger_lines
from portamento.tensors import Array
from portamento.verification.tolerance import MULTIPLE
from portamento.verification.verdict import Compared, Verdict


def _image(figure: Figure) -> str:
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()


def _depth_chart(rows: Sequence[Compared]) -> str:
    """Names stay out of the charts: matplotlib would read a dollar sign in one as mathematics."""
    figure = Figure((9, 3), layout="constrained")
    axes = figure.subplots()
    depth = np.arange(1, len(rows) + 1)
    noise = np.array([row.noise or np.nan for row in rows])
    error = np.array([row.error for row in rows])
    finite = np.r_[noise, error][np.isfinite(np.r_[noise, error]) & (np.r_[noise, error] > 0)]
    low, high = (finite.min() / 4, finite.max() * MULTIPLE * 3) if finite.size else (1e-8, 1.0)
    error, passed = np.clip(error, low * 1.3, high / 1.3), np.array([row.passed for row in rows])
    axes.fill_between(depth, low, noise * MULTIPLE, step="mid", color="#dcefe0", label="allowed")
    axes.step(depth, noise, where="mid", color="#6b7280", linewidth=1, label="the reference's noise")
    axes.plot(depth[passed], error[passed], ".", color="#15803d", label="error")
    if not passed.all():
        axes.plot(depth[~passed], error[~passed], "x", color="#b91c1c", markersize=4, label="too large")
    axes.set(yscale="log", ylim=(low, high), xlabel="layer, in the order that they finish", ylabel="largest difference")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return _image(figure)


def _layer_pictures(reference: Array, port: Array) -> str:
    figure = Figure((9, 2.8), layout="constrained")
    with np.errstate(all="ignore"):
        panels = {"reference": reference, "port": port, "port - reference": port - reference}
    for axes, (title, values) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        scaled = values if "-" in title else reference
        reach = float(np.abs(scaled[np.isfinite(scaled)]).max(initial=0)) or 1.0
        drawn = axes.imshow(
            values, aspect="auto", origin="lower", cmap="RdBu_r", vmin=-reach, vmax=reach, interpolation="nearest"
        )
        axes.set(title=title, xlabel="time", ylabel="channel" if values is reference else "", facecolor="black")
        figure.colorbar(drawn)
    return _image(figure)


def in_a_notebook(verdict: Verdict) -> str:
    """In a frame of its own, so that the page's styles and the notebook's leave each other alone."""
    size = "width: 100%; height: 40rem; border: 0; resize: vertical"
    return f'<iframe sandbox title="Portamento" style="{size}" srcdoc="{html.escape(page(verdict))}"></iframe>'


def page(verdict: Verdict) -> str:
    ledger = verdict.ledger if isinstance(verdict, Conversion) else []
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True)
    return template.render(
        verdict=verdict,
        headline=headline(verdict),
        faults=[(found, side_by_side(found.operation)) for found in verdict.divergences],
        fix_headline=verdict.fix and fix_headline(verdict.fix),
        fix_sections=fix_sections(verdict.fix) if verdict.fix else {},
        proven=list(proven(verdict)) if verdict.passed else [],
        not_proven=list(not_proven(verdict)) if verdict.passed else [],
        usage=verdict.usage if isinstance(verdict, Conversion) else "",
        levels=vars(verdict.levels),
        assumptions=assumed(verdict.assumptions),
        coverage=describe_coverage(verdict.coverage),
        cost=verdict.cost and describe_cost(verdict.cost),
        chart=verdict.layers and _depth_chart(verdict.layers),
        pictures=verdict._pictures and _layer_pictures(*verdict._pictures),
        ledger=ledger,
        ledger_summary=ledger_lines(ledger, with_changes=True) if ledger else [],
        multiple=MULTIPLE,
    )
