"""Drive the BPU's graphs as any other streaming model is driven, and write what their compiler needs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from portamento.families.wenet.config import sinusoids
from portamento.families.wenet.onnx_drive import Graphs
from portamento.model import PLAIN, Arrays, CannotRun, Overrides, Streaming, Tap
from portamento.speech.calibration import spread
from portamento.speech.ctc import log_softmax
from portamento.speech.stream import ChunkFeeder, windows
from portamento.tensors import Array

CALIBRATION = "calibration"
SAMPLES = 100


class BpuRunner(Graphs):
    def _frames(self, chunk: Array) -> int:
        return int((chunk.shape[1] - self.shape.right_context - 1) // self.shape.stride + 1)

    def packed(self, inputs: Arrays) -> Arrays:
        """A step's inputs as the graph has them. A short last chunk is padded, and its padding masked."""
        shape, chunk = self.shape, inputs["chunk"]
        assert shape.fixed is not None
        size, cached = shape.fixed[0], inputs["att_cache"].shape[2]
        seen = inputs["att_mask"] & (np.arange(cached + size) < cached + self._frames(chunk))
        packed = {
            "chunk": np.pad(chunk, ((0, 0), (0, shape.window(size) - chunk.shape[1]), (0, 0)))[None],
            "att_cache": inputs["att_cache"].swapaxes(2, 3).reshape(1, shape.layers * shape.heads, -1, cached),
            "cnn_cache": inputs["cnn_cache"].transpose(1, 2, 0, 3),
            "att_mask": np.broadcast_to(seen, (1, shape.heads, size, cached + size)),
        }
        if "pos_emb" in self.graphs["encoder.onnx"].inputs:
            table = sinusoids(shape.width, int(inputs["offset"]) - cached, cached + size) * (
                self.record["positions"] != "no_pos"
            )
            packed["pos_emb"] = table.transpose(0, 2, 1)[:, :, None]
        return {name: np.ascontiguousarray(values, np.float32) for name, values in packed.items()}

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        if "att_mask" not in inputs:
            raise CannotRun("the BPU's graph takes only a stream")
        shape, frames, cached = self.shape, self._frames(inputs["chunk"]), inputs["att_cache"].shape[2]

        def cropped(name: str, values: Array) -> None:
            if tap and "global_cmvn" in name:
                tap(name, values[:, :, : inputs["chunk"].shape[1]])
            elif tap:
                tap(name, values[..., : frames + cached * ("linear_pos" in name)])

        results = self.through("encoder.onnx", self.packed(inputs), tap and cropped, overrides)
        logits = results and self.through("ctc.onnx", {"hidden": results[0]}, tap and cropped, overrides)
        if not logits:
            return {}
        return {
            "ctc_log_probs": log_softmax(logits[0][:, :, 0, :frames].swapaxes(1, 2)),
            "encoder_out": results[0][:, :, 0, :frames].swapaxes(1, 2),
            "att_cache": results[1].reshape(shape.layers, shape.heads, -1, cached).swapaxes(2, 3),
            "cnn_cache": results[2].transpose(2, 0, 1, 3),
        }


def write_calibration(folder: Path, runner: BpuRunner, shape: Streaming, utterances: Iterable[Array]) -> int:
    """One folder an input, of headerless float32 files from real streams, with their real caches."""
    assert shape.fixed is not None
    streams = [list(windows([feats], shape, shape.fixed[0])) for feats in utterances]
    kept, seen, written = set(spread(range(sum(map(len, streams))), SAMPLES)), 0, 0
    for chunks in streams:
        stream = ChunkFeeder(runner, shape, *shape.fixed, primed=True)
        for chunk in chunks:
            arrays = runner.packed(stream.inputs(chunk))
            stream.step(chunk)
            if seen in kept:
                for name, values in (
                    arrays | {"hidden": runner.through("encoder.onnx", arrays, None, PLAIN)[0]}
                ).items():
                    (folder / CALIBRATION / name).mkdir(parents=True, exist_ok=True)
                    values.tofile(folder / CALIBRATION / name / f"{written:04}.bin")
                written += 1
            seen += 1
    return written


def mapper_config(name: str, metadata: dict[str, Any]) -> str:
    """For `hb_mapper makertbin --model-type onnx --config FILE`, run in the same folder."""
    copied = ("input_name", "input_shape", "norm_type", "input_layout_train", "input_layout_rt")
    folders = ";".join(f"{CALIBRATION}/{one}" for one in metadata["input_name"].split(";"))
    settings = {
        "model_parameters": {
            "onnx_model": f"{name}.onnx",
            "march": "bernoulli2",
            "output_model_file_prefix": name,
            "working_dir": f"compiled_{name}",
            "layer_out_dump": False,
        },
        "input_parameters": {key: metadata[key] for key in copied}
        | dict.fromkeys(("input_type_train", "input_type_rt"), metadata["input_type"]),
        "calibration_parameters": {"cal_data_dir": folders, "preprocess_on": False, "calibration_type": "default"},
        "compiler_parameters": {"compile_mode": "latency", "debug": False, "core_num": 1, "optimize_level": "O3"},
    }
    return yaml.safe_dump(settings, sort_keys=False)
