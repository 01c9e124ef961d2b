"""int8 for any graph that is built from `Layers`: calibrate, measure each product, and choose."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from portamento.backends.onnx.builder import Graph
from portamento.backends.onnx.layers import FLOAT, INT8, INT8_FRAMES, Layers, Precision
from portamento.backends.onnx.runner import open_session
from portamento.measure.sensitivity import Choice, Damage, Scheme, choose, damage_measure
from portamento.model import Arrays, Task

SCHEMES = (Scheme(INT8, 0.3), Scheme(INT8_FRAMES, 0.42), Scheme(FLOAT, 1.0))
CPU_NOTES = {
    "vnni": "int8 suits x86 CPUs with VNNI, and 64-bit Arm. On x86 without VNNI signed int8 can saturate: "
    "for those, export with --option cpu=any.",
    "any": "Weights have 7 bits, so int8 can't saturate on any CPU, with VNNI or without.",
}


def this_cpu() -> str:
    """`any` where int8 products saturate, which is found by trying the largest one."""
    graph = Graph()
    product = graph.op("MatMulInteger", graph.input("x", [4, 64], np.uint8), np.full((64, 64), 127, np.int8))
    graph.output("y", product, [4, 64], np.int32)
    with tempfile.TemporaryDirectory(prefix="portamento-") as folder:
        graph.save(Path(folder, "largest.onnx"))
        (found,) = open_session(Path(folder, "largest.onnx")).run(None, {"x": np.full((4, 64), 255, np.uint8)})
    return "vnni" if (found == 64 * 255 * 127).all() else "any"


def quantise(
    build: Callable[[Precision], Layers], feeds: Sequence[Arrays], task: Task, budget: float | None, cpu: str
) -> tuple[Precision, Choice]:
    """`build` makes the graph, whose first output is what the cost is measured on."""
    with tempfile.TemporaryDirectory(prefix="portamento-") as folder:
        layers = build(Precision(listening=True))
        products = layers.products
        layers.graph.save(Path(folder, "listening.onnx"))
        session = open_session(Path(folder, "listening.onnx"))
        names = [output.name for output in session.get_outputs()]
        heard = [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]
        main = next(name for name in names if not name.startswith(("loudness/", "work/")))
        loudness = {name: np.mean([run[f"loudness/{name}"] for run in heard], axis=0) for name in products}
        work = {name: float(sum(run[f"work/{name}"] for run in heard)) for name in products}
        measure, limit = damage_measure([run[main] for run in heard], task, budget)
        del layers, session
        precision = Precision(loudness=loudness, levels=63 if cpu == "any" else 127, switched=True)
        build(precision).graph.save(Path(folder, "switched.onnx"))
        switched = open_session(Path(folder, "switched.onnx"))

        def damage(levels: Mapping[str, int]) -> Damage:
            schemes = np.array([levels.get(name, len(SCHEMES) - 1) for name in products])
            return measure([switched.run([main], feed | {"schemes": schemes})[0] for feed in feeds])

        choice = choose(work, SCHEMES, damage, limit)
    return Precision(choice.schemes, loudness, precision.levels), choice
