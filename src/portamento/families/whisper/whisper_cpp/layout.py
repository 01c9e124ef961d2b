"""A Whisper model in a ggml file, whoever made it."""

from dataclasses import replace
from typing import Any

import numpy as np

from portamento import extras
from portamento.errors import PortamentoError
from portamento.families.whisper.layout import Layout
from portamento.families.whisper.openai.names import from_openai
from portamento.families.whisper.whisper_cpp.defects import defects, obstacles
from portamento.families.whisper.whisper_cpp.read import read
from portamento.families.whisper.whisper_cpp.stored import COLUMNS, LIBRARY, contents_of
from portamento.formats.ggml.reader import GgmlCheckpoint
from portamento.model import Decoder, Divergence, LoadOptions, Model
from portamento.recipes.ledger import Plan
from portamento.tensors import Checkpoint, Rounded, Tensor, Tensors, ops
from portamento.tensors.dtypes import FLOAT16, FLOAT32


class WhisperCppLayout(Layout):
    name = "whisper-cpp"
    library = LIBRARY

    def recognises(self, checkpoint: Checkpoint) -> bool:
        marks = ("encoder.conv1.weight", "decoder.token_embedding.weight")
        return isinstance(checkpoint, GgmlCheckpoint) and all(name in checkpoint for name in marks)

    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        assert isinstance(checkpoint, GgmlCheckpoint)
        return read(checkpoint, load_options, self.name)

    def narrowed(self, model: Model) -> Model:
        """whisper.cpp's converter rounds every tensor to float16, and then stores some as float32 again."""
        if model.edited:
            return model
        tensors = {
            name: ops.cast(tensor, FLOAT16, name) if _is_widened(tensor) else tensor
            for name, tensor in model.checkpoint.items()
        }
        return replace(model, checkpoint=replace(model.checkpoint, tensors=tensors))

    def canonical(self, model: Model) -> Plan:
        plan = Plan()
        for name, tensor in model.checkpoint.items():
            if name in COLUMNS:
                plan.put((name,), {name: ops.reshape(tensor, (-1,))}, "reshape")
            else:
                plan.put((name,), {name: tensor})
        return plan.then(from_openai(plan.tensors))

    def stand_in_state(self, model: Model) -> Tensors:
        return {
            name: ops.reshape(tensor, tensor.shape[:1]) if name.endswith(".bias") else tensor
            for name, tensor in model.checkpoint.items()
        }

    def runtime(self, model: Model, threads: int) -> Decoder:
        _require_runnable(model)
        from portamento.families.whisper.whisper_cpp.runtime import InWhisperCpp

        return InWhisperCpp(model, threads)

    def native(self, model: Model) -> Any:
        _require_runnable(model)
        from portamento.families.whisper.whisper_cpp.library import python_model

        return python_model(model.checkpoint.path)

    def defects(self, model: Model) -> list[Divergence]:
        return defects(contents_of(model), model.config)


def _is_widened(tensor: Tensor) -> bool:
    if tensor.dtype != FLOAT32 or isinstance(tensor, Rounded):
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        return all(np.array_equal(block, block.astype(FLOAT16)) for block in tensor.blocks())


def _require_runnable(model: Model) -> None:
    path = model.checkpoint.path
    for obstacle in obstacles(contents_of(model), model.config):
        raise PortamentoError(f"whisper.cpp can't run {path}: {obstacle.cause}", *obstacle.evidence, obstacle.fix)
    if model.edited or not model.as_saved:
        raise PortamentoError(
            f"whisper.cpp runs only a file, and these tensors are no longer those of {path}",
            "Write them first, with convert --to whisper-cpp.",
        )
    extras.require("pywhispercpp", "running a whisper.cpp model")
