"""Hold an exported file to its model, on inputs that no exporter saw, and with none of Portamento's verification.

ONNX and LiteRT files run in their own runtimes. Core ML has none on Linux, so it runs in Portamento's interpreter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import portamento
from benchmarks.architectures import Architecture
from benchmarks.exporting.ways import tensors_in, time_axes

SCALES = (1.0, 0.63, 1.37, 2.71)
"""Of the length, for a file that leaves it free."""
TOLERANCE = 1e-3
"""Of an output's largest value."""

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Opened:
    shapes: dict[str, tuple[int | None, ...]]
    """Of its inputs, with None for a free axis."""
    run: Callable[[Arrays], list[np.ndarray]]
    declines: Callable[[Arrays], object] = lambda inputs: False
    """Whether they are outside a range that it declares."""


def _open_onnx(path: Path) -> Opened:
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    declared = session.get_inputs()
    dtypes = {one.name: one.type[len("tensor(") : -1].replace("float", "float32") for one in declared}
    shapes = {one.name: tuple(n if isinstance(n, int) else None for n in one.shape) for one in declared}
    return Opened(shapes, lambda inputs: session.run(None, {n: a.astype(dtypes[n]) for n, a in inputs.items()}))


def _open_litert(path: Path) -> Opened:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(path)).get_signature_runner()
    declared = runner.get_input_details()
    shapes = {name: tuple(n if n >= 0 else None for n in one["shape_signature"]) for name, one in declared.items()}

    def run(inputs: Arrays) -> list[np.ndarray]:
        return list(runner(**{name: a.astype(declared[name]["dtype"]) for name, a in inputs.items()}).values())

    return Opened(shapes, run)


def _open_coreml(path: Path) -> Opened:
    runner = portamento.load_model(path)
    shapes = {name: declared.shape for name, declared in runner.declared_inputs().items()}
    return Opened(shapes, lambda inputs: list(runner.run(inputs).values()), runner.declines)


OPENERS = {"onnx": _open_onnx, "litert": _open_litert, "coreml": _open_coreml}


def _own_names(architecture: Architecture, opened: Opened) -> dict[str, str]:
    """The model's name for each input of the file. An exporter that was given none numbers them."""
    names = list(architecture.inputs(0))
    strangers = sorted(name for name in opened.shapes if name not in names and not name.endswith("_mask"))
    unfilled = [name for name in names if name not in opened.shapes]
    return {name: name for name in opened.shapes} | dict(zip(strangers, unfilled, strict=False))


def _fresh(architecture: Architecture, opened: Opened, seed: int, scale: float, length: int | None) -> Arrays:
    """By the model's names. `length` is the one that the file is fixed to."""
    axes = time_axes(architecture)
    main = next(iter(axes))
    if length and length != architecture.inputs(0)[main].shape[axes[main][0]]:
        ample = architecture.inputs(seed, 1.01 * length / architecture.inputs(0)[main].shape[axes[main][0]] + 0.1)
        inputs = {name: a.take(range(length), axes[name][0]) if axes[name] else a for name, a in ample.items()}
    else:
        inputs = architecture.inputs(seed, scale)
    for name, shape in opened.shapes.items():
        if name.endswith("_mask") and name not in inputs:  # which the model's processor adds
            steps = inputs[main].shape[axes[main][0]] if axes[main] else 1
            inputs[name] = np.ones([size or (steps if axis else 1) for axis, size in enumerate(shape)], np.int64)
    return inputs


def _agrees(wanted: np.ndarray, found: np.ndarray) -> bool:
    if wanted.shape != found.shape:
        return False
    wanted, found = wanted.astype(np.float64), found.astype(np.float64)
    return bool(np.abs(wanted - found).max() <= TOLERANCE * np.abs(wanted).max())


def check(architecture: Architecture, target: str, path: Path, log_softmax: bool) -> str:
    """`wrong`; or `free` or `fixed`, by the length of a file that is right; or `right`, if the model has one length.

    With `log_softmax` the file gives the log-probabilities of the model's logits.
    """
    opened, model = OPENERS[target](path), architecture.build()
    own = _own_names(architecture, opened)
    main, axes = next(iter(time_axes(architecture).items()))
    length = next(shape for name, shape in opened.shapes.items() if own[name] == main)[axes[0]] if axes else None
    for seed, scale in enumerate(SCALES, 100):
        inputs = _fresh(architecture, opened, seed, 1.0 if length else scale, length)
        if scale < 1.5 and opened.declines({name: inputs[own[name]] for name in opened.shapes}):
            inputs = _fresh(architecture, opened, seed, scale + 2, length)  # a family's builder starts at one second
        with torch.no_grad():
            returned = model(**{name: torch.from_numpy(values) for name, values in inputs.items()})
        results = tensors_in(returned)
        results.sort(key=lambda result: result is getattr(returned, "loss", None))  # a loss is not the main output
        wanted = [(result.log_softmax(-1) if log_softmax else result).numpy() for result in results]
        found = opened.run({name: inputs[own[name]] for name in opened.shapes})
        # A file may leave out a library's auxiliary outputs, but not the first, and none that it has may be wrong.
        has_main = any(_agrees(wanted[0], values) for values in found)
        if not has_main or not all(any(_agrees(one, values) for one in wanted) for values in found):
            return "wrong"
    return "fixed" if length else "free" if axes else "right"
