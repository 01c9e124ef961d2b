"""int8 of a plain `torch.onnx.export` of wav2vec2-base-960h, beside onnxruntime's MatMul-only recipe, on one thread."""

import json
import time
import warnings
from pathlib import Path

from benchmarks.harness import SHARED, call, goal, portamento, scratch

MODEL = "facebook/wav2vec2-base-960h"
MANIFEST = SHARED / "speech" / "librispeech.list"
PEERS = ("MatMul only", "MatMul only, per channel")
OURS = {"int8": "float", "int8 of the bare file": "bare"}
"""Each with the folder that it is made from."""
BUILDS = ("float", *PEERS, *OURS)


def make_sources_and_peers(folder: str) -> None:
    import torch
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from transformers import AutoProcessor, Wav2Vec2ForCTC

    for name in ("float", "bare", *PEERS):
        Path(folder, name).mkdir()
    plain = Path(folder, "float", "model.onnx")
    names = {"input_names": ["audio"], "output_names": ["logits"], "dynamic_axes": {"audio": {0: "batch", 1: "time"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Wav2Vec2ForCTC.from_pretrained(MODEL), torch.zeros(1, 16_000), plain, dynamo=False, **names)
    AutoProcessor.from_pretrained(MODEL).save_pretrained(plain.parent)
    Path(folder, "bare", "model.onnx").hardlink_to(plain)
    for name, per_channel in zip(PEERS, (False, True), strict=True):
        output = Path(folder, name, "model.onnx")
        quantize_dynamic(plain, output, ["MatMul"], per_channel=per_channel, weight_type=QuantType.QInt8)


def race(folder: str) -> None:
    import jiwer
    import soundfile
    from transformers import AutoProcessor

    from portamento.backends.onnx.runner import open_session

    processor = AutoProcessor.from_pretrained(MODEL)
    rows = [json.loads(line) for line in MANIFEST.read_text().splitlines()]
    graphs = {name: Path(folder, name, "model.onnx") for name in BUILDS}
    sessions = {name: open_session(graph, threads=1) for name, graph in graphs.items()}
    seconds = dict.fromkeys(BUILDS, 0.0)
    said = {name: [] for name in BUILDS}
    for row in rows:
        samples = soundfile.read(MANIFEST.parent / row["wav"])[0]
        audio = processor(samples, sampling_rate=16_000, return_tensors="np").input_values
        for name, session in sessions.items():
            start = time.thread_time()
            logits = session.run(None, {"audio": audio})[0]
            seconds[name] += time.thread_time() - start
            said[name].append(processor.decode(logits[0].argmax(-1)))
    wer = {name: 100 * jiwer.wer([row["txt"] for row in rows], texts) for name, texts in said.items()}
    for name in BUILDS:
        speed = f"{seconds[name]:6.2f} CPU s, {seconds['float'] / seconds[name]:.2f} x float"
        print(f"  {name:<26}{graphs[name].stat().st_size / 1e6:4.0f} MB, {speed}, WER {wer[name]:.1f}%")
    for name in OURS:
        goal(f"{name}, speed over the faster peer's", min(map(seconds.get, PEERS)) / seconds[name], at_least=1)
        goal(f"{name}, points of WER over float", wer[name] - wer["float"], at_most=1)


if __name__ == "__main__":
    with scratch() as place:
        call(make_sources_and_peers, place)
        for name, source in OURS.items():
            graph = place / source / "model.onnx"
            print(name, portamento("convert", graph, place / name, "--to", "onnx", "--quantize", "int8"))
        print(call(race, place).output)
