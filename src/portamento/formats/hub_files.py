"""Which files of a Hub repository make up a model: one copy of its weights, and everything that goes with them."""

import mmap
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from portamento.errors import PortamentoError, some
from portamento.formats import foreign
from portamento.formats.folders import (
    COMPILED_MARKS,
    LANGUAGE_MODEL,
    PACKAGE_DATA,
    TRAINING_STATE,
    USUAL_NAMES,
    is_companion,
)
from portamento.formats.graph_files import SUBFOLDER, graphs_among, graphs_with
from portamento.formats.text import read_bytes, read_settings

Sizes = Mapping[str, int]
"""Bytes of each file, by its path."""

WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".msgpack", ".npz", ".pdparams", ".nemo", ".onnx")
"""The most wanted first."""

_READABLE = (".index.json", *WEIGHT_ENDINGS, ".pth.tar", ".pt.tar", ".mlmodel", ".tflite", ".ggml")
_MAYBE_WEIGHTS = (".bin", ".npz")  # also language models, mel banks and feature statistics
_N_GRAMS = re.compile(r"\barpa\b|\dgram|(\b|_|ken)lm(\b|_)|language.model")
_NO_PART = re.compile(
    r".*\.(wav|flac|mp3|ogg|opus|m4a|mp4|webm|zip|tar|tgz|ot|pdopt|log)|.*\.tar\.\w+|.*\.onnx[._]data(_\d+)?"
    r"|.*tfevents.*|(runs|wandb|logs)/.*|(.*/)?\..*"
)
_TOGETHER = (
    ("encoder.onnx", "ctc.onnx", "decoder.onnx", "joiner.onnx"),
    ("model.onnx", "model-streaming.onnx"),
)
_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")
_WHOLE_FOLDERS = (LANGUAGE_MODEL, "calibration")

_MOST_BYTES = 100 * 10**6  # of a file that we know nothing about
_MOST_FILES = 200  # in a subfolder that we know nothing about


@dataclass(frozen=True)
class Selection:
    opened: str
    """The file or the package to open. Empty for the folder itself."""
    weights: list[str]
    companions: list[str]


def _is_weights(path: str) -> bool:
    name = PurePosixPath(path).name
    if foreign.called(name):
        return True
    if name.endswith(_MAYBE_WEIGHTS):
        return bool(re.search("model|weight|param|adapter|checkpoint|coreml|ggml", name)) and not _N_GRAMS.search(name)
    return name.endswith(_READABLE) and not re.search("cmvn|stats", name)


def _is_package(files: Collection[str]) -> bool:
    return any(name in COMPILED_MARKS or name.startswith(f"{PACKAGE_DATA}/") for name in files)


def _rank(name: str) -> int:
    return next(rank for rank, ending in enumerate(_READABLE) if name.endswith(ending))


def _checkpoints(top: list[str]) -> list[str]:
    """Among the files with no usual name, each model once, in the format that we like best."""
    readable = [name for name in top if name.endswith(_READABLE) and not foreign.called(name)]
    readable = [name for name in readable if not TRAINING_STATE.fullmatch(name)]
    indexes = [name for name in readable if name.endswith(".index.json")]
    weights = list(filter(_is_weights, readable))
    originals = [name for name in weights if "ggml" not in name]  # a ggml file beside another is its conversion
    best: dict[str, str] = {}
    for name in sorted(indexes or originals or weights or readable, key=_rank):
        stem = PurePosixPath(name.removesuffix(".index.json").removesuffix(".tar")).stem
        best.setdefault(stem, name)
    return sorted(best.values())


def _companions(sizes: Sizes) -> Iterator[str]:
    """What isn't known to be of no use is taken: a file that is skipped is lost in silence."""
    folders = defaultdict(list)
    for path in sizes:
        folders[path.partition("/")[0] if "/" in path else ""].append(path)
    for folder, paths in folders.items():
        if folder in _WHOLE_FOLDERS:
            yield from paths
        elif not folder or (len(paths) <= _MOST_FILES and not any(map(_is_weights, paths))):
            for path in paths:
                if _is_weights(path) or _NO_PART.fullmatch(path) or TRAINING_STATE.fullmatch(path):
                    continue
                if sizes[path] <= _MOST_BYTES or is_companion(path) or _N_GRAMS.search(path):
                    yield path


def _inner_models(sizes: Sizes) -> list[str]:
    packages = {found[0] for path in sizes if (found := re.match(r".*?\.(mlpackage|mlmodelc)(?=/)", path))}
    readable = [path for path in sizes if "/" in path and _is_weights(path) and _checkpoints([path.rpartition("/")[2]])]
    loose = [path for path in readable if not path.startswith(tuple(f"{package}/" for package in packages))]
    return sorted(packages | {path.rpartition("/")[0] for path in loose})


def _graphs(sizes: Sizes, named: str) -> list[str]:
    """An encoder's graph and its decoder's, in this folder or its subfolder. `named` may be either, or that."""
    others = [path for path in sizes if "/" not in path and not path.endswith(".onnx")]
    if not named and any(map(_is_weights, _checkpoints(others))):
        return []
    for home in ("", f"{SUBFOLDER}/"):
        names = [path.removeprefix(home) for path in sizes if path.startswith(home)]
        names = [name for name in names if "/" not in name]
        if named in ("", home.removesuffix("/")):
            found = graphs_among(names)
        else:
            found = graphs_with(named.removeprefix(home), names) if named.startswith(home) else []
        if found and found[0] not in USUAL_NAMES:
            return [home + name for name in found]
    return []


