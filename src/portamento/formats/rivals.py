"""Files that stay in an output's folder, and that we or the port's own library would load in place of the port's."""

from collections.abc import Collection, Iterator
from pathlib import Path

from portamento.errors import PortamentoError, some
from portamento.formats.folders import COMPILED_MARKS, PACKAGE_DATA, UNITS_NAMES, USUAL_NAMES, files_under
from portamento.formats.graph_files import SUBFOLDER, graphs_among, graphs_in
from portamento.formats.text import read_settings

_PREFERRED = {
    # The libraries take one file before an index, where we take the index first.
    "model.safetensors.index.json": ("model.safetensors", "adapter_config.json", "generation_config.json"),
    "model.safetensors": ("adapter_config.json", "generation_config.json"),
    "diffusion_pytorch_model.safetensors.index.json": ("diffusion_pytorch_model.safetensors",),
    "model.bin": USUAL_NAMES,
    "vocab.json": ("tokenizer.json",),
    "vocab.txt": ("tokenizer.json",),
    "config.yaml": ("train.yaml",),
}
"""For a file of ours, those that override it. Weights that come earlier in USUAL_NAMES do too."""

_LABELS = {
    "config.json": ("vocab.json",),
    "train.yaml": UNITS_NAMES,
    "config.yaml": UNITS_NAMES,
    "model.onnx": ("vocab.json", "units.txt"),
    "encoder.onnx": ("units.txt",),
}
"""For a file of ours, where its labels are looked for."""


def _settings(path: Path) -> Collection[str]:
    try:
        return read_settings(path)
    except PortamentoError:
        return ()


def _overriding(own: Path, folder: Path) -> Iterator[str]:
    """Names that would be loaded in place of the file `own`, if it were moved into `folder`."""
    yield from _PREFERRED.get(own.name, ())
    if own.name in USUAL_NAMES:
        yield from USUAL_NAMES[: USUAL_NAMES.index(own.name)]
        yield from (f"{PACKAGE_DATA}/{name}" for name in files_under(folder / PACKAGE_DATA))
    if own.name in (*USUAL_NAMES, "Manifest.json"):
        yield from COMPILED_MARKS
    if own.name == "tokenizer_config.json" and "added_tokens_decoder" not in _settings(own):
        yield from ("special_tokens_map.json", "added_tokens.json")
    nested = {"feature_extractor", "audio_processor"}
    if own.name == "preprocessor_config.json" and nested.intersection(_settings(folder / "processor_config.json")):
        yield "processor_config.json"


def _other_models(output: Path, graphs: Collection[str]) -> Iterator[str]:
    """What the folder would stand for, sooner than for these graphs in its subfolder."""
    yield from (name for name in USUAL_NAMES if (output / name).is_file())
    yield from graphs_among(graphs_in(output))
    chosen = graphs_among({*graphs, *graphs_in(output / SUBFOLDER)})
    yield from (f"{SUBFOLDER}/{name}" for name in chosen if name not in graphs)


def refuse_rivals(output: Path, new: Path, outgoing: Collection[str]) -> None:
    """`new` is about to be merged into `output`, from which the `outgoing` files go."""
    rivals: dict[str, str] = {}
    for name in files_under(new):
        inner = Path(name).parent
        for rival in (inner / one for one in _overriding(new / name, output / inner)):
            if (output / rival).is_file() and rival.as_posix() not in outgoing:
                rivals.setdefault(rival.as_posix(), name)
    if graphs := graphs_among(graphs_in(new / SUBFOLDER)):
        for kept in _other_models(output, graphs):
            if kept not in outgoing:
                rivals.setdefault(kept, f"{SUBFOLDER}/{graphs[0]}")
    if rivals:
        raise PortamentoError(
            f"{output} holds {some(rivals, 8)}, which would be loaded instead of the port's "
            f"{some(dict.fromkeys(rivals.values()))}",
            "--force removes only what Portamento wrote. Move or delete that yourself, or choose another folder.",
        )


def refuse_stray_labels(output: Path, incoming: Collection[str], outgoing: Collection[str]) -> None:
    """A port that has no labels would take those of whichever model was in the folder before."""
    if any(name in incoming for name in ("vocab.json", "tokenizer.json", *UNITS_NAMES)):
        return
    sought = dict.fromkeys(labels for name in incoming for labels in _LABELS.get(name, ()))
    if strays := [name for name in sought if (output / name).is_file() and name not in outgoing]:
        raise PortamentoError(
            f"{output} holds {some(strays)}, which would be loaded as the labels of this port, and it has none",
            "Move that file out of the folder. If its labels are this model's, then give it with --vocab.",
        )
