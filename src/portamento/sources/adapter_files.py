"""--adapter: find its config and its tensors."""

import re
from dataclasses import dataclass
from pathlib import Path

from portamento.errors import PortamentoError, some
from portamento.formats.hub import locate
from portamento.formats.reading import open_checkpoint
from portamento.formats.reads import note_read
from portamento.recipes.peft.adapter import Adapter, from_its_file
from portamento.recipes.peft.config import CONFIG, AdapterConfig, read_config, refuse_moved_base
from portamento.sources.source import Place

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class AdapterFiles:
    config: Path
    weights: Path | None
    """None will do for a model whose own state dict holds the adapter."""

    @property
    def folder(self) -> Path:
        return self.config.parent

    @property
    def files(self) -> list[Path]:
        return [self.config, self.weights] if self.weights else [self.config]

    def read(self) -> Adapter:
        config = read_config(self.config)
        refuse_moved_base(config, self.config)
        if self.weights is None:
            raise PortamentoError(
                f"{self.folder} has no {' or '.join(_WEIGHTS)}",
                "Give the folder that PEFT's save_pretrained wrote, or the file with the adapter's tensors.",
            )
        adapter = from_its_file(open_checkpoint(self.weights), self.weights, config, self.config)
        if not adapter.factors:
            raise PortamentoError(
                f"{self.weights} holds no LoRA factors",
                "An adapter that was saved from a sharded or wrapped model can come out empty. Save it again.",
            )
        return adapter


def find_adapter(given: Place | None) -> AdapterFiles | None:
    """From a folder, a file in it, or a Hub id."""
    if given is None:
        return None
    if not str(given):
        raise PortamentoError("--adapter was given no folder", "Name the adapter's folder, or leave --adapter out.")
    path = locate(given).absolute()
    folder = path if path.is_dir() else path.parent
    config = path if path.suffix == ".json" and path.is_file() else folder / CONFIG
    if not config.is_file():
        inner = sorted(str(found.parent) for found in folder.glob(f"*/{CONFIG}"))
        raise PortamentoError(
            f"{folder} has no {CONFIG}, and the adapter's scale (lora_alpha) is recorded nowhere else",
            f"Give one of the folders in it: {some(inner)}"
            if inner
            else "Give the folder that PEFT's save_pretrained wrote, or write one with LoraConfig.save_pretrained.",
        )
    usual = (folder / name for name in _WEIGHTS if (folder / name).is_file())
    weights = next(usual, None) if path in (folder, config) else path
    note_read(filter(None, (config, weights)))
    return AdapterFiles(config, weights)


def _model_name(place: str) -> str:
    """The last part of a Hub id or a path. In the Hub's cache that is a commit, and the name is further up."""
    cached = re.search(r"models--[^/\\]*--([^/\\]+)[/\\]snapshots", place)
    return (cached[1] if cached else re.split(r"[/\\]", place.rstrip("/\\"))[-1]).lower()


def base_notes(config: AdapterConfig, names: list[str]) -> list[str]:
    """Two fine-tunes have the same shapes, and only a name tells them apart. `names` are those of the given base."""
    stated = config.base_model_name_or_path
    if not stated or _model_name(stated) in map(_model_name, names):
        return []
    return [
        f"The adapter was trained on {stated}, and this base is {_model_name(names[0])}. Their shapes agree, "
        "but unless their weights are the same too, the merged model is not the one that was trained."
    ]
