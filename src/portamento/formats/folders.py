"""Find the checkpoint in a folder, and the files that an index or a graph points to."""

import fnmatch
import os
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path, PureWindowsPath

from portamento.errors import PortamentoError, some
from portamento.formats.graph_files import SUBFOLDER, graphs_among, graphs_in
from portamento.formats.sniff import foreign_format, sniff

USUAL_NAMES = (
    *(
        name + index
        for name in (
            "model.safetensors",
            "diffusion_pytorch_model.safetensors",
            "pytorch_model.bin",
            "diffusion_pytorch_model.bin",
            "flax_model.msgpack",
        )
        for index in (".index.json", "")
    ),
    "model.pt",
    "final.pt",
    "checkpoint_best.pt",
    "model.pdparams",
    "model.onnx",
    "encoder.onnx",
    "weights.safetensors",
    "weights.npz",
)
UNITS_NAMES = ("units.txt", "lang_char.txt", "vocab.txt", "tokens.txt", "words.txt")
"""Where the labels of a WeNet or PaddleSpeech model usually are, the likeliest first."""
COMPILED_MARKS = ("model.mil", "coremldata.bin", "model.espresso.net")
PACKAGE_DATA = "Data/com.apple.CoreML"
LANGUAGE_MODEL = "language_model"
TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)[\w-]*\.(bin|pt|pth)")

_MOST_LOOKED_AT = 1000  # files in subfolders: a corpus given by mistake may have millions

_COMPANIONS = (
    *("config.json", "*_config.json", "config.yaml", "train.yaml", "preprocess.yaml", "torchaudio.json"),
    *("vocab.json", "tokenizer.json", "added_tokens.json", "special_tokens_map.json", "normalizer.json"),
    *("vocab.txt", "merges.txt", "units.txt", "tokens.txt", "words.txt", "lang_char.txt", "dict.*.txt"),
    *("*vocabulary.json", "*vocabulary.txt"),
    *("*.model", "*.spm", "*.tiktoken", "*.jinja", "alphabet.json", "*cmvn*", "mean_std.json"),
    *("ctc.onnx", "decoder.onnx", "model-streaming.onnx", "*.onnx.data", "*.onnx_data"),
    *("*decoder*.onnx", "*joiner*.onnx", "*-tokens.txt"),
    *("Manifest.json", "metadata.json", "coremldata.bin", "portamento.json", "README.md"),
)
_COMPANION = re.compile("|".join(map(fnmatch.translate, _COMPANIONS)))


def is_companion(name: str) -> bool:
    """Whether a file of this name, beside a model's weights, is part of that model."""
    return bool(_COMPANION.match(name))


def companions_of(models: Iterable[Path]) -> list[Path]:
    """The other parts of these checkpoints' models, whether or not this command has a use for them."""
    found: list[Path] = []
    for folder in {path if path.is_dir() else path.parent for path in models}:
        found += [path for path in folder.glob("*") if is_companion(path.name)]
        found += folder.glob(f"{LANGUAGE_MODEL}/*")
    return found


