"""wav2vec2-base-960h on one thread, beside a plain `torch.onnx.export` and its quantised forms."""

import json
import shutil
import time
from pathlib import Path

from benchmarks.harness import SHARED, call, goal, portamento, scratch
from testbed.plain_export import export_plainly

MODEL = "facebook/wav2vec2-base-960h"
MANIFEST = SHARED / "speech" / "librispeech.list"
BUILDS = ("plain", "defaults", "hand-tuned", "float", "int8")


def make_peers(folder: str) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    for name in BUILDS[:3]:
        shutil.copytree(
            Path(folder, "float"), Path(folder, name), ignore=shutil.ignore_patterns("*.onnx", "portamento*")
        )
    plain, defaults, tuned = (Path(folder, name, "model.onnx") for name in BUILDS[:3])
    export_plainly(MODEL, plain)
    quantize_dynamic(plain, defaults, weight_type=QuantType.QUInt8)
    quantize_dynamic(plain, tuned, ["MatMul"], per_channel=True, weight_type=QuantType.QInt8)


def race(folder: str) -> None:
    import jiwer
    import soundfile
    from transformers import AutoProcessor

    from portamento.backends.onnx.runner import open_session

    processor, rows = AutoProcessor.from_pretrained(MODEL), list(map(json.loads, MANIFEST.read_text().splitlines()))
    sessions = {name: open_session(Path(folder, name, "model.onnx"), threads=1) for name in BUILDS}
    seconds, said = dict.fromkeys(BUILDS, 0.0), {name: [] for name in BUILDS}
    for row in rows:
        samples = soundfile.read(MANIFEST.parent / row["wav"])[0]
        audio = processor(samples, sampling_rate=16_000, return_tensors="np").input_values
        for name, session in sessions.items():
            start = time.perf_counter()
            logits = session.run(None, {"audio": audio})[0]
            seconds[name] += time.perf_counter() - start
            said[name].append(processor.decode(logits[0].argmax(-1)))
    wer = {name: 100 * jiwer.wer([row["txt"] for row in rows], texts) for name, texts in said.items()}
    for name in BUILDS:
        print(
            f"  {name:<12}{seconds[name]:6.2f} s, {seconds['plain'] / seconds[name]:.2f} x plain, WER {wer[name]:.1f}%"
        )
    goal("float, speed over the plain export's", seconds["plain"] / seconds["float"], at_least=1)
    goal("float, transcripts unlike the plain export's", sum(map(str.__ne__, said["plain"], said["float"])), at_most=0)
    goal("int8, speed over hand-tuned", seconds["hand-tuned"] / seconds["int8"], at_least=1.25)
    goal("int8, points of WER over float", wer["int8"] - wer["float"], at_most=1)


if __name__ == "__main__":
    with scratch() as place:
        for name, flags in {"float": (), "int8": ("--quantize", "int8")}.items():
            print(name, portamento("convert", MODEL, place / name, "--to", "onnx", *flags))
        call(make_peers, place)
        print(call(race, place).output)
        print(portamento("evaluate", place / "float", place / "defaults", "--manifest", MANIFEST).output)
        print(portamento("verify", MODEL, place / "defaults", status=1).output)
