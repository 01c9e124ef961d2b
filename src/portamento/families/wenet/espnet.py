"""Tell ESPnet's models from WeNet's. WeNet grew out of ESPnet and kept its names, but not its arithmetic."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from portamento.errors import PortamentoError
from portamento.formats.text import read_settings, read_text
from portamento.tensors import Checkpoint

LAYOUT = "espnet"

_TENSORS = ("frontend.logmel.", "frontend.upstream.", "normalize.mean", "normalize.std")
_KEYS = {"frontend", "frontend_conf", "normalize", "normalize_conf", "specaug", "token_type"}


def is_espnet_config(settings: Mapping[str, Any]) -> bool:
    return "token_list" in settings and not _KEYS.isdisjoint(settings)


def is_espnet(checkpoint: Checkpoint) -> bool:
    """By its front end's tensors, or by its config, where it was trained on stored features."""
    if any(name.startswith(_TENSORS) for name in checkpoint):
        return True
    folder = checkpoint.path.parent
    if (folder / "train.yaml").is_file():
        return False
    with suppress(PortamentoError, OSError):
        if (folder / "model.json").is_file():  # ESPnet 1's, which names the model's class
            return '"espnet.nets.' in read_text(folder / "model.json")
        return is_espnet_config(read_settings(folder / "config.yaml"))
    return False


def refusal(checkpoint: Checkpoint) -> PortamentoError:
    return PortamentoError(
        f"{checkpoint.path.name} is an ESPnet model, which Portamento doesn't implement",
        "Its layers have WeNet's names, but its features and its relative attention are different.",
        "Its tensors can still be moved as they are, with --to safetensors.",
    )
