"""Tell one process's piece of a distributed run from a whole model."""

import re
from typing import Any

from portamento.errors import PortamentoError
from portamento.tensors import Checkpoint

_ZERO_PIECES = re.compile(r"optimizer_state_dict\.(fp32_flat_groups|single_partition_of_fp32_groups)\.\d+")
_FLATTENED = re.compile(r"(.*\.)?(_flat_param|flat_param(_\d+)?)")
_GATHER_ZERO = "Gather it first with the zero_to_fp32.py that DeepSpeed saved beside the run's folders."


def refuse_one_rank(checkpoint: Checkpoint) -> None:
    settings, name = checkpoint.settings, checkpoint.path.name
    deepspeed = "ds_version" in settings or "param_shapes" in settings
    if any(map(_ZERO_PIECES.fullmatch, checkpoint)) or _has_placeholders(checkpoint, deepspeed):
        raise PortamentoError(
            f"{name} is from one rank of a DeepSpeed ZeRO run, and doesn't hold the model's weights", _GATHER_ZERO
        )
    if deepspeed and (_ranks(settings, "mp_world_size") > 1 or "num_experts" in settings):
        raise PortamentoError(
            f"{name} is one piece of a DeepSpeed run, whose layers or experts are spread over several files",
            "Merge them with the code that trained the model, and save one state dict.",
        )
    if (ranks := _ranks(settings.get("args"), "tensor_model_parallel_size", "pipeline_model_parallel_size")) > 1:
        raise PortamentoError(
            f"{name} is one of the {ranks} ranks of a Megatron run, and holds only its share of the weights",
            "Merge them with Megatron's checkpoint converter.",
        )
    if flattened := next(filter(_FLATTENED.fullmatch, checkpoint), None):
        raise PortamentoError(
            f"{name} is from one rank of an FSDP run: {flattened} is its share of many layers, flattened",
            "Save the model again with FSDP's full state dict.",
        )


def _has_placeholders(checkpoint: Checkpoint, deepspeed: bool) -> bool:
    """ZeRO's third stage leaves a tensor of shape (0,) in place of each weight that it has spread."""
    empty = [name for name, tensor in checkpoint.items() if tensor.shape == (0,)]
    if deepspeed:
        shapes = _stated_shapes(checkpoint.settings.get("param_shapes"))
        return any(_lacks_values(name, shapes) for name in empty)
    # A state dict that was saved under ZeRO by other code has no marks. Only small tensors stay whole in it.
    hollow = sum(name.endswith(".weight") for name in empty)
    matrices = sum(name.endswith(".weight") and len(tensor.shape) > 1 for name, tensor in checkpoint.items())
    return hollow > max(matrices, 1)


def _stated_shapes(groups: Any) -> dict[str, Any]:
    listed = groups if isinstance(groups, list) else [groups]
    return {name: shape for group in listed if isinstance(group, dict) for name, shape in group.items()}


def _lacks_values(name: str, shapes: dict[str, Any]) -> bool:
    """A model may have an empty parameter of its own, to tell its device by."""
    stated = shapes.get(name.partition(".")[2])
    return name.endswith(".weight") if stated is None else stated != [0]


def _ranks(settings: Any, *keys: str) -> int:
    ranks = 1
    for key in keys:
        if isinstance(settings, dict) and isinstance(settings.get(key), int):
            ranks *= settings[key]
    return ranks