def above_its_graphs(inner: str, everything: Sizes) -> tuple[str, str] | None:
    """For the subfolder of graphs or a file in it: the folder with their JSON files, and the path from there."""
    found = re.fullmatch(rf"((?P<above>.*)/)?(?P<named>{SUBFOLDER}(/[^/]+)?)", inner)
    if found is None:
        return None
    prefix = inner.removesuffix(found["named"])
    sizes = {path.removeprefix(prefix): size for path, size in everything.items() if path.startswith(prefix)}
    return (found["above"] or "", found["named"]) if _graphs(sizes, found["named"]) else None


def select(sizes: Sizes, named: str, label: str, revision: str) -> Selection:
    """Among the files of one folder, by their paths inside it.

    `named` is the file that the user asked for, if any. `label` and `revision` spell the folder for a message.
    """
    if _is_package(sizes):
        return Selection(named, list(sizes), [])
    top = [path for path in sizes if "/" not in path]
    if kind := foreign.called(named):
        raise kind.refusal(f"{label}/{named}")
    usual = [name for name in USUAL_NAMES if name in top]
    if (named or not usual) and (graphs := _graphs(sizes, named)):
        return Selection(named, graphs, list(_companions(sizes)))
    found = [named] if named else usual[:1] or _checkpoints(top)
    if len(found) == 1:
        together = next((group for group in _TOGETHER if found[0] in group), found)
        adapter = [name for name in _ADAPTER if name in top][:1]
        weights = [name for name in (*together, *adapter) if name in top]
        # The cache may have the others too, from whatever else uses it.
        has_rivals = not usual and not found[0].endswith(".index.json") and sum(n.endswith(_READABLE) for n in top) > 1
        opened = found[0] if named or has_rivals else ""
        return Selection(opened, weights, [path for path in _companions(sizes) if path not in weights])
    if found:
        raise PortamentoError(
            f"{label} holds several checkpoints: {some(found)}",
            f"Name the one that you mean: {label}/{found[0]}{revision}",
        )
    inner = _inner_models(sizes)
    if len(inner) == 1 and inner[0].endswith((".mlpackage", ".mlmodelc")):
        return Selection(inner[0], [path for path in sizes if path.startswith(f"{inner[0]}/")], [])
    if inner:
        choices = some(f"{label}/{folder}{revision}" for folder in inner)
        raise PortamentoError(f"{label} holds no checkpoint of its own", f"Give one of the folders in it: {choices}")
    for path in sorted(sizes, key=lambda path: path.count("/")):
        if kind := foreign.called(PurePosixPath(path).name):
            raise kind.refusal(f"{label}/{path}")
    raise PortamentoError(
        f"{label} holds no checkpoint: it has {some(sorted(sizes)) or 'no files'}",
        f"If one of them has the weights, name it: {label}/FILE{revision}",
    )


def _external_data(graph: Path) -> set[str]:
    """Found by their field's bytes, since a graph can't be opened until its data is there."""
    entry = re.compile(rb"\x0a\x08location\x12([\x00-\x7f]|[\x80-\xff][\x00-\x7f])")
    names = set()
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for found in entry.finditer(data):
            length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1]))
            names.add(data[found.end() : found.end() + length].decode(errors="replace"))
    return names


def _stated_in(config: Path, folder: PurePosixPath, sizes: Sizes) -> set[str]:
    """Its paths are those of the machine that trained the model, so only their endings count."""
    words = set(re.findall(r"[\w.+/-]+", read_bytes(config).decode(errors="replace").replace("\\", "/")))
    words |= {f"{word}.model" for word in words}  # PaddleSpeech names a tokenizer by its prefix
    endings = {"/".join(parts[start:]) for parts in (word.split("/") for word in words) for start in range(len(parts))}
    # A recipe's paths start from its root, which may be above the model's folder.
    named = {str(root / ending) for root in (folder, *folder.parents) for ending in endings}
    return {
        path
        for path in named.intersection(sizes)
        if sizes[path] <= _MOST_BYTES and not _is_weights(path) and not _NO_PART.fullmatch(path)
    }


def named_by(snapshot: Path, path: str, sizes: Sizes) -> set[str]:
    """The files that a downloaded one points to: shards, external data, and a config's tables.

    Here every path is from the top of the repository.
    """
    file, folder = snapshot / path, PurePosixPath(path).parent
    names: Iterable[str] = ()
    with suppress(PortamentoError, ValueError, TypeError):  # one that is damaged says so when it is opened
        if path.endswith((".yaml", ".yml")):
            return _stated_in(file, folder, sizes)
        if path.endswith(".index.json"):
            names = dict(read_settings(file).get("weight_map", {})).values()
        elif path.endswith(".onnx"):
            names = _external_data(file)
    return {str(folder / str(name)) for name in names}.intersection(sizes)
