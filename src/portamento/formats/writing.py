"""Write tensors in any container format, and read them back to compare."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from portamento import progress
from portamento.errors import PortamentoError
from portamento.formats import msgpack, npz, paddle, safetensors, torch
from portamento.formats.checksums import Checked, summed
from portamento.formats.reading import open_checkpoint
from portamento.formats.text import json_text
from portamento.tensors import Array, Streamed, Tensor, Tensors
from portamento.tensors.dtypes import DTYPES
from portamento.tensors.parallel import for_each


@dataclass(frozen=True)
class Container:
    write: Callable[[Path, Mapping[str, Tensor]], None]
    dtypes: Collection[str]


CONTAINERS = {
    "safetensors": Container(safetensors.write, safetensors.CODES),
    "torch": Container(torch.write, DTYPES),
    "npz": Container(npz.write, DTYPES),
    "pdparams": Container(paddle.write, paddle.WRITABLE),
    "msgpack": Container(msgpack.write, DTYPES),
}


def check_writable(container: str, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype.name not in CONTAINERS[container].dtypes:
            others = [other for other, kind in CONTAINERS.items() if tensor.dtype.name in kind.dtypes]
            raise PortamentoError(
                f"{name} is {tensor.dtype}, which {container} can't hold", f"These can: {', '.join(others)}."
            )


def shards(tensors: Mapping[str, Tensor], most_bytes: int | None) -> list[Tensors]:
    """Runs of tensors of at most `most_bytes`; a larger tensor is a shard by itself."""
    groups: list[Tensors] = [{}]
    used = 0
    for name, tensor in tensors.items():
        if most_bytes and groups[-1] and used + tensor.nbytes > most_bytes:
            groups.append({})
            used = 0
        groups[-1][name] = tensor
        used += tensor.nbytes
    return groups


def write(
    path: Path,
    container: str,
    tensors: Mapping[str, Tensor],
    shard_bytes: int | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Path:
    """Write at `path`, or as numbered shards beside it. Returns the file to open: `path` or the index.

    Only safetensors takes `metadata`, and each shard gets all of it.
    """
    write_file = partial(safetensors.write, metadata=metadata) if metadata else CONTAINERS[container].write
    groups = shards(tensors, shard_bytes)
    with progress.task(f"Writing {path.name}", sum(tensor.nbytes for tensor in tensors.values())) as advance:

        def counted(tensor: Tensor) -> Tensor:
            def blocks() -> Iterator[Array]:
                yield from tensor.blocks()
                advance(tensor.nbytes)

            return Streamed(tensor.shape, tensor.dtype, blocks, tensor)

        shard_of = {}
        for number, group in enumerate(groups, 1):
            file = path.with_stem(f"{path.stem}-{number:05}-of-{len(groups):05}") if len(groups) > 1 else path
            write_file(file, {name: counted(tensor) for name, tensor in group.items()})
            shard_of.update(dict.fromkeys(group, file.name))
    if len(groups) == 1:
        return path
    index = path.with_name(f"{path.name}.index.json")
    total = sum(tensor.nbytes for tensor in tensors.values())
    index.write_text(json_text({"metadata": {"total_size": total}, "weight_map": shard_of}), encoding="utf-8")
    return index


def read_back(path: Path, written: Mapping[str, Checked]) -> list[str]:
    """Names whose shape, dtype or values in the file are not what was sent to it."""
    found = {name: summed(tensor) for name, tensor in open_checkpoint(path).items()}
    for_each(found, lambda _, tensor: sum(1 for _ in tensor.blocks()), f"Reading {path.name} back")

    def facts(tensor: Checked | None) -> object:
        return None if tensor is None else (tensor.shape, tensor.dtype, tensor.crc)

    return [name for name in {**written, **found} if facts(written.get(name)) != facts(found.get(name))]
