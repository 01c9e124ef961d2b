"""--report and --pairs: the files that go with a verification."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.formats.staging import check_output, write_text
from portamento.formats.tables import table_rows
from portamento.formats.text import read_text, read_yaml
from portamento.recipes.ledger import Entry
from portamento.sources.source import Place
from portamento.verification.verdict import Verdict

_LAYER = re.compile(r"[\w./#-]*\w")


def check_report(report: Place | None, inputs: Iterable[Path]) -> None:
    """A report replaces an older one, but never a folder or a file that the command reads."""
    if report is not None:
        check_output(Path(report), inputs, force=True)
        if Path(report).is_dir():
            raise PortamentoError(f"--report {report} is a folder", "Name a file, such as report.html.")


def write_report(report: Place | None, verdict: Verdict, ledger: Sequence[Entry] = ()) -> None:
    if report is not None:
        from portamento.report.html import page

        write_text(Path(report), page(verdict, ledger))


def _pairs_file(path: Path) -> Any:
    if path.suffix.lower() in (".csv", ".tsv", ".txt") and (
        rows := table_rows(path, read_text(path), (["reference"], ["port"]), _LAYER.fullmatch, "\t;,| ")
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
    return {ours: None if theirs in (None, "", "null", "~") else theirs for ours, theirs in rows}
