"""The real parakeet-ctc-0.6b: to a .nemo and back, to ONNX, and in int8 beside onnxruntime's own recipe.

python -m benchmarks.parakeet [FOLDER [STEP...]] keeps its files in FOLDER, and runs only the steps that are named.
"""

import json
import sys
import time
import warnings
from pathlib import Path

from benchmarks.harness import SHARED, call, goal, portamento, scratch

MODEL = "nvidia/parakeet-ctc-0.6b"
MANIFEST = SHARED / "speech" / "librispeech.list"
BUILDS = ("float", "peer", "int8")


def export_with_torch(folder: str) -> None:
    import torch
    from transformers import ParakeetForCTC

    class AsNemoHasIt(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = ParakeetForCTC.from_pretrained(MODEL, dtype=torch.float32)

        def forward(self, audio_signal: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
            mask = torch.arange(audio_signal.shape[2]) < length[:, None]
            return self.model(audio_signal.transpose(1, 2), mask.long()).logits.log_softmax(-1)

    Path(folder, "plain").mkdir()
    names = {"input_names": ["audio_signal", "length"], "output_names": ["logprobs"]}
    free = {"audio_signal": {0: "batch", 2: "frames"}, "length": {0: "batch"}}
    example = torch.randn(1, 80, 200), torch.tensor([200])
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        path = f"{folder}/plain/model.onnx"
        torch.onnx.export(AsNemoHasIt().eval(), example, path, dynamo=False, dynamic_axes=free, **names)


def quantise_with_onnxruntime(folder: str) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    Path(folder, "peer").mkdir()
    paths = (Path(folder, name, "model.onnx") for name in ("plain", "peer"))
    quantize_dynamic(*paths, ["MatMul"], per_channel=True, weight_type=QuantType.QInt8)


def _clips() -> tuple[list, list[str]]:
    import soundfile

    rows = [json.loads(line) for line in MANIFEST.read_text().splitlines()]
    clips = [soundfile.read(MANIFEST.parent / row["wav"], dtype="float32")[0] for row in rows]
    return clips, [row["txt"].lower() for row in rows]


def transcribe_in_transformers(folder: str) -> None:
    import torch
    from transformers import AutoProcessor, ParakeetForCTC

    model, processor = ParakeetForCTC.from_pretrained(MODEL, dtype=torch.float32), AutoProcessor.from_pretrained(MODEL)
    labels = (model.generate(**processor(clip, sampling_rate=16_000)) for clip in _clips()[0])
    texts = [processor.batch_decode(one, skip_special_tokens=True)[0].strip() for one in labels]
    Path(folder, "texts.json").write_text(json.dumps(texts))


def race(folder: str) -> None:
    import jiwer
    import numpy as np

    from portamento.backends.onnx.runner import open_session
    from portamento.families.parakeet.tokenizer import vocabulary_of
    from portamento.speech.ctc import greedy_text
    from portamento.speech.nemo_mel import NemoMel, nemo_mel

    labels = Path(folder, "float", "vocab.txt").read_text().split()[::2]
    vocabulary = vocabulary_of(labels, len(labels) - 1)
    sessions = {name: open_session(Path(folder, name, "model.onnx"), threads=1) for name in BUILDS}
    clips, texts = _clips()
    seconds = dict.fromkeys(BUILDS, 0.0)
    said = {name: [] for name in BUILDS}
    for clip in clips:
        features = nemo_mel(clip, NemoMel())
        inputs = {"audio_signal": features.T[None].copy(), "length": np.array([len(features)])}
        for name, session in sessions.items():
            start = time.thread_time()
            (scores,) = session.run(None, inputs)
            seconds[name] += time.thread_time() - start
            said[name].append(greedy_text(scores[0].argmax(-1), vocabulary))
    wer = {name: 100 * jiwer.wer(texts, found) for name, found in said.items()}
    size = {name: sum(file.stat().st_size for file in Path(folder, name).glob("model.onnx*")) for name in BUILDS}
    for name in BUILDS:
        print(f"  {name:<8}{size[name] / 1e6:6.0f} MB {seconds[name]:6.1f} CPU s  WER {wer[name]:.2f}%")
    wanted = json.loads(Path(folder, "texts.json").read_text())
    goal("transcripts that are not transformers'", sum(map(str.__ne__, wanted, said["float"])), at_most=0)
    goal("int8, speed over the peer's", seconds["peer"] / seconds["int8"], at_least=1.15)
    goal("int8, size over the peer's", size["int8"] / size["peer"], at_most=1)
    goal("int8, points of WER over float", wer["int8"] - wer["float"], at_most=0.5)


def round_trip(place: Path) -> None:
    print("to .nemo, verified", portamento("convert", MODEL, place / "model.nemo", "--to", "nemo"))
    print(
        "and back", portamento("convert", place / "model.nemo", place / "back", "--to", "transformers", "--no-verify")
    )
    print("with the same bits", portamento("diff", MODEL, place / "back"))


def in_float(place: Path) -> None:
    used = portamento("convert", MODEL, place / "float", "--to", "onnx", "--no-verify")
    print("to ONNX", used)
    goal("its peak in MiB", used.peak_mib, at_most=400)
    print("verified", portamento("verify", MODEL, place / "float", "--require", "task"))


def in_int8(place: Path) -> None:
    print("to int8, verified", portamento("convert", MODEL, place / "int8", "--to", "onnx", "--quantize", "int8"))


def peers(place: Path) -> None:
    for step in (export_with_torch, quantise_with_onnxruntime, transcribe_in_transformers):
        print(step.__name__, call(step, place))


STEPS = {
    "nemo": round_trip,
    "float": in_float,
    "int8": in_int8,
    "peers": peers,
    "race": lambda place: print(call(race, place).output),
}

if __name__ == "__main__":
    with scratch() as temporary:
        for step in sys.argv[2:] or STEPS:
            STEPS[step](Path(sys.argv[1]) if sys.argv[1:] else temporary)
