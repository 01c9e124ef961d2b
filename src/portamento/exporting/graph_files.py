"""The files beside someone's graph: those that its users load go along, and the rest are named."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from portamento.conversion.parts.files import account_for_copies
from portamento.conversion.parts.kinds import FileKind, is_file, kind_of
from portamento.families.companions import language_model_files
from portamento.families.library.exported import RECORD
from portamento.families.wav2vec2 import tokenizer_files
from portamento.formats import limits
from portamento.formats.text import json_text
from portamento.model import Artifact, LoadOptions
from portamento.recipes.ledger import SourcePart
from portamento.targets.runtimes import Runtime
from portamento.tensors import Checkpoint

_LOADED = (FileKind.SETTINGS, FileKind.CMVN)
_USUAL_NAMES = (
    *("config.json", "preprocessor_config.json", "processor_config.json", RECORD),
    *("tokens.txt", "lexicon.txt", "labels.txt", "labels.json"),
    *tokenizer_files.FILES,
    *tokenizer_files.OTHER_FILES,
)


@dataclass(frozen=True)
class GraphCompanions:
    copies: dict[str, Path]
    texts: dict[str, str]
    parts: list[SourcePart]


def _loaded_with(checkpoint: Checkpoint, name: str) -> dict[str, Path]:
    """By their names beside a graph that is called `name`. From a folder that may be anyone's, only the usual ones."""
    graph = checkpoint.path
    folder = graph.parent
    is_own = checkpoint.named_by_folder or is_file(folder / "config.json")
    others = tuple(f"{path.name}." for path in folder.glob(f"*{graph.suffix}") if path != graph)
    found = {}
    for path in sorted(folder.iterdir()):
        if not is_file(path) or path.name.startswith(others) or path.stat().st_size > limits.TEXT_BYTES:
            continue
        if path.name == f"{graph.name}.json":  # Piper finds a voice's settings by the graph's own name
            found[f"{name}.json"] = path
        elif path.name in _USUAL_NAMES or (is_own and kind_of(path) in _LOADED):
            found[path.name] = path
    return found | language_model_files(folder)


def _given_labels(reference: Artifact, load_options: LoadOptions) -> dict[str, str]:
    """Those of --vocab, as a tokenizer's files, so that the result needs no flag."""
    vocabulary = reference.load().vocabulary if load_options.vocab else None
    files = tokenizer_files.describe(vocabulary, None) if vocabulary else {}
    return {name: json_text(settings) for name, settings in files.items()}


def companions_of(
    graph: Checkpoint, reference: Artifact, runtime: Runtime, load_options: LoadOptions, own_cards: Sequence[Path]
) -> GraphCompanions:
    """A target that is one file, or a package, has no place for any."""
    copies: dict[str, Path] = {}
    texts: dict[str, str] = {}
    if runtime.file:
        texts = _given_labels(reference, load_options)
        replaced = tokenizer_files.FILES if texts else ()
        copies = {name: path for name, path in _loaded_with(graph, runtime.file).items() if name not in replaced}
    parts = account_for_copies(graph, copies, load_options, own_cards if runtime.file else None)
    return GraphCompanions(copies, texts, parts)
