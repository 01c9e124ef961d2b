"""ONNX files that belong together as an encoder and its decoder, going by the names that exporters give them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from portamento.tensors import Checkpoint

SUBFOLDER = "onnx"
"""Where transformers.js looks for the graphs, below the JSON files."""

_NAMES = (
    # Optimum's: encoder_model_quantized.onnx
    r"(?P<prefix>)(?P<part>encoder_model|decoder_model_merged|decoder_with_past_model|decoder_model)(?P<variant>(_\w+)?)",
    # sherpa-onnx's: tiny-encoder.int8.onnx
    r"(?P<prefix>(.*[-_.])?)(?P<part>encoder|decoder|joiner)(?P<variant>(\.\w+)?)",
    # NeMo's: encoder-model.int8.onnx
    r"(?P<prefix>)(?P<part>encoder-model|decoder_joint-model)(?P<variant>(\.\w+)?)",
)
_SETS = (
    ("encoder_model", "decoder_model_merged"),
    ("encoder_model", "decoder_model", "decoder_with_past_model"),
    ("encoder_model", "decoder_model"),
    ("encoder", "decoder", "joiner"),
    ("encoder", "decoder"),
    ("encoder-model", "decoder_joint-model"),
)
"""The parts that make a model, the most wanted first."""


@dataclass(frozen=True)
class GraphName:
    prefix: str
    part: str
    variant: str
    """Its precision. Empty for the graph as it was exported."""

    @classmethod
    def of(cls, name: str) -> "GraphName | None":
        found = next(filter(None, (re.fullmatch(rf"{pattern}\.onnx", name) for pattern in _NAMES)), None)
        return cls(**found.groupdict()) if found and not name.startswith(".") else None


def _partner(own: GraphName, part: str, names: Collection[str]) -> str | None:
    """Of the same precision if there is one, since users also mix them."""
    parsed = {name: GraphName.of(name) for name in names}
    variants = {
        one.variant: name for name, one in parsed.items() if one and (one.prefix, one.part) == (own.prefix, part)
    }
    only = next(iter(variants.values())) if len(variants) == 1 else None
    return variants.get(own.variant) or variants.get("") or only


def graphs_with(name: str, names: Collection[str]) -> list[str]:
    """The files of the model that `name` is part of, the encoder first. Empty if `names` don't complete it."""
    own = GraphName.of(name)
    if own is None:
        return []
    found = ([_partner(own, part, names) for part in parts] for parts in _SETS if own.part in parts)
    complete = [list(filter(None, files)) for files in found if all(files)]
    alike = (files for files in complete if all(file.endswith(f"{own.variant}.onnx") for file in files))
    return next(alike, complete[0] if complete else [])


def graphs_among(names: Collection[str]) -> list[str]:
    """The one model that a folder of these files stands for. Empty if there is none, or there are several."""
    parsed = {name: one for name in names if (one := GraphName.of(name))}
    encoders = [name for name, one in parsed.items() if one.part.startswith("encoder") and graphs_with(name, names)]
    if len({parsed[name].prefix for name in encoders}) > 1:
        return []
    chosen = [name for name in encoders if not parsed[name].variant] or encoders
    return graphs_with(chosen[0], names) if len(chosen) == 1 else []


def graphs_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*.onnx") if path.is_file())


@dataclass(eq=False, repr=False)
class JoinedGraphs(Checkpoint):
    """A folder's graphs as one checkpoint. Each tensor's name starts with its file's, and `path` is the encoder's."""

    graphs: dict[str, Checkpoint] = field(default_factory=dict)


def joined(graphs: Sequence[Checkpoint]) -> JoinedGraphs:
    first = graphs[0]
    tensors = {f"{graph.path.name}/{name}": tensor for graph in graphs for name, tensor in graph.items()}
    files = tuple(path for graph in graphs for path in (graph.path, *graph.files))[1:]
    by_name = {graph.path.name: graph for graph in graphs}
    return JoinedGraphs(
        tensors, first.format, first.path, first.settings, files=files, metadata=first.metadata, graphs=by_name
    )
