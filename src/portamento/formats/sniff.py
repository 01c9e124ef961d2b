"""Tell a file's format from its first bytes. Its name counts only for a foreign format that has no mark."""

import glob
import re
import zipfile
from contextlib import suppress
from pathlib import Path

from portamento.errors import PortamentoError
from portamento.formats import foreign
from portamento.formats.ggml import header as ggml
from portamento.formats.nemo.marks import is_nemo
from portamento.formats.reads import only_looking
from portamento.formats.torch import LEGACY_MAGIC

_HEAD_BYTES = 512
_THE_WEIGHTS = "Give the network's weights, or their folder."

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
    (rb"\x89PNG|\xff\xd8\xff|GIF8", "is a picture, not a checkpoint", _THE_WEIGHTS),
    (rb"mmap lm |\s*\\data\\\s", "is an n-gram language model (KenLM or ARPA), not a checkpoint", _THE_WEIGHTS),
    (rb"\xd6\xfd\xb2\x7e", "is an OpenFst decoding graph, not a checkpoint", _THE_WEIGHTS),
    (rb"(?s)\x0a.\x0a.<\w+>\x15", "is a SentencePiece tokenizer, not a checkpoint", _THE_WEIGHTS),
    (rb"RIFF|fLaC|OggS|ID3", "is audio, not a checkpoint", "Give the model first, and audio after it."),
)
_FORMATS = (
    (rb"PK(\x03\x04|\x05\x06)", "zip"),
    (rb"\x93NUMPY", "npy"),
    (rb"(?s).{4}TFL3", "tflite"),
    (rb"(?s)[\x02-\x20]\0\0\0.\0[A-Z]\w*(Spec|Base|Big|AAN|Relative)\0", "ctranslate2"),
    (ggml.MARK, "ggml"),
    (rb'(?s).{4}\0\0\0\0\{|.{8}\{\s*"', "safetensors"),
    (rb"(?s)\x80[\x02-\x05].{0,12}" + re.escape(LEGACY_MAGIC), "torch-legacy"),
    (rb"\x80[\x02-\x05]", "pdparams"),
    (rb"(?!\x89PNG)[\x81-\x8f\xde\xdf]|\x80\Z", "msgpack"),
    (rb"(\xef\xbb\xbf)?\s*program\(", "mil"),
    # Both start with a version. Core ML's second field is a message, where ONNX's is its producer's name.
    (rb"\x08[\x01-\x20]\x12([\x80-\xff]*[\x01-\x7f][\x0a\xa2]|\x00[\x80-\xff])", "mlmodel"),
    (rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", "onnx"),
    (rb"(\xef\xbb\xbf)?\s*\{", "index"),
)


_SURE = ("zip", "npy", "tflite", "ctranslate2", "ggml", "safetensors", "torch-legacy")
"""Their marks are too long for raw values to start with one by chance."""


def _head(path: Path) -> bytes:
    with only_looking(), path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _marked(head: bytes) -> foreign.Foreign | None:
    return next((kind for kind in foreign.FOREIGN if kind.starts(head)), None)


def _format(head: bytes) -> str | None:
    return next((name for pattern, name in _FORMATS if re.match(pattern, head)), None)


def _is_keras_archive(path: Path, head: bytes) -> bool:
    if not re.match(rb"(?s)PK\x03\x04.{26}(metadata\.json|config\.json|model\.weights\.|assets/)", head):
        return False
    with suppress(zipfile.BadZipFile), only_looking(), zipfile.ZipFile(path) as archive:
        return "model.weights.h5" in archive.namelist()
    return False


def _unmarked(path: Path, head: bytes) -> foreign.Foreign | None:
    """Bare values are known by their name, or by the file beside them that describes them."""
    for ending, kind in ((".xml", foreign.OPENVINO), (".param", foreign.NCNN)):
        graph = path.with_suffix(ending)
        if path.suffix == ".bin" and graph.is_file() and kind.starts(_head(graph)):
            return kind
    if path.suffix in (".index", ".meta") and any(path.parent.glob(f"{glob.escape(path.stem)}.data-*-of-*")):
        return foreign.TENSORFLOW_CHECKPOINT
    named = foreign.called(path.name)
    return None if named is None or named.start or named is foreign.KERAS_ARCHIVE else named


def foreign_format(path: Path) -> foreign.Foreign | None:
    """What the file is, if it is a model of a format that we don't read."""
    head = _head(path)
    if _is_keras_archive(path, head):
        return foreign.KERAS_ARCHIVE
    if _format(head) in _SURE:
        return None
    if kind := _marked(head):
        return kind
    is_placeholder = not head or head.startswith((b"version https://git-lfs", b"/annex/"))
    if is_placeholder or _format(head) in ("pdparams", "onnx", "mlmodel"):
        return None
    return _unmarked(path, head)


def sniff(path: Path) -> str:
    if kind := foreign_format(path):
        raise kind.refusal(path)
    head = _head(path)
    if is_nemo(path, head):
        return "nemo"
    if name := _format(head):
        return name
    for pattern, problem, advice in _NOT_CHECKPOINTS:
        if re.match(pattern, head):
            raise PortamentoError(f"{path} {problem}", advice)
    raise PortamentoError(
        f"{path} is not a checkpoint of any known format (it starts with {head[:16]!r})",
        "Portamento reads torch, safetensors, npz, Paddle, Flax, NeMo, ONNX, Core ML, CTranslate2, ggml and LiteRT.",
    )
