"""`load_model`."""

from collections.abc import Mapping
from typing import Any

from portamento.sources.probes import Probe
from portamento.sources.source import Place, load_options_of
from portamento.sources.artifacts import subject_of
from portamento.errors import PortamentoError
from portamento.families import FAMILIES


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
    subject = subject_of(source, load_options_of(take, config, vocab, settings), Probe(), None)
    if subject.model:
        return FAMILIES[subject.model.family].load(subject.model)
    if subject.program:
        return subject.side(None).runner
    if subject.export and len(subject.export.files) == 1:
        from portamento.backends.onnx.runner import open_session

        return open_session(subject.files[0])
    what = f"several graphs: {', '.join(subject.export.files)}" if subject.export else "a trace, which can't be run"
    raise PortamentoError(f"{source} is {what}", "Open a graph with onnxruntime, or give the model that it came from.")
