"""`load_model`."""

from collections.abc import Mapping
from typing import Any

from portamento.sources.artifacts import open_artifact
from portamento.sources.source import Place, load_options_of


def load_model(
    source: Place,
    *,
    take: str | None = None,
    config: Place | None = None,
    vocab: Place | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Any:
    """A runnable model of the source's own framework, in float32 and in evaluation mode.

    An ONNX file gives an onnxruntime session, and a Core ML program an object with coremltools' `predict`.
    """
    return open_artifact(source, load_options_of(take, config, vocab, settings)).native()
