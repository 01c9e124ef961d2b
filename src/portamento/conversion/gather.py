"""The first half of `convert`: from the sources as named to one checkpoint, ready for a target."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from portamento.errors import PortamentoError
from portamento.formats.checksums import Checked, fingerprint, summed
from portamento.formats.reading import open_checkpoint
from portamento.model import LoadOptions
from portamento.recipes import combine
from portamento.sources.source import Place, Source, take_from
from portamento.tensors import Checkpoint


@dataclass(frozen=True)
class Opened:
    prefix: str
    checkpoint: Checkpoint
    tensors: dict[str, Checked]

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.checkpoint.path, *self.checkpoint.files)

    def provenance(self) -> dict[str, object]:
        """Once the weights have been read."""
        described = {
            "name": self.checkpoint.path.name,
            "format": self.checkpoint.format,
            "prefix": self.prefix,
        }
        return described | {"tensors": len(self.tensors), "fingerprint": fingerprint(self.tensors)}


@dataclass(frozen=True)
class Gathered(Source):
    checkpoints: tuple[Checkpoint, ...] = ()
    """Every source, whole."""


def open_source(given: Place) -> Opened:
    """`PREFIX=SOURCE`, unless a file is really named so, as Lightning's `epoch=3.ckpt` is."""
    prefix = ""
    if isinstance(given, str) and not os.path.lexists(given) and (found := re.fullmatch(r"([\w.-]+)=(.+)", given)):
        prefix, given = found[1].rstrip("."), found[2]
    checkpoint = open_checkpoint(given)
    tensors = {name: summed(tensor) for name, tensor in checkpoint.items()}
    return Opened(prefix, replace(checkpoint, tensors=dict(tensors)), tensors)


def gather(opened: Sequence[Opened], load_options: LoadOptions, average: bool) -> Gathered:
    if average and (len(opened) < 2 or any(source.prefix for source in opened)):
        raise PortamentoError("--average needs two or more sources, without prefixes", "Name each checkpoint.")
    checkpoints = tuple(source.checkpoint for source in opened)
    if len(opened) == 1 and not opened[0].prefix:
        return Gathered(checkpoints[0], take_from(checkpoints[0], load_options).plan, checkpoints=checkpoints)
    if not average and sum(not source.prefix for source in opened) > 1:
        raise PortamentoError(
            f"there are {len(opened)} sources, and it isn't said how to combine them",
            "Add --average, or put each under a prefix: dcae=FIRST vocoder=SECOND",
        )
    plans = [take_from(source.checkpoint, load_options).plan for source in opened]
    plan = combine.average(plans) if average else combine.compose(plans, [source.prefix for source in opened])
    return Gathered(checkpoints[0], plan, composed=not average, checkpoints=checkpoints)
