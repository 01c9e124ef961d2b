"""What verifying costs, beside a script that runs both models once and compares their logits."""

import shutil
from functools import partial
from pathlib import Path

from benchmarks.harness import SHARED, Usage, alternate, call, goal, portamento, scratch

MODEL = "facebook/wav2vec2-base-960h"
SECONDS = 20
ROUNDS = 3


def make_speech(path: str, seconds: str) -> None:
    import numpy as np
    import soundfile

    speech = np.concatenate([soundfile.read(file)[0] for file in sorted((SHARED / "speech").glob("*-*-*.flac"))])
    soundfile.write(path, np.resize(speech, int(seconds) * 16_000), 16_000)


def script(source: str, graph: str, audio: str) -> None:
    """The peer."""
    import numpy as np
    import onnxruntime
    import soundfile
    import torch
    from transformers import AutoFeatureExtractor, Wav2Vec2ForCTC

    extractor = AutoFeatureExtractor.from_pretrained(source)
    samples = extractor(soundfile.read(audio)[0], sampling_rate=16_000, return_tensors="np").input_values
    model = Wav2Vec2ForCTC.from_pretrained(source)
    with torch.no_grad():
        wanted = model(torch.from_numpy(samples)).logits.numpy()
    (found,) = onnxruntime.InferenceSession(graph).run(None, {"audio": samples})
    assert np.abs(wanted - found).max() < 0.1


def plant_a_transpose(path: str) -> None:
    import onnx
    from onnx import numpy_helper

    model = onnx.load(path)
    (matrix,) = (one for one in model.graph.initializer if one.name == "encoder.layers.9.attention.out_proj.matrix")
    matrix.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(matrix).T.copy(), matrix.name))
    onnx.save(model, path)


def plant_in_one_frame(path: str) -> None:
    """One channel of one frame, 14 seconds in, gets 1 added. No excerpt has that frame."""
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    model, scope = onnx.load(path), "/encoder/layers.9/feed_forward/output_dense"
    nodes = model.graph.node
    place = max(index for index, node in enumerate(nodes) if node.name.startswith(scope))
    result, nodes[place].output[0] = nodes[place].output[0], "right"
    constants = {"zero": 0, "one": 1, "frame": 700, "column": [-1, 1], "channel": np.eye(768, dtype="f4")[5]}
    model.graph.initializer.extend(numpy_helper.from_array(np.array(v), name) for name, v in constants.items())
    steps = [
        ("Shape", ["right"], "shape", {}),
        ("Gather", ["shape", "one"], "frames", {}),
        ("Range", ["zero", "frames", "one"], "steps", {}),
        ("Equal", ["steps", "frame"], "hit", {}),
        ("Cast", ["hit"], "share", {"to": onnx.TensorProto.FLOAT}),
        ("Reshape", ["share", "column"], "shares", {}),
        ("Mul", ["shares", "channel"], "error", {}),
        ("Add", ["right", "error"], result, {}),
    ]
    for number, (kind, inputs, output, attributes) in enumerate(steps, 1):
        nodes.insert(place + number, helper.make_node(kind, inputs, [output], f"{scope}/{kind}_x", **attributes))
        nodes[place + number].name += str(number)
    del model.metadata_props[:]  # or the weights level would find the edit before any run did
    onnx.save(model, path)
    Path(path).with_name("portamento.json").unlink()


def main(folder: Path) -> None:
    short, long = folder / "short.wav", folder / "long.wav"
    call(make_speech, short, SECONDS)
    call(make_speech, long, 10 * SECONDS)
    portamento("convert", MODEL, folder / "right", "--to", "onnx", "--no-verify")
    for name, plant in (("transposed", plant_a_transpose), ("one frame", plant_in_one_frame)):
        call(plant, shutil.copytree(folder / "right", folder / name) / "model.onnx")

    def verify(port: str, audio: Path = short, culprit: str = "") -> Usage:
        usage = portamento("verify", MODEL, folder / port, "--audio", audio, status=1 if culprit else 0)
        assert not culprit or f"FAILED at wav2vec2.encoder.layers.9.{culprit}:" in usage.output, usage.output
        return usage

    def quantise() -> Usage:
        return portamento("convert", MODEL, folder / "int8", "--to", "onnx", "--quantize", "int8", "--force")

    ways = {
        "script": partial(call, script, MODEL, folder / "right/model.onnx", short),
        "right": partial(verify, "right"),
        "int8": quantise,
    }
    slow_ways = {
        "transposed": partial(verify, "transposed", culprit="attention.out_proj"),
        "one frame": partial(verify, "one frame", culprit="feed_forward.output_dense"),
        "ten times as long": partial(verify, "right", long),
    }
    found = alternate(ways, ROUNDS) | alternate(slow_ways, 1)
    peer, right = found["script"], found["right"]
    goal("time over the script's", right.wall / peer.wall, at_most=2.5)
    goal("memory over the script's", right.peak_mib / peer.peak_mib, at_most=1.25)
    goal("MiB of disk", right.disk_mib, at_most=200)
    for name in ("transposed", "one frame"):
        goal(f"{name}: time over the script's", found[name].wall / peer.wall, at_most=5)
        goal(f"{name}: MiB of disk", found[name].disk_mib, at_most=1024)
    goal("ten times as long: time", found["ten times as long"].wall / right.wall, at_most=10)
    goal("ten times as long: memory", found["ten times as long"].peak_mib / right.peak_mib, at_most=1.5)
    goal("int8: time over the script's", found["int8"].wall / peer.wall, at_most=5)
    goal("int8: memory over the script's", found["int8"].peak_mib / peer.peak_mib, at_most=1.5)


if __name__ == "__main__":
    with scratch() as place:
        main(place)
