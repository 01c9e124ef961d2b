"""NeMo's graphs in a consumer's folder, ours or anyone's, as something to run and verify."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from portamento.backends.onnx.artifact import OnnxArtifact
from portamento.backends.onnx.export import GraphFiles
from portamento.backends.onnx.graph_set import GraphSet
from portamento.backends.onnx.interface import ANY, Interface, floats, integers, interface_faults
from portamento.backends.onnx.wiring import Declared
from portamento.families.parakeet import driving, own_features
from portamento.families.parakeet.config import FAMILY, LSTM, Config
from portamento.families.parakeet.layouts import split_like
from portamento.families.parakeet.onnx.account import ParakeetAudit
from portamento.families.parakeet.onnx.consumers import SHERPA, AsLoaded, as_loaded
from portamento.families.parakeet.onnx.drive import GraphsRunner
from portamento.model import Account, Artifact, Canonical, Divergence, Expected, LoadedModel, Setting
from portamento.tensors import Held, Tensors

_OPSET = 17


def _interface(file: str, config: Config) -> Interface:
    """As NeMo's own export has it."""
    audio = {"audio_signal": floats(ANY, config.features.mels, ANY), "length": integers(ANY)}
    encoded = floats(ANY, config.encoder.width, ANY)
    if config.rules is None:
        return Interface(_OPSET, audio, {"logprobs": floats(ANY, ANY, config.pieces + 1)})
    if file.startswith("encoder"):
        return Interface(_OPSET, audio, {"outputs": encoded, "encoded_lengths": integers(ANY)})
    layers, width = config.rules.state_shape
    state, counts, predicted = floats(layers, ANY, width), Declared("int32", (ANY,)), floats(ANY, width, ANY)
    logits = {"outputs": floats(ANY, ANY, ANY, config.rules.labels + len(config.rules.durations))}
    if file.startswith("joiner"):
        return Interface(_OPSET, {"encoder_outputs": encoded, "decoder_outputs": predicted}, logits)
    takes = {"targets": Declared("int32", (ANY, ANY)), "target_length": counts}
    takes |= {"input_states_1": state, "input_states_2": state}
    gives = {"prednet_lengths": counts, "output_states_1": state, "output_states_2": state}
    if file.startswith("decoder_joint"):
        return Interface(_OPSET, {"encoder_outputs": encoded} | takes, logits | gives)
    return Interface(_OPSET, takes, {"outputs": predicted} | gives)


class ParakeetGraphs(GraphSet):
    def __init__(self, export: GraphFiles, target: str, table: Path | None) -> None:
        super().__init__(export)
        self._target = target
        self._table = table
        self.heads = ("ctc",) if len(export.files) == 1 else ("transducer",)
        self.notes = tuple(self._loaded.notes)

    @cached_property
    def _loaded(self) -> AsLoaded:
        wirings = {file: self.wiring(file) for file in self.export.files}
        return as_loaded(self._target, self.export, wirings, self._table)

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        found = self._loaded
        runner = GraphsRunner(self.runners(device, threads))
        is_ctc = found.rules is None
        loaded = driving.loaded_model(
            runner, found.features, found.factor, found.vocabulary, found.rules, is_ctc, found.own_limit
        )
        own = own_features.of_sherpa(found.features, not is_ctc) if self._target == SHERPA else None
        return replace(loaded, own_features=own)

    def settings(self) -> Mapping[str, Setting]:
        found = self._loaded
        settings = driving.decoding_settings(found.factor, found.rules)
        return settings | {driving.FACTOR: replace(settings[driving.FACTOR], presumed=not found.factor_is_stated)}

    def defects(self) -> Sequence[Divergence]:
        return self._loaded.defects

    def alone(self, inputs: Collection[str]) -> Artifact:
        is_anyones = not self.export.record and len(self.export.files) == 1
        return OnnxArtifact(self.export.first) if is_anyones else self

    def _second_biases(self) -> Tensors:
        """The LSTM's biases for its state, as torch would hold them."""
        found: Tensors = {}
        for name, tensor in self.weights().items():
            if (layer := re.fullmatch(rf".*/{LSTM}\.(\d+)\.B", name)) and tensor.size % 8 == 0:
                into, out, forget, cell = tensor.read().reshape(8, -1)[4:]
                found[f"{LSTM}.lstm.bias_hh_l{layer[1]}"] = Held(np.concatenate([into, forget, cell, out]))
        return found

    def account(self, source: Canonical) -> Account | None:
        if source.family != FAMILY or source.config.heads != self.heads or not self.as_exported:
            return None
        tensors = split_like(source.tensors, self._second_biases())
        expected: list[Expected] = []
        left_out: list[str] = []
        faults: list[Divergence] = []
        for file in self.export.files:
            audit = self.audit(file, tensors)
            ParakeetAudit(audit, source.config).file()
            expected += audit.expected
            left_out += audit.left_out
            faults += audit.faults + interface_faults(file, audit.wiring, _interface(file, source.config))
        return Account(expected, left_out, faults)
