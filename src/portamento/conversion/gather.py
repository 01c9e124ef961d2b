"""The first half of `convert`: from the sources as named to one checkpoint, ready for a target."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from portamento.errors import PortamentoError
from portamento.formats.checksums import Checked, fingerprint, summed
from portamento.formats.writing import CONTAINERS
from portamento.model import LoadOptions
from portamento.recipes import combine
from portamento.sources.adapter_files import AdapterFiles
from portamento.sources.named import Weights, checkpoint_of, notes_of, with_classes
from portamento.sources.source import Place, Source, take_from
from portamento.sources.user_code import class_named
from portamento.targets.runtimes import RUNTIMES
from portamento.tensors import Checkpoint


@dataclass(frozen=True)
class Opened:
    prefix: str
    checkpoint: Checkpoint
    tensors: dict[str, Checked]
    notes: list[str]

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


def _prefixed(given: Place) -> tuple[str, Place]:
    """`PREFIX=SOURCE`, unless a file is really named so, as Lightning's `epoch=3.ckpt` is."""
    if not isinstance(given, str) or os.path.lexists(given) or os.path.lexists(given.rpartition(":")[0]):
        return "", given
    found = re.fullmatch(r"([\w.-]+)=(.+)", given)
    return (found[1].rstrip("."), found[2]) if found else ("", given)


def open_sources(
    given: Sequence[Place], weights: Weights, load_options: LoadOptions, to: str, adapter: AdapterFiles | None = None
) -> list[Opened]:
    if live := [type(one).__name__ for one in given if not isinstance(one, (str, os.PathLike))]:
        raise PortamentoError(
            f"--to {to} takes a file, a folder or a Hub id, and not a live {live[0]}",
            f"A live torch module goes to {', '.join(RUNTIMES)}. For another target, save it first.",
        )
    split = [_prefixed(one) for one in given]
    if adapter and (
        any(prefix for prefix, _ in split) or (len(split) > 1 and any(class_named(one) for _, one in split))
    ):
        raise PortamentoError(
            "--adapter is for one model, and several sources are being put together",
            "Merge it into its own base first, with --to safetensors, and give that file here.",
        )
    for _, source in split:
        if class_named(source) and to.strip().lower() not in CONTAINERS:
            raise PortamentoError(
                f"--to {to} doesn't take a class such as {source}",
                f"Targets that suit it: {', '.join((*CONTAINERS, *RUNTIMES))}.",
            )
    sources = with_classes([source for _, source in split], weights, load_options, adapter=adapter)
    opened = []
    for (prefix, _), source in zip(split, sources, strict=True):
        checkpoint = checkpoint_of(source)
        tensors = {name: summed(tensor) for name, tensor in checkpoint.items()}
        opened.append(Opened(prefix, replace(checkpoint, tensors=dict(tensors)), tensors, notes_of(source)))
    return opened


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
