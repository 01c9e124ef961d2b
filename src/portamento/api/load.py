"""`load_model`."""

from collections.abc import Mapping
from typing import Any

from portamento.sources.adapter_files import find_adapter
from portamento.sources.classes import ClassArtifact
from portamento.sources.named import Weights, open_model, with_classes
from portamento.sources.source import Place, load_options_of


def load_model(
    source: Place,
    *,
    weights: Weights = None,
    adapter: Place | None = None,
    take: str | None = None,
    config: Place | None = None,
    vocab: Place | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Any:
    """A runnable model of the source's own framework, in float32 and in evaluation mode.

    An ONNX file gives an onnxruntime session, and a Core ML program an object with coremltools' `predict`.
    A class, as `FILE.py:NAME` or `MODULE:NAME`, is built and given `weights`, and keeps its own precision.
    `adapter` is the folder of a PEFT adapter, which is merged into the model.
    """
    load_options = load_options_of(take, config, vocab, settings)
    peft = find_adapter(adapter)
    (model,) = with_classes([source], weights, load_options, adapter=peft)
    if isinstance(model, ClassArtifact):
        model.code.stay()
    return open_model(model, load_options, adapter=peft).native()
