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

    Args:
        source: A file, a folder, a Hub id, or your class as `FILE.py:NAME`, which keeps its own precision.
        weights: A checkpoint to load into your class.
        adapter: A PEFT adapter, as a folder or a Hub id, which is merged into the model.
        take: The prefix of the model's tensors, or `model` or `ema` to choose a set of weights.
        config: The model's config file, if it isn't beside the weights.
        vocab: A file of its labels.
        settings: What its files don't state, such as `{"heads": 16}`.

    Returns:
        A PyTorch, Flax or Paddle model; for ONNX an onnxruntime session; for Core ML an object with `predict`.

    Example:
        model = portamento.load_model("wav2vec2-flax")
        logits = model(np.zeros((1, 16_000), np.float32))
    """
    load_options = load_options_of(take, config, vocab, settings)
    peft = find_adapter(adapter)
    (model,) = with_classes([source], weights, load_options, adapter=peft)
    if isinstance(model, ClassArtifact):
        model.code.stay()
    return open_model(model, load_options, adapter=peft).native()
