"""Import a framework when it is needed, or say which extra brings it."""

import importlib
import importlib.metadata
import importlib.util
import sys
from types import ModuleType

from portamento.errors import MissingExtra, first_line, raise_if_out_of_memory

EXTRA_OF = {
    "torch": "torch",
    "transformers": "torch",
    "diffusers": "torch",
    "jax": "flax",
    "flax": "flax",
    "paddle": "paddle",
    "mlx": "mlx",
    "ai_edge_litert": "litert",
    "litert_torch": "litert-export",
    "onnx": "onnx",
    "onnx_ir": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "coremltools": "coreml",
    "ctranslate2": "ctranslate2",
    "faster_whisper": "ctranslate2",
    "pywhispercpp": "whisper-cpp",
    "whisper": "openai-whisper",
    "mlx_whisper": "mlx-whisper",
    "parakeet_mlx": "parakeet-mlx",
    "sherpa_onnx": "sherpa-onnx",
    "distributed": "cluster",
}


def missing(package: str, purpose: str, why: str) -> MissingExtra:
    return MissingExtra(
        f"{purpose} needs {package}, which can't be imported ({why})",
        f"Install it with: pip install 'portamento[{EXTRA_OF[package.partition('.')[0]]}]'",
    )


def require(package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except (ImportError, OSError) as error:
        raise_if_out_of_memory(error)
        raise missing(package, purpose, first_line(error)) from error


def require_installed(package: str, purpose: str) -> None:
    """For a package that only a child process is to import."""
    if importlib.util.find_spec(package) is None:
        raise missing(package, purpose, "it isn't installed")


def optional(package: str) -> ModuleType | None:
    """The package, or None. torchaudio raises OSError or RuntimeError when built for another torch."""
    try:
        return importlib.import_module(package)
    except (ImportError, OSError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        return None


def versions() -> dict[str, str]:
    """Versions of Portamento and of the frameworks that this process has used."""
    used = [name for name in ("numpy", "torchaudio", *EXTRA_OF) if sys.modules.get(name)]
    # MLX keeps its version in `mlx.core`.
    holders = {name: sys.modules.get("mlx.core") if name == "mlx" else sys.modules[name] for name in used}
    found = {name: str(getattr(holder, "__version__", "unknown")) for name, holder in holders.items()}
    return {"portamento": importlib.metadata.version("portamento"), **found}


def any_installed() -> bool:
    return any(importlib.util.find_spec(package) for package in EXTRA_OF)
