"""Find the checkpoint in a folder, and the files that an index or a graph points to."""

import re
from pathlib import Path, PureWindowsPath

from portamento.errors import PortamentoError, some
from portamento.formats.sniff import sniff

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
)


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
    marks = ("model.mil", "coremldata.bin", "model.espresso.net")
    return any((folder / name).exists() for name in marks) or (folder / "Data" / "com.apple.CoreML").is_dir()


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


def checkpoint_in(folder: Path) -> Path:
    usual = next((folder / name for name in USUAL_NAMES if (folder / name).is_file()), None)
    if usual is None:
        refuse_training_shards(folder)
    found = (
        [usual] if usual else sorted(folder.glob("*.index.json")) or sorted(filter(_is_checkpoint, folder.iterdir()))
    )
    if len(found) == 1:
        return found[0]
    if found:
        raise PortamentoError(
            f"{folder} holds several checkpoints: {some(path.name for path in found)}",
            "Give the file that you mean. If they are shards, their index file is missing.",
        )
    inner = sorted({str(path.parent) for name in USUAL_NAMES for path in folder.glob(f"*/{name}")})
    inner += sorted(str(path) for path in folder.iterdir() if is_coreml(path))
    raise PortamentoError(
        f"{folder} holds no checkpoint",
        f"Give one of the folders in it: {some(inner)}" if inner else "Give the folder or the file with the weights.",
    )
