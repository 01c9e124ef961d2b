"""`portamento.json`: where a port came from, and how it was checked."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from portamento import extras
from portamento.conversion.gather import Opened
from portamento.errors import DamagedFile, PortamentoError
from portamento.formats.folders import files_under
from portamento.formats.text import json_text, read_settings
from portamento.recipes.recipe import Recipe
from portamento.sources.adapter_files import AdapterFiles
from portamento.verification.verdict import Levels

NAME, VERSION = "portamento.json", 1

_EVIDENCE = ("passed", "levels", "reference", "port", "cases", "padding", "transcripts", "cost", "quantisation")
_SAMPLES, _SAMPLE_BYTES = 16, 2**16


class _Source(BaseModel, extra="allow"):
    name: str
    fingerprint: str | None


class _Evidence(BaseModel, extra="allow"):
    levels: Levels


class _Record(BaseModel, extra="allow"):
    target: str
    sources: list[_Source]
    evidence: _Evidence
    written: dict[str, dict[str, Any]] | None = None


def describe_file(path: Path) -> dict[str, Any]:
    """Enough to know it again. Past a mebibyte only evenly spread samples are digested, so size costs no time."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return {"bytes": size, "digest": digest.hexdigest()[:16]}


def write_record(
    folder: Path, data: dict[str, Any], opened: Sequence[Opened], rules: Recipe | None, adapter: AdapterFiles | None
) -> None:
    """`data` is the conversion's result, as --json prints it."""
    record = {
        "version": VERSION,
        "target": data["target"],
        "sources": [source.provenance() for source in opened],
        "recipe": {"user": rules.as_data() if rules else None, "ledger": data["ledger"]},
        "parts": data["parts"],
        "assumptions": data["assumptions"],
        "evidence": {key: data[key] for key in (*_EVIDENCE, "coverage", "notes", "layers", "gradients")},
        "libraries": extras.versions(),
        "written": {name: describe_file(folder / name) for name in files_under(folder) if name != NAME},
    }
    if data["export"]:
        record["export"] = data["export"]
    if adapter:
        record["adapter"] = {file.name: describe_file(file) for file in adapter.files}
    (folder / NAME).write_text(json_text(record), encoding="utf-8")


def read_record(folder: Path) -> dict[str, Any] | None:
    if not (folder / NAME).is_file():
        return None
    record = read_settings(folder / NAME)
    if record.get("version") != VERSION:
        raise PortamentoError(
            f"{folder / NAME} is of version {record.get('version')}, and this Portamento reads {VERSION}",
            "Upgrade Portamento.",
        )
    try:
        _Record.model_validate(record)
    except ValidationError as error:
        raise DamagedFile(folder / NAME, "is not a whole record") from error
    return record
