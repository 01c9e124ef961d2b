"""A full-size U2++ stream on one thread, beside a plain `torch.onnx.export` and its quantised forms."""

import statistics
import time
import warnings
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import call, goal, portamento, scratch
from testbed.conformer import long_speech, make

CHUNKS = ("--chunk-size", 16, "--left-chunks", 4)


def export_plainly(source: str, folder: str) -> None:
    """As WeNet's exporter does it: forward_chunk traced, with positions from a table."""
    import torch
    from onnxruntime.quantization import QuantType, quantize_dynamic

    from portamento import load_model

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = load_model(source).encoder
            self.table = torch.from_numpy(self.encoder.config.sinusoids(0, 5000))

        def forward(self, chunk, offset, att_cache, cnn_cache, att_mask):
            self.encoder.positions = lambda like, start, count: self.table[:, start : start + count]
            return self.encoder.forward_chunk(chunk, offset, 64, att_cache, cnn_cache, att_mask)

    names = ["chunk", "offset", "att_cache", "cnn_cache", "att_mask"]
    example = (
        torch.zeros(1, 67, 80),
        torch.tensor(64),
        torch.zeros(12, 4, 64, 128),
        torch.zeros(12, 1, 256, 7),
        torch.ones(1, 1, 80).bool(),
    )
    plain = Path(folder, "plain.onnx")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Step().eval(), example, plain, input_names=names, dynamo=False, dynamic_axes={"chunk": {1: "time"}}
        )
    quantize_dynamic(plain, Path(folder, "defaults.onnx"), weight_type=QuantType.QUInt8)
    quantize_dynamic(plain, Path(folder, "matmul.onnx"), ["MatMul"], per_channel=True, weight_type=QuantType.QInt8)


def time_chunks(folder: str) -> None:
    import numpy as np

    from portamento.backends.onnx.runner import open_session

    files = {
        "plain export": "plain.onnx",
        "quantize_dynamic, defaults": "defaults.onnx",
        "quantize_dynamic, MatMul only": "matmul.onnx",
    }
    files |= {"ours, float": "float/encoder.onnx", "ours, int8": "int8/encoder.onnx"}
    sessions = {name: open_session(Path(folder, file), threads=1) for name, file in files.items()}
    random = np.random.default_rng(0)
    shapes = {"chunk": (1, 67, 80), "att_cache": (12, 4, 64, 128), "cnn_cache": (12, 1, 256, 7)}
    feed = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    feed |= {"offset": np.array(128), "required_cache_size": np.array(64), "att_mask": np.ones((1, 1, 80), bool)}
    times = {name: [] for name in sessions}
    for _ in range(8):
        for name, session in sessions.items():
            for _ in range(25):
                start = time.perf_counter()
                session.run(None, {one.name: feed[one.name] for one in session.get_inputs()})
                times[name].append(time.perf_counter() - start)
    median = {name: statistics.median(found) for name, found in times.items()}
    for name, seconds in median.items():
        print(f"  {name:<32}{seconds * 1000:6.2f} ms a chunk, {seconds / median['plain export']:.2f} of plain")
    goal("float, speed over the plain export's", median["plain export"] / median["ours, float"], at_least=1)
    goal("int8, speed over MatMul only", median["quantize_dynamic, MatMul only"] / median["ours, int8"], at_least=1.1)


def long_stream(model: str, audio: str) -> None:
    import resource

    from portamento.model import LoadOptions
    from portamento.sources.artifacts import open_artifact
    from portamento.speech.listen import Listener

    listener = Listener(open_artifact(model, LoadOptions()).load(threads=1))
    marks = [
        (time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) for _ in listener.frames(Path(audio))
    ]
    steps, minute = [b[0] - a[0] for a, b in pairwise(marks)], len(marks) // 10
    goal(
        "time a chunk, last minute over first",
        statistics.median(steps[-minute:]) / statistics.median(steps[:minute]),
        at_most=1.15,
    )
    goal("peak memory, at 10 minutes over at 1", marks[-1][1] / marks[minute][1], at_most=1.05)


if __name__ == "__main__":
    with scratch() as place:
        call(make, place / "u2pp", "u2pp")
        call(export_plainly, place / "u2pp", place)
        for name, flags in {"float": (), "int8": ("--quantize", "int8")}.items():
            print(name, portamento("convert", place / "u2pp", place / name, "--to", "onnx", *flags, *CHUNKS))
        print(call(time_chunks, place).output)
        call(long_speech, place / "speech.wav", 10)
        print(call(long_stream, place / "int8", place / "speech.wav").output)
