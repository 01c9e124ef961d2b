"""The sections of `train.yaml`, with WeNet's defaults. An option that isn't here is refused, never ignored."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from portamento.errors import PortamentoError, suggest
from portamento.families.wenet.config import Activation

Share = Annotated[float, Field(ge=0, le=1)]
Depth = Annotated[int, Field(ge=0, le=1000)]
Hertz = Annotated[int, Field(ge=1000, le=384_000)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class _Stack(_Section):
    attention_heads: PositiveInt = 4
    linear_units: PositiveInt = 2048
    num_blocks: Depth = 6
    dropout_rate: Share = 0.1
    positional_dropout_rate: Share = 0.1
    normalize_before: bool = True
    norm_eps: PositiveFloat | None = None
    # These change memory or speed, and no result.
    gradient_checkpointing: bool = False
    use_sdpa: bool = False
    max_len: int = 5000
    n_expert: int = 8
    n_expert_activated: int = 2
    # These are taken only at their defaults.
    concat_after: Literal[False] = False
    query_bias: Literal[True] = True
    key_bias: Literal[True] = True
    value_bias: Literal[True] = True
    mlp_bias: Literal[True] = True
    mlp_type: Literal["position_wise_feed_forward"] = "position_wise_feed_forward"
    layer_norm_type: Literal["layer_norm"] = "layer_norm"
    n_kv_head: None = None
    head_dim: None = None


class EncoderOptions(_Stack):
    output_size: Annotated[int, Field(gt=0, multiple_of=2)] = 256
    attention_dropout_rate: Share = 0.0
    input_layer: Literal["conv2d", "conv2d6", "conv2d8"] = "conv2d"
    pos_enc_layer_type: Literal["rel_pos", "abs_pos", "no_pos"] | None = None
    selfattention_layer_type: Literal["rel_selfattn", "selfattn"] | None = None
    activation_type: Activation | None = None
    static_chunk_size: int = 0
    use_dynamic_chunk: bool = False
    use_dynamic_left_chunk: bool = False
    macaron_style: bool = True
    use_cnn_module: bool = True
    cnn_module_kernel: PositiveInt = 15
    cnn_module_norm: Literal["batch_norm", "layer_norm"] = "batch_norm"
    causal: bool = False
    conv_norm_eps: PositiveFloat = 1e-5
    positionwise_conv_kernel_size: int = 1  # WeNet takes it and never uses it
    conv_bias: Literal[True] = True
    conv_inner_factor: Literal[2] = 2
    final_norm: Literal[True] = True


class DecoderOptions(_Stack):
    r_num_blocks: Depth = 0
    self_attention_dropout_rate: Share = 0.0
    src_attention_dropout_rate: Share = 0.0
    activation_type: Activation = "relu"
    input_layer: Literal["embed"] = "embed"
    use_output_layer: Literal[True] = True
    src_attention: Literal[True] = True
    src_query_bias: Literal[True] = True
    src_key_bias: Literal[True] = True
    src_value_bias: Literal[True] = True
    tie_word_embedding: Literal[False] = False


class Loss(_Section):
    ctc_weight: Share = 0.5
    lsm_weight: Share = 0.0
    reverse_weight: Share = 0.0
    length_normalized_loss: bool = False
    ignore_id: Literal[-1] = -1
    apply_non_blank_embedding: Literal[False] = False
    lfmmi_dir: Literal["", None] = None
    init_type: str | None = None
    ctc_dropout_rate: Literal[0] = 0
    ctc_grad_norm_type: None = None


class CtcOptions(_Section):
    ctc_blank_id: NonNegativeInt = 0


class Fbank(_Section):
    num_mel_bins: PositiveInt = 23
    frame_length: Annotated[float, Field(ge=2, le=1000)] = 25
    frame_shift: Annotated[float, Field(ge=1, le=1000)] = 10
    dither: float = 0.0
    window_type: Literal["povey"] = "povey"


class Resample(_Section):
    resample_rate: Hertz = 16_000


class PaddleFbank(_Section):
    type: str
    fs: Hertz = 16_000
    n_mels: PositiveInt = 80
    n_shift: PositiveFloat = 160  # samples
    win_length: PositiveFloat = 400
    dither: float = 0.1
    energy_floor: float = 0.0  # of an energy that these features don't have


class PaddleCmvn(_Section):
    type: str
    cmvn_path: str | dict[str, Any]
    """A file, or the statistics themselves."""
    norm_means: bool = True
    norm_vars: bool = True
    std_floor: PositiveFloat = 1e-20


Section = TypeVar("Section", bound=_Section)


def unsupported(what: str) -> PortamentoError:
    return PortamentoError(
        f"this model uses {what}, which Portamento's WeNet family doesn't implement",
        "Its tensors can still be moved as they are, with --to safetensors.",
    )


def section(kind: type[Section], values: Any, name: str) -> Section:
    try:
        return kind.model_validate(values or {})
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, (name, *fault["loc"][:1])))
        if fault["type"] in ("extra_forbidden", "literal_error", "none_required"):
            rotary = " (rotary positions)" if "rope" in str(fault["input"]) else ""
            refusal = unsupported(f"{key}: {fault['input']}{rotary}")
            hint = suggest(str(fault["loc"][0]), kind.model_fields) if fault["type"] == "extra_forbidden" else ""
            raise PortamentoError(refusal.problem, hint, *refusal.advice) from error
        if fault["type"] == "missing":
            raise PortamentoError(f"{key} is missing", "Add it to the config.") from error
        raise PortamentoError(f"{key} can't be {fault['input']!r}", f"{fault['msg']}.") from error


def part(settings: Any, *path: str) -> dict[str, Any]:
    """A nested mapping of the YAML; empty if it isn't there."""
    for key in path:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}
