"""The folder around a program: find the program in it and read it, or write a package."""

import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from portamento.errors import DamagedFile, PortamentoError, some
from portamento.formats.coreml import spec
from portamento.formats.coreml.blobs import Blobs, BlobWriter
from portamento.formats.coreml.constants import constants_of
from portamento.formats.coreml.hoisting import hoisted
from portamento.formats.coreml.program import ABOUT, CoreMLCheckpoint, Program
from portamento.formats.coreml.weights import weights_of
from portamento.formats.folders import sibling
from portamento.formats.text import json_text, read_json, read_settings

_OWNER = "com.apple.CoreML"
_SPEC = "model.mlmodel"


def program_file(folder: Path) -> Path:
    """In a folder that `folders.is_coreml`."""
    if (folder / "model.mil").is_file():
        return folder / "model.mil"
    if (folder / "model.espresso.net").exists():
        raise spec.older_format(folder)
    if (folder / "Manifest.json").is_file():
        manifest = read_settings(folder / "Manifest.json")
        try:
            place = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]
        except (KeyError, TypeError) as error:
            raise DamagedFile(folder / "Manifest.json", "names no root model") from error
        return sibling(folder / "Manifest.json", f"Data/{place}")
    parts = sorted(path.parent.name for path in folder.glob("*/model.mil"))
    raise PortamentoError(
        f"{folder} is a compiled Core ML model without a program: its model.mil is missing",
        f"It is a pipeline. Give one of its parts: {some(parts)}" if parts else "Copy the whole folder.",
    )


def _with_description(program: Program, path: Path) -> Program:
    """The compiler sorts the inputs, and leaves their order and the metadata in a file of their own."""
    with suppress(PortamentoError, LookupError, TypeError, ValueError):  # Core ML itself runs without it
        described = read_json(path)[0]
        inputs = {entry["name"]: program.inputs[entry["name"]] for entry in described["inputSchema"]}
        metadata = {key: str(value) for key, value in dict(described["userDefinedMetadata"]).items()}
        stated = {"versionString": described.get("version")} | described
        about = {key: str(stated[key]) for key in ABOUT if stated.get(key)}
        return replace(program, inputs=inputs | program.inputs, metadata=metadata, about=about)
    return program


def _check_order(program: Program, path: Path) -> None:
    known = set(program.inputs)
    for operation in program.operations:
        if unknown := [name for name in operation.reads() if name not in known]:
            raise DamagedFile(path, f"is not a whole program: {operation.name} reads {unknown[0]}, which nothing makes")
        known.update(output.name for output in operation.outputs)
    if not program.outputs or not known.issuperset(program.outputs):
        raise DamagedFile(
            path, f"is not a whole program: nothing makes its output {some(set(program.outputs) - known)}"
        )


def read(path: Path, compiled: bool) -> CoreMLCheckpoint:
    blobs = Blobs(path)
    if compiled:
        from portamento.formats.coreml import text

        program, folder = _with_description(text.read(path, blobs), path.with_name("metadata.json")), path.parent
    else:
        program, folder = spec.read(path, blobs), path.parents[2] if path.parent.name == _OWNER else path
    _check_order(program, path)
    program = hoisted(program)
    constants = constants_of(program)
    weights = weights_of(program, constants)
    metadata = program.about | program.metadata
    made = {output.name: output for operation in program.operations for output in operation.outputs}
    settings = {
        "deployment_target": f"ios{program.ios}",
        "inputs": {
            name: f"{given.variable.dtype} {given.shapes()}"
            + (f", by default {given.default}" if None in given.variable.shape else "")
            for name, given in program.inputs.items()
        },
        "outputs": {
            name: f"{made[name].dtype} {made[name].shape}".replace("None", "?")
            for name in made
            if name in program.outputs
        },
        "operators": sorted({one.kind for one in program.body.walk()}),
    }
    return CoreMLCheckpoint(
        weights,
        "coreml",
        folder,
        metadata | settings,
        metadata=metadata,
        files=(path, *blobs.files.values()),
        program=program,
        constants=constants,
        missing=blobs.missing,
    )


def write_package(program: Program, folder: Path, original: CoreMLCheckpoint | None = None) -> None:
    """`original` is what the program was made from. If that is a package, its description is kept."""
    described = next((path for path in original.files if path.suffix == ".mlmodel"), None) if original else None
    data = folder / "Data" / _OWNER
    (data / "weights").mkdir(parents=True)
    with (data / "weights" / "weight.bin").open("wb") as file:
        blobs = BlobWriter(file)
        (data / _SPEC).write_bytes(spec.serialise(program, blobs, described))
        blobs.finish()
    items = {
        str(uuid.uuid5(uuid.NAMESPACE_URL, name)).upper(): {
            "author": _OWNER,
            "description": f"CoreML Model {what}",
            "name": name,
            "path": f"{_OWNER}/{name}",
        }
        for name, what in ((_SPEC, "Specification"), ("weights", "Weights"))
    }
    manifest = {"fileFormatVersion": "1.0.0", "itemInfoEntries": items, "rootModelIdentifier": next(iter(items))}
    (folder / "Manifest.json").write_text(json_text(manifest), encoding="utf-8")
