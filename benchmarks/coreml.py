"""Core ML: the export beside coremltools', the interpreter beside PyTorch, and a WavLM-large at full size."""

import json
import statistics
import time
from pathlib import Path

from benchmarks.harness import SHARED, alternate, call, goal, portamento, scratch

MODEL = "facebook/wav2vec2-base-960h"
INT8 = ("--to", "coreml", "--quantize", "int8", "--force")
ALL = ("--option", "quantize_all=true")
PUBLISHED_BYTES = 317_480_832  # the weights of a WavLM-large that coremltools quantised


def by_coremltools(path: str) -> None:
    import logging

    from transformers import Wav2Vec2ForCTC

    from testbed.programs import traced

    logging.disable()
    traced(
        Wav2Vec2ForCTC.from_pretrained(MODEL, attn_implementation="eager"), path, (16_000, 320_000, 64_000), int8=2048
    )


def race(path: str) -> None:
    import torch
    from transformers import Wav2Vec2ForCTC

    from portamento import load_model
    from portamento.speech.audio import read_audio

    ours, theirs = load_model(path), Wav2Vec2ForCTC.from_pretrained(MODEL).requires_grad_(False)
    speech = read_audio(SHARED / "speech" / "jfk.flac", 16_000)

    def seconds(run, audio) -> float:
        times = []
        for _ in range(6):
            start = time.perf_counter()
            run(audio)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    for samples in (64_000, speech.size):
        audio = speech[None, :samples]
        a, b = (
            seconds(lambda x: ours.predict({"audio": x}), audio),
            seconds(lambda x: theirs(torch.from_numpy(x)), audio),
        )
        goal(f"{samples:,} samples, the interpreter's {a:.2f} s over PyTorch's {b:.2f} s", a / b, at_most=1.5)


def make_wavlm(folder: str) -> None:
    import torch
    from transformers import WavLMConfig, WavLMForCTC

    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    model = WavLMForCTC(WavLMConfig(vocab_size=46, feat_extract_norm="layer", do_stable_layer_norm=True, **sizes))
    for tensor in model.state_dict().values():
        tensor += 0.1 * torch.randn(tensor.shape) if tensor.squeeze().ndim == 1 else 0
    model.save_pretrained(folder)


def load_in_coremltools(path: str) -> None:
    import coremltools as ct
    from coremltools.converters.mil.frontend.milproto.load import load

    model = ct.models.MLModel(path, skip_model_load=True)
    program = load(model.get_spec(), model.get_spec().specificationVersion, model.weights_dir)
    print(len(program.find_ops(op_type="constexpr_blockwise_shift_scale")), end="")


def main(place: Path) -> None:
    ways = {
        "trace, convert and quantise": lambda: call(by_coremltools, place / "theirs.mlpackage"),
        "portamento convert --no-verify": lambda: portamento(
            "convert", MODEL, place / "all.mlpackage", *INT8, *ALL, "--no-verify"
        ),
    }
    theirs, ours = alternate(ways, 3).values()
    goal("export, wall time over coremltools'", ours.wall / theirs.wall, at_most=0.6)
    print(call(race, place / "all.mlpackage").output, end="")
    print("int8 by measurement, verified", portamento("convert", MODEL, place / "int8.mlpackage", *INT8))
    builds = (MODEL, place / "int8.mlpackage", place / "all.mlpackage")
    found = json.loads(
        portamento("evaluate", *builds, "--manifest", SHARED / "speech" / "librispeech.list", "--json").output
    )["models"]
    for row in found:
        print(f"  {Path(row['model']).name:<24}WER {row['wer']:.2%}, {row['bytes'] / 1e6:.0f} MB")
    goal("int8, points of WER over float", 100 * (found[1]["wer"] - found[0]["wer"]), at_most=1)

    call(make_wavlm, place / "wavlm")
    done = portamento("convert", place / "wavlm", place / "wavlm.mlpackage", *INT8, *ALL, "--json")
    print("WavLM-large, verified on", "; ".join(json.loads(done.output)["cases"]), done)
    print("  coremltools finds", call(load_in_coremltools, place / "wavlm.mlpackage").output, "int8 weights")
    size = next((place / "wavlm.mlpackage").rglob("weight.bin")).stat().st_size
    goal(
        f"its {size:,} bytes of weights, percent off the published", abs(100 * size / PUBLISHED_BYTES - 100), at_most=2
    )


if __name__ == "__main__":
    with scratch() as folder:
        main(folder)
