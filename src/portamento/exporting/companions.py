"""The files that go along with an export: beside the graph if it has a folder, and else in its metadata."""

from dataclasses import replace
from pathlib import Path

from portamento.conversion.gather import Gathered
from portamento.conversion.parts import account_for_parts, left_out_notes
from portamento.conversion.parts.kinds import FileKind, kind_of
from portamento.conversion.planning import Request
from portamento.exporting.source import ExportSource
from portamento.families.library.exported import IN_METADATA
from portamento.formats.text import read_bytes
from portamento.model import LoadOptions, Model
from portamento.recipes.ledger import Plan, SourcePart
from portamento.targets.runtimes import Runtime
from portamento.targets.target import Bundle, Companions, Target

_NO_PLACE = "the target's metadata holds only texts, so its user has to take these from the source"


def with_companions(
    source: ExportSource,
    companions: Companions,
    gathered: Gathered,
    model: Model,
    runtime: Runtime,
    load_options: LoadOptions,
    request: Request,
) -> ExportSource:
    """With the model card and the licence too, and an account of every file and setting."""
    bundle = Bundle(Plan(), [], dict(companions.texts), dict(companions.copies))
    target = Target(runtime.name, lambda job: bundle)
    own_cards = request.own_cards if runtime.file else ()
    parts = account_for_parts(
        gathered.checkpoints, model, target, bundle, source.ledger, load_options, own_cards, gathered.adapted
    )
    return placed(replace(source, parts=parts), Companions(bundle.texts, bundle.copies), runtime)


def placed(source: ExportSource, companions: Companions, runtime: Runtime) -> ExportSource:
    if runtime.file:
        source = replace(source, texts=companions.texts, copies=companions.copies)
    else:
        texts = {name: _text_of(name, path) for name, path in companions.copies.items()}
        held = {name: text for name, text in texts.items() if text is not None}
        lost = [SourcePart("file", name, "dropped", _NO_PLACE) for name in texts if name not in held]
        parts = [part for part in source.parts if all((part.kind, part.name) != (one.kind, one.name) for one in lost)]
        source = replace(source, metadata=held | companions.texts, parts=parts + lost)
    return replace(source, notes=source.notes + left_out_notes(source.parts))


def _text_of(name: str, path: Path) -> str | None:
    if not IN_METADATA.fullmatch(name) and kind_of(path) is not FileKind.CARD:
        return None
    try:
        return read_bytes(path).decode()
    except UnicodeDecodeError:
        return None
