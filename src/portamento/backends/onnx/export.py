"""Read an ONNX file or folder back: ours, by the record in its metadata, or anyone's."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from portamento.errors import DamagedFile, PortamentoError
from portamento.families.wav2vec2 import transformers_files
from portamento.formats.reading import read_file
from portamento.model import Arrays, FrontEnd, LoadOptions, Runner, LoadedModel, Streaming, Vocabulary
from portamento.backends.onnx.runner import OnnxRunner
from portamento.speech.vocabularies import from_tokens, read_tokens
from portamento.families.wenet.bpu_drive import BpuRunner
from portamento.backends.onnx.builder import MARK, Graph
from portamento.families.wenet.onnx_drive import RuntimeRunner, SherpaRunner
from portamento.tensors import Checkpoint

VERSION = 1
UNITS = {"onnx": "units.txt", "sherpa-onnx": "tokens.txt", "bpu": "units.txt"}

_QUANTISED = (
    "MatMulInteger",
    "ConvInteger",
    "QuantizeLinear",
    "DynamicQuantizeLinear",
    "MatMulNBits",
    "DynamicQuantizeMatMul",
)


class AudioGraph(OnnxRunner):
    """A graph that takes `audio`, and perhaps `lengths`."""

    def _bind(self, inputs: Arrays) -> Arrays:
        audio = next(iter(inputs.values()))
        given = [audio, inputs.get("lengths", np.full(len(audio), audio.shape[-1]))]
        return super()._bind(dict(zip(self.inputs, given, strict=False)))

    def declines(self, inputs: Arrays) -> str:
        padded = "lengths" in inputs and inputs["lengths"].min() < inputs["audio"].shape[1]
        return "it has no `lengths` input" if padded and len(self.inputs) == 1 else super().declines(inputs)


@dataclass(frozen=True)
class Export:
    files: dict[str, Checkpoint]
    record: dict[str, Any]
    """Empty if the graph isn't ours."""
    load_options: LoadOptions

    @property
    def folder(self) -> Path:
        return next(iter(self.files.values())).path.parent

    def side(self, device: str | None = None, threads: int = 0, files: dict[str, Checkpoint] | None = None) -> LoadedModel:
        """`files` run in place of its own."""
        record, files = self.record, files or self.files
        if record.get("family") == "wenet":
            graphs = {name: OnnxRunner(file, device, threads, by_role=True) for name, file in files.items()}
            drivers: dict[str, Any] = {"onnx": RuntimeRunner, "sherpa-onnx": SherpaRunner, "bpu": BpuRunner}
            return self._wenet_side(drivers[record["target"]](graphs, record))
        (file,) = files.values()
        runner = OnnxRunner(file, device, threads)
        shapes = list(runner.inputs.values())
        if not shapes or len(shapes[0]) != 2 or list(runner.inputs)[1:] not in ([], ["lengths"]):
            return LoadedModel(runner)
        scores = runner.session.get_outputs()[0].shape
        labels = scores[2] if len(scores) == 3 and isinstance(scores[2], int) and record.get("labelled", True) else 0
        stored = transformers_files.read_beside([self.folder], self.load_options, labels, None)
        if self.load_options.vocab and labels and not (stored.vocabulary and self.load_options.gaps_only):
            stored.vocabulary = from_tokens(read_tokens(self.load_options.vocab, labels))
        if "normalize" not in stored.values and not record and not stored.vocabulary:
            return LoadedModel(runner)
        front_end = FrontEnd(stored.values.get("sample_rate", 16_000), bool(stored.values.get("normalize", False)))
        runner = AudioGraph(file, device, threads, by_role=bool(record), session=runner.session)
        sizes = record.get("least_samples", 400), record.get("hop_samples", 320)
        return LoadedModel(runner, front_end, sizes[0], stored.vocabulary, bool(labels), hop_samples=sizes[1])

    def _wenet_side(self, runner: Runner) -> LoadedModel:
        record, path = self.record, self.folder / UNITS[self.record["target"]]
        units = path if path.is_file() and (self.load_options.gaps_only or not self.load_options.vocab) else self.load_options.vocab
        tokens = tuple(read_tokens(units, record["units"])) if units else ()
        streaming = Streaming(**record["streaming"])
        return LoadedModel(
            runner,
            FrontEnd(**record["front_end"]),
            record["least_samples"],
            Vocabulary(tokens, record["blank"], "<space>" if "<space>" in tokens else None) if tokens else None,
            True,
            hop_samples=record["hop_samples"],
            streaming=replace(streaming, fixed=streaming.fixed and (streaming.fixed[0], streaming.fixed[1])),
            rescoring=(record["eos"], record["reverse_weight"]) if "decoder.onnx" in self.files else None,
        )

    @property
    def quantised_elsewhere(self) -> bool:
        """By another tool, so that we can't take the rounding out again."""
        tensors = [
            name
            for file in self.files.values()
            for name, t in file.items()
            if t.dtype.kind in "iu" and t.dtype.itemsize == 1
        ]
        if not any(not name.endswith(".int8") for name in tensors):
            return False
        graphs = (onnx.load(file.path, "protobuf", load_external_data=False).graph for file in self.files.values())
        return any(node.op_type.startswith(("QLinear", *_QUANTISED)) for graph in graphs for node in graph.node)

    def interface_faults(self, name: str, wanted: Graph) -> list[str]:
        """How a file differs from what its consumer expects: opset, IR version, names, shapes and metadata."""
        path, expected = self.files[name].path, wanted.proto()
        try:
            onnx.checker.check_model(path)
        except onnx.checker.ValidationError as error:
            return [f"{name} is not valid ONNX: {str(error).splitlines()[0]}"]
        found = onnx.load(path, "protobuf", load_external_data=False)

        def facts(model: Any) -> dict[str, Any]:
            values = {"inputs": model.graph.input, "outputs": model.graph.output}
            described = {
                key: [onnx.helper.printable_value_info(value) for value in some] for key, some in values.items()
            }
            versions = (
                {} if self.record["lossy"] else {"opset": model.opset_import[0].version, "IR version": model.ir_version}
            )
            return (
                described | versions | {entry.key: entry.value for entry in model.metadata_props if entry.key != MARK}
            )

        have = facts(found)
        return [
            f"{name} has {key} {have.get(key)}, not {value}."
            for key, value in facts(expected).items()
            if have.get(key) != value
        ]


def open_export(checkpoint: Checkpoint, load_options: LoadOptions) -> Export:
    if MARK not in checkpoint.settings:
        return Export({checkpoint.path.name: checkpoint}, {}, load_options)
    try:
        record = json.loads(checkpoint.settings[MARK])
        version, names = record["version"], [Path(name).name for name in record["files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFile(checkpoint.path, "has a damaged record in its metadata") from error
    if version != VERSION:
        raise PortamentoError(f"{checkpoint.path} was exported by a later Portamento", "Upgrade Portamento.")
    if len(names) == 1:
        return Export({names[0]: checkpoint}, record, load_options)
    if missing := [name for name in names if not checkpoint.path.with_name(name).is_file()]:
        raise PortamentoError(f"{missing[0]} is missing from {checkpoint.path.parent}", "Copy the whole folder.")
    return Export({name: read_file(checkpoint.path.with_name(name)) for name in names}, record, load_options)
