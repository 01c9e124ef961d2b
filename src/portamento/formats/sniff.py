"""Tell a file's format from its first bytes, never from its name."""

import re
from pathlib import Path

from portamento.errors import PortamentoError
from portamento.formats.torch import LEGACY_MAGIC

_NOT_CHECKPOINTS = (
    (rb"\Z", "is empty", "Download or copy it again."),
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, not the checkpoint itself",
        "Fetch the real file with: git lfs pull",
    ),
    (
        rb"/annex/objects/",
        "is a git-annex pointer, not the checkpoint itself",
        "Fetch it with: git annex get",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)",
        "is an HTML page, not a checkpoint",
        "The download gave an error or login page. Open its address in a browser, and download it again.",
    ),
    (
        rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd",
        "is a compressed archive",
        "Unpack it, and give the file inside.",
    ),
    (rb"(?s).{257}ustar", "is a tar archive", "Unpack it, and give the checkpoint inside."),
    (rb"\x89HDF", "is an HDF5 file, which can't be read", "Save the weights as safetensors or npz."),
    (rb"GGUF", "is a GGUF file, which can't be read", "Give the checkpoint that it was made from."),
    (rb"RIFF|fLaC|OggS|ID3", "is audio, not a checkpoint", "Give the model first, and audio after it."),
)
_FORMATS = (
    (rb"PK(\x03\x04|\x05\x06)", "zip"),
    (rb"\x93NUMPY", "npy"),
    (rb'(?s).{4}\0\0\0\0\{|.{8}\{\s*"', "safetensors"),
    (rb"(?s)\x80[\x02-\x05].{0,12}" + re.escape(LEGACY_MAGIC), "torch-legacy"),
    (rb"\x80[\x02-\x05]", "pdparams"),
    (rb"[\x81-\x8f\xde\xdf]|\x80\Z", "msgpack"),
    (rb"(\xef\xbb\xbf)?\s*program\(", "mil"),
    # Both start with a version. Core ML's second field is a message, where ONNX's is its producer's name.
    (rb"\x08[\x01-\x20]\x12([\x80-\xff]*[\x01-\x7f][\x0a\xa2]|\x00[\x80-\xff])", "mlmodel"),
    (rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", "onnx"),
    (rb"(\xef\xbb\xbf)?\s*\{", "index"),
)


def sniff(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(512)
    for pattern, name in _FORMATS:
        if re.match(pattern, head):
            return name
    for pattern, problem, advice in _NOT_CHECKPOINTS:
        if re.match(pattern, head):
            raise PortamentoError(f"{path} {problem}", advice)
    raise PortamentoError(
        f"{path} is not a checkpoint of any known format (it starts with {head[:16]!r})",
        "Portamento reads torch, safetensors, npz, Paddle, Flax msgpack, ONNX and Core ML.",
    )