def files_under(folder: Path) -> list[str]:
    """By their paths inside it. A link to a folder is one file."""
    found: list[Path] = []
    for parent, folders, files in os.walk(folder):
        found += [Path(parent, name) for name in files]
        found += [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
    return sorted(path.relative_to(folder).as_posix() for path in found)


def sibling(owner: Path, name: str) -> Path:
    """A file that `owner` names, which must lie in its folder. The Hub cache's links to its blobs count."""
    folder = owner.parent.resolve()
    path = owner.parent / name
    repository = next((parent.parent for parent in folder.parents if parent.name == "snapshots"), None)
    homes = [folder, *([repository / "blobs", repository.parent / "blobs"] if repository else [])]
    written = PureWindowsPath(name)  # which splits on both kinds of slash
    if written.anchor or ".." in written.parts or not any(path.resolve().is_relative_to(home) for home in homes):
        raise PortamentoError(
            f"{owner} points outside its folder, at {name}",
            "Only files beside it are read. If this one is yours, copy it there.",
        )
    if not path.is_file():
        raise PortamentoError(
            f"{name} is missing: {owner.name} needs it as a shard or as external data",
            f"Download or copy it into {owner.parent}.",
        )
    return path


def is_coreml(folder: Path) -> bool:
    return any((folder / name).exists() for name in COMPILED_MARKS) or (folder / PACKAGE_DATA).is_dir()


def _is_ctranslate2(folder: Path) -> bool:
    """Many other things are called model.bin, so it takes the vocabulary too."""
    return any(folder.glob("*vocabulary.*")) and (folder / "model.bin").is_file()


def refuse_training_shards(path: Path) -> None:
    names = [child.name for child in path.iterdir()] if path.is_dir() else [path.name]
    if "zero_to_fp32.py" in names or any(
        re.fullmatch(r"global_step\d+|.*(mp|pp)_rank_.*_(model|optim)_states\.pt", name) for name in names
    ):
        raise PortamentoError(
            f"{path} is a DeepSpeed checkpoint, whose tensors are spread over ranks",
            "Gather it first with the zero_to_fp32.py that DeepSpeed saved beside it.",
        )
    if any(name.endswith(".distcp") for name in names):
        raise PortamentoError(
            f"{path} is a torch distributed checkpoint (DCP), whose tensors are spread over ranks",
            "Gather it first: python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt",
        )


def _is_checkpoint(path: Path) -> bool:
    try:
        return path.is_file() and not path.name.startswith(".") and sniff(path) != "index"
    except PortamentoError:
        return False


def _is_side_table(path: Path) -> bool:
    """One that we could open, but that is hardly the model if there is any other."""
    return bool(TRAINING_STATE.fullmatch(path.name)) or path.name.endswith((".pkl", ".pickle", ".npy", "filters.npz"))


def _without_conversions(found: list[Path]) -> list[Path]:
    """A ggml file beside a checkpoint of another format was made from that. Beside a side table, it is the model."""
    converted = [path for path in found if sniff(path) == "ggml"]
    others = [path for path in found if path not in converted]
    return converted if converted and all(map(_is_side_table, others)) else others


def _refuse_foreign(files: Iterable[Path]) -> None:
    """Name the largest model among these, if any is of a format that we don't read."""
    kinds = {path: kind for path in files if path.is_file() and (kind := foreign_format(path))}
    if kinds:
        # A SavedModel's variables are a TensorFlow checkpoint, which says less about it.
        path = max(kinds, key=lambda path: (path.stem == "saved_model", path.stat().st_size))
        raise kinds[path].refusal(path)


def _encoder_in(folder: Path) -> Path | None:
    """Where the folder's only model is an encoder's graph with its decoder's."""
    homes = [home for home in (folder, folder / SUBFOLDER) if graphs_among(graphs_in(home))]
    if not homes:
        return None
    others = (path for path in folder.iterdir() if not _is_side_table(path) and ".onnx" not in path.name)
    if any(path.name.endswith(".index.json") or _is_checkpoint(path) for path in others):
        return None
    return homes[0] / graphs_among(graphs_in(homes[0]))[0]


def checkpoint_in(folder: Path) -> Path:
    usual = next((folder / name for name in USUAL_NAMES if (folder / name).is_file()), None)
    if usual is None and _is_ctranslate2(folder):
        usual = folder / "model.bin"
    if usual is None:
        refuse_training_shards(folder)
        if encoder := _encoder_in(folder):
            return encoder
    found = (
        [usual] if usual else sorted(folder.glob("*.index.json")) or sorted(filter(_is_checkpoint, folder.iterdir()))
    )
    if len(found) > 1:
        found = _without_conversions(found)
    if any(path.stem == "adapter_model" for path in found):  # a trainer saves its own state beside an adapter
        found = [path for path in found if not _is_side_table(path)]
    if all(map(_is_side_table, found)):
        _refuse_foreign(sorted(folder.iterdir()))
    if len(found) == 1:
        return found[0]
    if found:
        raise PortamentoError(
            f"{folder} holds several checkpoints: {some(path.name for path in found)}",
            "Give the file that you mean. If they are shards, their index file is missing.",
        )
    inner = sorted({str(path.parent) for name in USUAL_NAMES for path in folder.glob(f"*/{name}")})
    inner += sorted(str(path) for path in folder.iterdir() if is_coreml(path) or _is_ctranslate2(path))
    if not inner:
        _refuse_foreign(islice(folder.glob("*/*"), _MOST_LOOKED_AT))
    raise PortamentoError(
        f"{folder} holds no checkpoint",
        f"Give one of the folders in it: {some(inner)}" if inner else "Give the folder or the file with the weights.",
    )
