"""--report and --pairs: the files that go with a verification."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.formats import guard
from portamento.formats.folders import USUAL_NAMES, is_companion
from portamento.formats.reads import forget_read, only_looking
from portamento.formats.staging import write_text
from portamento.formats.tables import SEPARATORS, table_rows
from portamento.formats.text import read_text, read_yaml
from portamento.sources.source import Place
from portamento.verification.verdict import Verdict

_LAYER = re.compile(r"[\w./#-]*\w")
_NAME_A_FILE = "Name a file of its own, such as report.html."
_REPORT_START = re.compile(
    rb"\s*<!doctype html>\s*<html lang=\"en\">(\s*<meta [^>]*>)*"
    rb"\s*<meta http-equiv=\"Content-Security-Policy\" [^>]*>\s*<title>Portamento: "
)
"""How page.html starts, and has in every version."""


def _is_report(path: Path) -> bool:
    with only_looking(), path.open("rb") as file:
        return bool(_REPORT_START.match(file.read(1024)))


def check_report(report: Place | None, inputs: Iterable[Path] = ()) -> None:
    """A report replaces only an earlier report, or an empty file that is no input."""
    if report is None:
        return
    path, inputs = Path(report), list(inputs)
    if path.is_dir():
        raise PortamentoError(f"--report {report} is a folder", _NAME_A_FILE)
    guard.check_place(path)
    if path.is_file() and _is_report(path):
        forget_read(path)  # it may have been copied along with the files beside a model
        return
    if any(guard.real(one).is_relative_to(guard.real(path)) for one in inputs):
        raise PortamentoError(f"--report {report} would replace a file that the command reads or writes", _NAME_A_FILE)
    guard.refuse_inputs(path, [path], inputs)
    if path.is_file() and path.stat().st_size:
        raise PortamentoError(
            f"--report {report} would replace a file that is not an earlier report",
            "Choose another name, or delete that file first.",
        )


def check_report_beside(report: Place | None, output: Path, built: Path | None = None) -> None:
    """A report may go inside a port's folder, but not over any of it. `built` is that port, once it is staged."""
    if report is None:
        return
    place, port = guard.real(Path(report)), guard.real(output)
    clash = PortamentoError(f"--report {report} would replace the port, or a part of it", _NAME_A_FILE)
    if port.is_relative_to(place):
        raise clash
    if not place.is_relative_to(port):
        return
    if place.name in USUAL_NAMES or is_companion(place.name):
        raise clash
    if built is not None:
        inner = place.relative_to(port)
        if any((built / parent).is_file() for parent in inner.parents) or (built / inner).is_dir():
            raise clash
        if (built / inner).is_file() and not _is_report(built / inner):
            raise clash


def write_report(report: Place | None, verdict: Verdict) -> None:
    if report is not None:
        from portamento.report.html import page

        text = page(verdict)
        check_report(report)  # again: something may have taken its place since
        write_text(Path(report), text)


def _pairs_file(path: Path) -> Any:
    if path.suffix.lower() in (".csv", ".tsv", ".txt") and (
        rows := table_rows(path, read_text(path), (["reference"], ["port"]), _LAYER.fullmatch, SEPARATORS + " ")
    ):
        return [(row.get("reference", ""), row.get("port")) for _, row in rows]
    return read_yaml(path, as_text=True)


def read_pairs(pairs: Place | Mapping[str, str | None] | None) -> Mapping[str, str | None]:
    """YAML or JSON, as a mapping or a list of pairs; or a table with the columns `reference` and `port`."""
    if pairs is None or isinstance(pairs, Mapping):
        return pairs or {}
    data: Any = pairs if isinstance(pairs, (list, tuple)) else _pairs_file(Path(pairs))
    data = data["pairs"] if isinstance(data, dict) and isinstance(data.get("pairs"), (dict, list)) else data
    rows: list[Any] = list(data.items()) if isinstance(data, dict) else [data] if isinstance(data, str) else data or []
    rows = [
        (row["reference"], row["port"]) if isinstance(row, dict) and set(row) == {"reference", "port"} else row
        for row in rows
    ]
    if not rows and not isinstance(pairs, (list, tuple)):
        raise PortamentoError(f"{pairs} lists no pairs", "Write each as `reference: port`, or leave --pairs out.")
    for row in rows:
        if not isinstance(row, (list, tuple)) or len(row) != 2 or not all(isinstance(name, str | None) for name in row):
            raise PortamentoError(
                f"the pairs have the entry {row}, which is not two layer names", "Write each as `reference: port`."
            )
    return {reference: None if port in (None, "", "null", "~") else port for reference, port in rows}
