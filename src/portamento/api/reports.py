"""--report and --pairs: the files that go with a verification."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from portamento.api.sources import Place
from portamento.errors import PortamentoError
from portamento.formats.staging import check_output, write_text
from portamento.formats.text import read_text, read_yaml
from portamento.parity.verdict import Verdict
from portamento.recipes.ledger import Entry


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


def read_pairs(pairs: Place | Mapping[str, str | None] | None) -> Mapping[str, str | None]:
    """YAML or JSON, as a mapping or a list of pairs; or a table of two columns."""
    if pairs is None or isinstance(pairs, Mapping):
        return pairs or {}
    if not isinstance(pairs, (list, tuple)):
        path = Path(pairs)
        table = path.suffix.lower() in (".csv", ".tsv", ".txt") and not any(mark in read_text(path) for mark in ":[")
        data = read_text(path) if table else read_yaml(path, as_text=True)
    else:
        data = pairs
    if isinstance(data, str):
        cells = (line.translate(str.maketrans(',;"', "   ")).split() for line in read_text(path).splitlines())
        data = [
            row
            for row in cells
            if row and not row[0].startswith("#") and [c.lower() for c in row] != ["reference", "port"]
        ]
    data = data["pairs"] if isinstance(data, dict) and isinstance(data.get("pairs"), (dict, list)) else data
    rows = list(data.items()) if isinstance(data, dict) else data or []
    rows = [
        (row["reference"], row["port"]) if isinstance(row, dict) and set(row) == {"reference", "port"} else row
        for row in rows
    ]
    for row in rows:
        if not isinstance(row, (list, tuple)) or len(row) != 2 or not all(isinstance(name, str | None) for name in row):
            raise PortamentoError(
                f"the pairs have the entry {row}, which is not two layer names", "Write each as `reference: port`."
            )
    return {ours: None if theirs in (None, "", "null", "~") else theirs for ours, theirs in rows}
