"""Load weights into a transformers class, and let nothing in a model's files choose code to run."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from portamento.errors import PortamentoError, first_line
from portamento.tensors import Checkpoint

# Keys of config.json that name code to fetch or import, or another file to load.
_UNTRUSTED = (
    "auto_map",
    "implementation",
    "quantization_config",
    "transformers_weights",
    "custom_",
    "kernel_config",
)


def trusted(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: trusted(value) for key, value in settings.items() if not any(part in key for part in _UNTRUSTED)}


def is_plain_folder(checkpoint: Checkpoint) -> bool:
    """Whether `from_pretrained` on its folder would read this very checkpoint, and unpickle nothing."""
    named = checkpoint.path.name.removesuffix(".index.json") in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
    )
    rivals = len(list(checkpoint.path.parent.glob("*model.safetensors*"))) > 1
    return (
        named
        and not rivals
        and checkpoint.format == "safetensors"
        and not checkpoint.path.with_name("adapter_config.json").exists()
    )


@contextmanager
def quiet(library: Any) -> Iterator[None]:
    """Without the library's progress bars and advice: what matters in them is in our verdict."""
    logging = library.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def load_transformers(
    kind: Any, settings: dict[str, Any], weights: Path | Mapping[str, torch.Tensor]
) -> tuple[torch.nn.Module, list[str], list[str]]:
    """The model in float32, and the names that the library found missing and unexpected."""
    import transformers

    source = {"state_dict": dict(weights)} if isinstance(weights, Mapping) else {"use_safetensors": True}
    try:
        with quiet(transformers):
            model, report = kind.from_pretrained(
                weights if isinstance(weights, Path) else None,
                config=kind.config_class.from_dict(trusted(settings)),
                dtype=torch.float32,
                output_loading_info=True,
                **source,
            )
    except Exception as error:  # a config's values can make the library raise anything
        raise PortamentoError(
            f"transformers can't load this {kind.__name__} ({first_line(error)})", "Check its config.json."
        ) from error
    return model.eval(), sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
