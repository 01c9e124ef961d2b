"""Open a checkpoint of any format."""

import os
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from portamento.errors import DamagedFile, PortamentoError, first_line, some
from portamento.formats import folders, hub, limits, msgpack, npz, paddle, safetensors, torch
from portamento.formats.coreml.blobs import missing_weights
from portamento.formats.coreml.program import CoreMLCheckpoint
from portamento.formats.ctranslate2 import reader as ctranslate2
from portamento.formats.ggml import reader as ggml
from portamento.formats.graph_files import graphs_in, graphs_with, joined
from portamento.formats.sniff import sniff
from portamento.formats.storage import members
from portamento.formats.text import read_settings
from portamento.tensors import Checkpoint, Tensors

_INDEX_COUNTS = ("total_size", "total_parameters")


def open_checkpoint(source: str | os.PathLike[str], weightless: bool = False) -> Checkpoint:
    """Read names, shapes and settings from a file, a folder or a Hub id. No weight is read yet.

    With `weightless`, a Core ML program opens even if its weight file is missing.
    """
    path, kind = hub.locate(source), None
    named_by_folder = path.is_dir()
    if path.is_dir() and folders.is_coreml(path):
        from portamento.formats.coreml.bundle import program_file

        path = program_file(path)
        kind = "mil" if path.name == "model.mil" else "mlmodel"
    elif path.is_dir():
        path = folders.checkpoint_in(path)
    elif path.suffix == ".distcp":
        folders.refuse_training_shards(path)
    if not path.is_file():
        raise PortamentoError(f"{path} is not a regular file", "Save it to a file first: checkpoints need seeking.")
    kind = kind or sniff(path)
    checkpoint = _read_index(path) if kind == "index" else read_file(path, kind)
    if isinstance(checkpoint, CoreMLCheckpoint) and checkpoint.missing and not weightless:
        raise missing_weights(checkpoint.missing, checkpoint.path)
    if named_by_folder and checkpoint.format == "onnx":
        checkpoint = _with_its_decoder(checkpoint)
    return replace(checkpoint, named_by_folder=named_by_folder)


def _with_its_decoder(encoder: Checkpoint) -> Checkpoint:
    """All sorts of models have an encoder.onnx. It needs its decoder.onnx if its metadata describes that."""
    names = graphs_with(encoder.path.name, graphs_in(encoder.path.parent))
    if not names or (encoder.path.name in folders.USUAL_NAMES and "n_text_layer" not in encoder.metadata):
        return encoder
    return joined([encoder, *(read_file(encoder.path.with_name(name)) for name in names[1:])])


def read_file(path: Path, kind: str | None = None) -> Checkpoint:
    kind = kind or sniff(path)
    try:
        checkpoint = _READERS[kind](path)
    except (PortamentoError, PermissionError):
        raise
    except (EOFError, struct.error) as error:
        raise DamagedFile(path, f"is cut off: it starts as {kind}, and ends too soon") from error
    except RecursionError as error:
        raise limits.exceeded(path, "nesting", limits.NESTING) from error
    except Exception as error:  # damaged bytes can break a parser in any way at all
        raise DamagedFile(path, f"is corrupt: it starts as {kind}, but then {first_line(error)}") from error
    limits.check(path, "the number of tensors", len(checkpoint), limits.TENSORS)
    stored = sum(file.stat().st_size for file in (path, *checkpoint.files))
    described = sum(tensor.nbytes for tensor in checkpoint.values())
    if described > limits.FREE_EXPANSION_BYTES and not getattr(checkpoint, "missing", ""):
        limits.check(path, "expansion", described // stored, limits.EXPANSION)
    return checkpoint


def _read_zip(path: Path) -> Checkpoint:
    found = members(path)
    if any(name.endswith("data.pkl") for name in found):
        return torch.read_zip(path, found)
    if found and not any(name.endswith(".npy") for name in found):
        raise PortamentoError(
            f"{path} is a zip archive, but not torch's or NumPy's: it holds {some(found)}",
            "Unpack it, and give the checkpoint inside.",
        )
    return npz.read(path, found)


def _read_onnx(path: Path) -> Checkpoint:
    from portamento.formats import onnx

    return onnx.read(path)


def _read_nemo(path: Path) -> Checkpoint:
    from portamento.formats.nemo import reader

    return reader.read(path)


def _read_tflite(path: Path) -> Checkpoint:
    from portamento.formats.tflite import reader

    return reader.read(path)


def _read_coreml(path: Path, compiled: bool) -> Checkpoint:
    from portamento.formats.coreml import bundle

    return bundle.read(path, compiled)


def _read_index(path: Path) -> Checkpoint:
    index = read_settings(path)
    shard_of = index.get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of or not all(isinstance(s, str) for s in shard_of.values()):
        raise PortamentoError(
            f"{path} is JSON, but neither a checkpoint nor an index of shards",
            "Give the weights, or their folder. If this came from a download, it may be the server's error.",
        )
    shards = {name: read_file(folders.sibling(path, name)) for name in dict.fromkeys(shard_of.values())}
    for name, shard in shards.items():
        if astray := set(shard) ^ {tensor for tensor, home in shard_of.items() if home == name}:
            raise PortamentoError(
                f"{path.name} and its shard {name} disagree about {some(sorted(astray))}",
                "They come from different saves. Download the whole folder again.",
            )
    tensors: Tensors = {name: shards[home][name] for name, home in shard_of.items()}
    first = next(iter(shards.values()))
    metadata = _joined_metadata(index.get("metadata"), shards)
    files = tuple(shard.path for shard in shards.values())
    return Checkpoint(tensors, first.format, path, first.settings | metadata, files=files, metadata=metadata)


def _joined_metadata(of_index: Any, shards: dict[str, Checkpoint]) -> dict[str, str]:
    """Where shards disagree, the later value is kept too, under its shard's name."""
    stated = of_index if isinstance(of_index, dict) else {}
    joined = {key: safetensors.as_text(value) for key, value in stated.items() if key not in _INDEX_COUNTS}
    for name, shard in shards.items():
        for key, text in shard.metadata.items():
            joined[key if joined.get(key, text) == text else f"{key} ({name})"] = text
    return joined


_READERS: dict[str, Callable[[Path], Checkpoint]] = {
    "zip": _read_zip,
    "npy": npz.read_single,
    "safetensors": safetensors.read,
    "torch-legacy": torch.read_legacy,
    "pdparams": paddle.read,
    "msgpack": msgpack.read,
    "onnx": _read_onnx,
    "nemo": _read_nemo,
    "tflite": _read_tflite,
    "ctranslate2": ctranslate2.read,
    "ggml": ggml.read,
    "mil": lambda path: _read_coreml(path, compiled=True),
    "mlmodel": lambda path: _read_coreml(path, compiled=False),
}
