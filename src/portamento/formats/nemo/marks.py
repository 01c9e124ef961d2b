"""Know a NeMo archive from any other tar."""

import zlib
from pathlib import Path

from portamento.formats.reads import only_looking

CONFIG, WEIGHTS = "model_config.yaml", "model_weights.ckpt"
GZIP_MARK = b"\x1f\x8b"

_LOOKED_AT = 4 * 2**20  # bytes. The tokenizer's files come first.
_TAR_MARK = slice(257, 262)


def is_nemo(path: Path, head: bytes) -> bool:
    gzipped = head.startswith(GZIP_MARK)
    if not gzipped and head[_TAR_MARK] != b"ustar":
        return False
    if path.suffix.lower() == ".nemo":
        return True
    with only_looking(), path.open("rb") as file:
        start = file.read(_LOOKED_AT)
    try:
        start = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(start, _LOOKED_AT) if gzipped else start
    except zlib.error:
        return False
    return start[_TAR_MARK] == b"ustar" and any(f"{name}\0".encode() in start for name in (CONFIG, WEIGHTS))
