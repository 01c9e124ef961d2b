"""What a library's own files record about a model, put into the family's terms."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.model import Stated, Vocabulary

ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}


@dataclass
class StoredSettings:
    values: dict[str, Any] = field(default_factory=dict)
    """By the names of Config's fields and of --set."""
    spelled: dict[str, str] = field(default_factory=dict)
    """What the library calls each, for messages."""
    vocabulary: Vocabulary | None = None
    loss_blank: Any = None
    """The pad_token_id of transformers' config."""
    carried: dict[str, Any] = field(default_factory=dict)
    preprocessor: dict[str, Any] | None = None
    tokenizer: dict[str, Any] | None = None
    tokenizer_folder: Path | None = None
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    stated: list[Stated] = field(default_factory=list)

    def take(self, settings: dict[str, Any], names: dict[str, str]) -> None:
        """`names` maps ours to the library's."""
        for setting, key in names.items():
            if settings.get(key) is not None:
                self.values[setting], self.spelled[setting] = settings[key], key
        for key in ("activation", "conv_activation"):
            if key in names and key in self.values:
                if str(self.values[key]) not in ACTIVATIONS:
                    raise unsupported(f"the activation {self.values[key]} ({names[key]})")
                self.values[key] = ACTIVATIONS[self.values[key]]


def unsupported(what: str, by_its_class: bool = False) -> PortamentoError:
    """`by_its_class`: transformers can run such a model."""
    exported = "From its transformers folder, it goes --to onnx, coreml or litert." if by_its_class else ""
    return PortamentoError(
        f"this model uses {what}, which Portamento's wav2vec2 family doesn't support",
        exported,
        "Its tensors can still be moved as they are, with --to safetensors.",
    )
