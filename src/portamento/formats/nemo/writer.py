"""Write a NeMo archive, a block of weights at a time."""

import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, cast

import yaml

from portamento.formats import torch
from portamento.formats.inner_files import InnerFile
from portamento.formats.nemo.marks import CONFIG, WEIGHTS
from portamento.tensors import Tensor


class _Dumper(yaml.SafeDumper):
    """Every text is quoted, since OmegaConf reads more of them as numbers than PyYAML does: `1e5`, say."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')


_Dumper.add_representer(str, _Dumper.represent_str)


def _header(name: str, nbytes: int) -> bytes:
    """One block, however large the member is."""
    member = tarfile.TarInfo(f"./{name}")
    member.size = nbytes
    return member.tobuf(tarfile.GNU_FORMAT)


def _padding(nbytes: int) -> bytes:
    return bytes(-nbytes % tarfile.BLOCKSIZE)


def write(path: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor], files: Mapping[str, bytes]) -> None:
    text = yaml.dump(dict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    with path.open("wb") as file:
        for name, data in {CONFIG: text.encode(), **files}.items():
            file.write(_header(name, len(data)) + data + _padding(len(data)))
        header_at = file.tell()
    start = header_at + tarfile.BLOCKSIZE
    with InnerFile(path.open("r+b"), start, 0) as weights:
        torch.write_into(cast(IO[bytes], weights), tensors)
    nbytes = path.stat().st_size - start
    with path.open("r+b") as file:
        file.seek(header_at)
        file.write(_header(WEIGHTS, nbytes))
        file.seek(start + nbytes)
        file.write(_padding(nbytes) + bytes(2 * tarfile.BLOCKSIZE))
