"""int8 for any graph that is built from `Layers`: calibrate, measure each product, and choose."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from portamento.backends.onnx.builder import Graph
from portamento.backends.onnx.layers import FLOAT, INT8, INT8_FRAMES, Layers, Precision
from portamento.backends.onnx.segments import Segments
from portamento.backends.onnx.sessions import open_session
from portamento.formats.scratch import Scratch
from portamento.measure.sensitivity import Choice, Damage, Scheme, choose, damage_measure
from portamento.model import Arrays, Task
from portamento.tensors import Array

SCHEMES = (Scheme(INT8, 0.3), Scheme(INT8_FRAMES, 0.42), Scheme(FLOAT, 1.0))
CPU_NOTES = {
    "vnni": "int8 suits x86 CPUs with VNNI, and 64-bit Arm. On x86 without VNNI signed int8 can saturate: "
    "for those, export with --option cpu=any.",
    "any": "Weights have 7 bits, so int8 can't saturate on any CPU, with VNNI or without.",
}

_SEGMENTS = 32
_KEPT_BYTES = 2**29  # of the exact run's values


def this_cpu() -> str:
    """`any` where int8 products saturate, which is found by trying the largest one."""
    graph = Graph()
    product = graph.op("MatMulInteger", graph.input("x", [4, 64], np.uint8), np.full((64, 64), 127, np.int8))
    graph.output("y", product, [4, 64], np.int32)
    with Scratch() as folder:
        graph.save(Path(folder, "largest.onnx"))
        (found,) = open_session(Path(folder, "largest.onnx")).run(None, {"x": np.full((4, 64), 255, np.uint8)})
    return "vnni" if (found == 64 * 255 * 127).all() else "any"


def _listen(layers: Layers, feeds: Sequence[Arrays]) -> tuple[str, list[Arrays]]:
    """The name of the graph's own first output, and all outputs on each feed."""
    nodes = len(layers.graph.proto().graph.node)
    segments = Segments(layers.graph, range(0, nodes, math.ceil(nodes / _SEGMENTS)))
    main = next(name for name in segments.outputs if not name.startswith(("loudness/", "work/")))
    return main, [segments.run(feed) for feed in feeds]


class _Switched:
    """A graph with every scheme in it. A run starts as late as it can, from the values of the exact run."""

    def __init__(self, layers: Layers, feeds: Sequence[Arrays]) -> None:
        self._products = layers.products
        switches = [index for index, node in enumerate(layers.graph.proto().graph.node) if "schemes" in node.input]
        assert len(switches) == len(self._products)
        self._stride = math.ceil(len(switches) / _SEGMENTS)
        self._segments = Segments(layers.graph, switches[:: self._stride])
        self._feeds = feeds
        self._entries: dict[int, dict[int, Arrays]] = {}
        """For some of the feeds, what the exact run enters some of the segments with."""

    def keep_exact_runs(self, feeds: Sequence[int]) -> None:
        most_bytes = _KEPT_BYTES // (_SEGMENTS * len(feeds))
        for feed in feeds:
            steps = enumerate(self._segments.steps(self._feeds[feed] | self._schemes({})), 1)
            self._entries[feed] = {
                segment: values for segment, values in steps if sum(a.nbytes for a in values.values()) <= most_bytes
            }

    def _schemes(self, levels: Mapping[str, int]) -> Arrays:
        return {"schemes": np.array([levels.get(name, len(SCHEMES) - 1) for name in self._products])}

    def run(self, levels: Mapping[str, int], feed: int) -> Arrays:
        # The first segment is what comes before any product.
        first_changed = 1 + min(map(self._products.index, levels)) // self._stride
        entries = self._entries.get(feed, {}) | {0: self._feeds[feed]}
        start = max(segment for segment in entries if segment <= first_changed)
        return self._segments.run(entries[start] | self._schemes(levels), start)


Readout = Callable[[Array], Callable[[Array], Array]]
"""From a graph's exact output on one feed, to how any output on that feed becomes the scores of its task."""


def quantise(
    build: Callable[[Precision], Layers],
    feeds: Sequence[Arrays],
    task: Task,
    budget: float | None,
    cpu: str,
    readout: Readout = lambda exact: np.asarray,
) -> tuple[Precision, Choice]:
    """`build` makes the graph, whose first output is what the cost is measured on, through `readout`."""
    layers = build(Precision(listening=True))
    main, heard = _listen(layers, feeds)
    loudness = {name: np.mean([run[f"loudness/{name}"] for run in heard], axis=0) for name in layers.products}
    work = {name: float(sum(run[f"work/{name}"] for run in heard)) for name in layers.products}
    scored = [readout(run[main]) for run in heard]
    exact = [scores(run[main]) for scores, run in zip(scored, heard, strict=True)]
    measure, limit = damage_measure(exact, task, budget)
    precision = Precision(loudness=loudness, levels=63 if cpu == "any" else 127, switched=True)
    switched = _Switched(build(precision), feeds)

    @cache
    def outputs(levels: tuple[tuple[str, int], ...], feed: int) -> Array:
        return scored[feed](switched.run(dict(levels), feed)[main])

    # Layers are ranked on the half of the audio that int8 harms most. A whole choice is measured on all of it.
    fastest = tuple((name, 0) for name in work)
    harm = [damage_measure([one], task, budget)[0]([outputs(fastest, n)]).smooth for n, one in enumerate(exact)]
    hardest = sorted(range(len(feeds)), key=lambda feed: -harm[feed])[: math.ceil(len(feeds) / 2)]
    measure_hardest = damage_measure([exact[feed] for feed in hardest], task, budget)[0]
    switched.keep_exact_runs(hardest)

    def damage(levels: Mapping[str, int]) -> Damage:
        if len(levels) < len(work):
            return measure_hardest([scored[feed](switched.run(levels, feed)[main]) for feed in hardest])
        return measure([outputs(tuple(levels.items()), feed) for feed in range(len(feeds))])

    choice = choose(work, SCHEMES, damage, limit)
    return Precision(choice.schemes, loudness, precision.levels), choice
