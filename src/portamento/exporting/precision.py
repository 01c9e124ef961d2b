"""`--dtype float16` and `--quantize int8` for any graph."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from portamento.backends.export import Lowered, Lowering
from portamento.errors import PortamentoError
from portamento.exporting.calibration import calibration_for
from portamento.exporting.search import add_companions, make_room
from portamento.exporting.source import ExportSource
from portamento.model import LoadOptions
from portamento.model.randomness import stilled
from portamento.recipes.precision import parse_dtype
from portamento.sources.artifacts import open_artifact
from portamento.targets.runtimes import Runtime
from portamento.tasks.audio import GeneratedAudio
from portamento.verification.probe import Probe


def scheme_for(runtime: Runtime, dtype: str | None, quantize: str | None) -> str:
    """`int8`, `float16`, or empty for float32."""
    precision = parse_dtype(dtype).name if dtype else "float32"
    if quantize and quantize.strip().lower() not in ("int8", "8"):
        raise PortamentoError(f"--quantize {quantize} is not offered for --to {runtime.name}", "Use --quantize int8.")
    if precision == "float32":
        return "int8" if quantize else ""
    if precision == "float16" and not quantize:
        return precision
    asked = f"{precision} and int8 at once" if quantize else precision
    raise PortamentoError(f"--to {runtime.name} can't be {asked}", "Use --dtype float16, or --quantize int8.")


def lower(
    source: ExportSource,
    runtime: Runtime,
    exact: Path,
    place: Path,
    scheme: str,
    probe: Probe,
    budget: float | None,
    options: Mapping[str, Any],
) -> Lowered:
    """From the float32 graph at `exact` to a lossy one in `place`."""
    graph = source.reference if source.graph else open_artifact(exact, LoadOptions(), probe)
    calibration = calibration_for(source.reference, graph, probe)
    task = calibration.task
    output = make_room(runtime, place)
    with stilled() if isinstance(task, GeneratedAudio) and task.without_noise else nullcontext():
        lowered = runtime.lower(Lowering(exact, output, scheme, calibration.feeds, task, budget, options))
    add_companions(source, place)
    return lowered
