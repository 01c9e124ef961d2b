"""Recognise the tensors of a LoRA adapter, which are a change to a model and not a model."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from portamento.errors import PortamentoError
from portamento.formats.text import read_settings
from portamento.recipes.peft.adapter import is_whole_state
from portamento.recipes.peft.config import CONFIG

_LORA = re.compile(r"(^|[._])lora[._](A|B|down|up|embedding_A|embedding_B|magnitude_vector)(\.|$)")


def lora_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if "lora" in name and _LORA.search(name)]


def _base_named_in(folder: Path) -> str:
    with suppress(PortamentoError):
        return str(read_settings(folder / CONFIG).get("base_model_name_or_path") or "BASE")
    return "BASE"


def refuse_lora(names: Iterable[str], file: Path | str, kind: str = "a") -> None:
    """`kind` says whose it is, with its article: `an ACE-Step`."""
    names = list(names)
    if not (found := lora_names(names)):
        return
    path = Path(file)
    if is_whole_state(names) or (path.stem != "adapter_model" and any(".base_layer." in name for name in names)):
        problem = f"{path.name} is {kind} LoRA checkpoint: its adapter is not merged into the base weights"
        advice = (
            f"To merge it, give the {CONFIG} that it was trained with, which has its alpha: --adapter FOLDER. "
            "LoraConfig.save_pretrained writes one."
        )
    else:
        problem = f"{path.name} is {kind} LoRA adapter, which changes a base model and is not one itself"
        advice = f"Give its base as the model, and it as the adapter: {_base_named_in(path.parent)} --adapter {path}"
    raise PortamentoError(
        f"{problem} ({found[0]})", advice, "Its tensors can still be moved as they are, with --to safetensors."
    )
