"""Give some of a checkpoint's tensors other values, where they lie, so that all else in its files stays as it is."""

import struct
import zipfile
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from zlib_ng import zlib_ng

from portamento.formats.storage import Member, Stored, Strided, as_bytes
from portamento.tensors import Array, Tensor

_HAS_DESCRIPTOR = 0x8  # a zip flag: the CRC follows the data, and is not in the header
_DESCRIPTOR = b"PK\x07\x08"
_CRC_IN_HEADER, _CRC_IN_INDEX, _INDEX_ENTRY = 14, 16, 46  # bytes


def _stored(tensor: Tensor) -> Stored | None:
    stored = tensor.flat if isinstance(tensor, Strided) else tensor
    return stored if isinstance(stored, Stored) and stored.native else None


def _entry(archive: zipfile.ZipFile, member: Member) -> zipfile.ZipInfo:
    return next(info for info in archive.infolist() if info.header_offset == member.offset)


def can_patch(tensor: Tensor) -> bool:
    """Whether its values lie in a file as they are: not compressed, in pieces, or inside a pickle's own data."""
    stored = _stored(tensor)
    if stored is None or stored.span.inner:
        return False
    if not isinstance(stored.span, Member):
        return True
    with zipfile.ZipFile(stored.span.path) as archive:
        return _entry(archive, stored.span).compress_type == zipfile.ZIP_STORED


def patch(tensors: Mapping[str, Tensor], values: Mapping[str, Array]) -> None:
    """Changes the files themselves. A tensor that shares its storage with one of these changes with it."""
    members: dict[Path, list[Member]] = defaultdict(list)
    for name, new in values.items():
        tensor, stored = tensors[name], _stored(tensors[name])
        assert stored is not None
        flat = new.astype(tensor.dtype).reshape(-1)
        if isinstance(tensor, Strided):
            flat = stored.read()
            tensor.view_of(flat)[...] = new
        with stored.span.opened(stored.start) as file:
            position = file.tell()
        with stored.span.path.open("r+b") as file:
            file.seek(position)
            file.write(as_bytes(flat).data)
        if isinstance(stored.span, Member):
            members[stored.span.path].append(stored.span)
    for path, changed in members.items():
        _renew_checksums(path, changed)


def _renew_checksums(path: Path, members: Collection[Member]) -> None:
    changed = {member.offset: member for member in members}
    with zipfile.ZipFile(path) as archive:
        entries, in_index = archive.infolist(), archive.start_dir
    with path.open("r+b") as file:
        for info in entries:
            if member := changed.get(info.header_offset):
                crc = 0
                for chunk in member.chunks(0, member.nbytes):
                    crc = zlib_ng.crc32(chunk, crc)
                beside_data = info.header_offset + _CRC_IN_HEADER
                if info.flag_bits & _HAS_DESCRIPTOR:
                    with member.opened(member.nbytes) as after:
                        beside_data = after.tell()
                        beside_data += len(_DESCRIPTOR) if after.read(4) == _DESCRIPTOR else 0
                for position in (beside_data, in_index + _CRC_IN_INDEX):
                    file.seek(position)
                    file.write(struct.pack("<I", crc))
            file.seek(in_index)
            in_index += _INDEX_ENTRY + sum(struct.unpack("<28x3H", file.read(34)))  # its name, extra and comment
