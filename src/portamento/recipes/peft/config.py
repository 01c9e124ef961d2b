"""adapter_config.json: every setting is followed, known to change no result, or refused by name."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from portamento.errors import PortamentoError
from portamento.formats.text import read_settings

CONFIG = "adapter_config.json"
MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload() where that works, and give the merged model."

_Alpha = Annotated[float, Field(allow_inf_nan=False)]
_Rank = Annotated[int, Field(gt=0, lt=2**31)]

# These steer training, or show in the saved tensors themselves.
_INERT = {
    *("inference_mode", "peft_version", "revision", "runtime_config", "megatron_core", "merge_weights"),
    *("lora_dropout", "bias", "lora_bias", "qalora_group_size", "modules_to_tie", "target_modules_to_tie"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("target_r", "tinit", "tfinal", "deltaT", "beta1", "beta2", "orth_reg_weight", "total_step"),
}
_NOT_MERGED = {
    "layer_replication": "repeats the base's layers",
    "target_parameters": "adapts bare parameters, such as those of experts",
    "alora_invocation_tokens": "is an aLoRA, which acts only after certain tokens",
    "use_qalora": "is a QALoRA, which pools its inputs",
    "use_bdlora": "has block-diagonal factors",
    "arrow_config": "routes each token among several adapters",
    "megatron_config": "is split over Megatron's ranks",
}
_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
"""The other values of init_lora_weights move a part of each base weight into the adapter."""


class AdapterConfig(BaseModel, frozen=True):
    """Under PEFT's names. It writes every one, so the two that set the scale are not given defaults."""

    peft_type: str
    r: _Rank
    lora_alpha: _Alpha
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, _Alpha] = {}
    init_r: _Rank | None = None
    """AdaLoRA's rank before pruning, by which it goes on dividing."""
    fan_in_fan_out: bool = False
    target_modules: str | list[str] = []
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True
    base_model_name_or_path: str = ""
    task_type: str = ""
    auto_mapping: dict[str, Any] = {}

    def saves(self, name: str) -> bool:
        """Whether this module or tensor is inside one of `modules_to_save`."""
        return any(f".{module}." in f".{name}." for module in self.modules_to_save)


def read_config(path: Path) -> AdapterConfig:
    stated = {key: value for key, value in read_settings(path).items() if value is not None}
    kind = stated.get("peft_type")
    if kind is None:
        raise PortamentoError(f"{path} has no peft_type", "Give the config that PEFT saved with the adapter.")
    if kind not in ("LORA", "ADALORA"):
        raise PortamentoError(
            f"{path} has peft_type {kind}, and only LoRA, rsLoRA, DoRA and AdaLoRA are merged", MERGE_WITH_PEFT
        )
    for key, value in stated.items():
        if value and key in _NOT_MERGED:
            raise PortamentoError(f"{path} has {key}: the adapter {_NOT_MERGED[key]}", MERGE_WITH_PEFT)
        if value and key not in _INERT and key not in AdapterConfig.model_fields:
            raise PortamentoError(
                f"{path} has {key}, which is not followed here and may change what the adapter computes",
                MERGE_WITH_PEFT,
                "If you know that it changes nothing at inference, remove it from the file.",
            )
    if kind == "ADALORA":
        # Its rank pattern tells which ranks were pruned, and the saved factors lack those already.
        stated = {key: value for key, value in stated.items() if key not in ("rank_pattern", "alpha_pattern")}
        stated["r"] = stated.get("init_r")
    try:
        return AdapterConfig.model_validate(stated)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        problem = f"has no {name}" if fault["type"] == "missing" else f"has a bad {name} ({fault['msg'].lower()})"
        raise PortamentoError(f"{path} {problem}", "Give the config that PEFT saved with the adapter.") from error


def refuse_moved_base(config: AdapterConfig, path: Path) -> None:
    if str(config.init_lora_weights).lower() not in _KEEP_THE_BASE:
        raise PortamentoError(
            f"{path} has init_lora_weights {config.init_lora_weights}, which changed the base before training",
            "Save it as a plain LoRA with PEFT's path_initial_model_for_weight_conversion, or merge it with PEFT.",
            "If the base that you gave is the changed one, set init_lora_weights to true.",
        )
