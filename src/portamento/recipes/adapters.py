"""Recognise the tensors of a LoRA adapter, which are a change to a model and not a model."""

import re
from collections.abc import Iterable

from portamento.errors import PortamentoError

_LORA = re.compile(r"(^|[._])lora[._](A|B|down|up|embedding_A|embedding_B|magnitude_vector)(\.|$)")


def lora_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if "lora" in name and _LORA.search(name)]


def refuse_lora(names: Iterable[str], owner: str, kind: str = "a") -> None:
    """`kind` says whose it is, with its article: `an ACE-Step`."""
    names = list(names)
    if not (found := lora_names(names)):
        return
    if any(".base_layer." in name for name in names):
        problem = f"{owner} is {kind} LoRA checkpoint: its adapter is not merged into the base weights"
    else:
        problem = f"{owner} is {kind} LoRA adapter, which changes a base model and is not one itself"
    raise PortamentoError(
        f"{problem} ({found[0]})",
        "Merge it with PEFT's merge_and_unload(), and convert the merged model.",
        "Its tensors can still be moved as they are, with --to safetensors.",
    )
