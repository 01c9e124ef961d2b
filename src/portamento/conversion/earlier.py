"""Which files of a folder an earlier `convert` wrote, and a later one may therefore remove."""

from collections.abc import Iterator
from pathlib import Path

from portamento.conversion.parts.kinds import FileKind, kind_of
from portamento.conversion.record import NAME, describe_file, read_record
from portamento.errors import PortamentoError
from portamento.formats.folders import PACKAGE_DATA
from portamento.formats.reading import read_file
from portamento.formats.reads import only_looking
from portamento.formats.text import read_settings

# The records of version 0.1.0 list no files. These tables are what it wrote, and must not follow today's exporters.
_WAV2VEC2 = ("preprocessor_config.json", "vocab.json", "tokenizer_config.json")
_SHARDS = (".safetensors", ".safetensors.index.json", "-?????-of-?????.safetensors")
_TRANSFORMERS = tuple(f"model{ending}" for ending in _SHARDS)
_DIFFUSERS = ("config.json", *(f"diffusion_pytorch_model{ending}" for ending in _SHARDS))
_COMPONENTS = ("ace_step_transformer", "music_dcae_f8c8", "music_vocoder")
_UNLISTED = {
    "safetensors": _TRANSFORMERS,
    "transformers": ("config.json", *_TRANSFORMERS),
    "diffusers": _DIFFUSERS,
    "ace-step": tuple(f"{folder}/{name}" for folder in _COMPONENTS for name in _DIFFUSERS),
    "flax": ("config.json", "flax_model.msgpack", *_WAV2VEC2),
    "torchaudio": ("model.pt", "torchaudio.json"),
    "wenet": ("final.pt", "train.yaml", "units.txt", "global_cmvn", "bpe.model"),
    "paddle": ("model.pdparams", "config.yaml", "vocab.txt", "global_cmvn", "bpe.model"),
    "coreml": ("Manifest.json", f"{PACKAGE_DATA}/model.mlmodel", f"{PACKAGE_DATA}/weights/weight.bin"),
    "sherpa-onnx": ("tokens.txt",),
    "bpu": ("config_encoder.yaml", "config_ctc.yaml", "calibration/*/[0-9][0-9][0-9][0-9].bin"),
}
_GRAPHS: dict[str, dict[str, tuple[str, ...]]] = {
    "onnx": {"model.onnx": _WAV2VEC2, "encoder.onnx": ("units.txt",), "ctc.onnx": (), "decoder.onnx": ()},
    "sherpa-onnx": {"model.onnx": (), "model-streaming.onnx": ()},
    "bpu": {"encoder.onnx": ("units.txt",), "ctc.onnx": ()},
}
_COPIED = (
    *_WAV2VEC2,
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "normalizer.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.txt",
)


def _is_our_graph(path: Path) -> bool:
    try:
        return path.is_file() and read_file(path).settings.get("producer") == "portamento"
    except PortamentoError:
        return False


def _library_companions(folder: Path) -> Iterator[str]:
    try:
        model_type = read_settings(folder / "config.json").get("model_type")
    except PortamentoError:
        return
    if model_type in ("wav2vec2", "hubert", "wavlm"):
        yield from _WAV2VEC2
        return
    # Any other class got copies of its source's files. The record was written last, so a newer file is the user's.
    finished = (folder / NAME).stat().st_mtime_ns
    yield from (
        name for name in _COPIED if (folder / name).is_file() and (folder / name).stat().st_mtime_ns <= finished
    )


def _unlisted(folder: Path, target: str) -> list[str]:
    patterns = list(_UNLISTED.get(target, ()))
    for graph, beside in _GRAPHS.get(target, {}).items():
        if _is_our_graph(folder / graph):
            patterns += [graph, f"{graph}.data", *beside]
    if target in ("transformers", "diffusers"):
        patterns += _library_companions(folder)
    return [path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)]


def _is_inside(folder: Path, name: str) -> bool:
    """A record may say anything, and a link may lead anywhere."""
    path = folder.resolve() / name
    return path.is_file() and path.resolve() == path and path.is_relative_to(folder.resolve())


def written_earlier(folder: Path) -> list[str]:
    """By their paths inside it. A file that was changed since is the user's now."""
    try:
        record = read_record(folder)
    except PortamentoError:
        return []
    if record is None:
        return []
    listed = record.get("written")
    if listed is None:
        return [name for name in _unlisted(folder, record["target"]) if _is_inside(folder, name)]
    return [name for name, was in listed.items() if _is_inside(folder, name) and describe_file(folder / name) == was]


def own_cards(output: Path) -> list[Path]:
    """The model cards and licences that the user put in this folder, or has edited. The source's don't replace them."""
    with only_looking():
        cards = [path for path in output.glob("*") if kind_of(path) is FileKind.CARD and path.is_file()]
        earlier = written_earlier(output) if cards else []
    return [path for path in cards if path.name not in earlier]
