"""Settle the network's own settings, from config.json and the weights."""

import re
from collections.abc import Mapping
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.whisper.config import EMBEDDING, OUTPUT_LAYER, Config, Stack
from portamento.families.whisper.transformers.generation import generation_use
from portamento.families.whisper.transformers.names import same_values, sizes_in
from portamento.families.whisper.transformers.remarks import Remarks
from portamento.model import LoadOptions
from portamento.model.facts import Facts, typed
from portamento.model.model import Use
from portamento.speech.log_mel import LogMel
from portamento.tensors import Tensors

SETTABLE = {"heads": int, "activation": str, "tied": bool}
"""The keys of --set."""

# What WhisperConfig takes for a key that a file leaves out.
_DEFAULTS = {
    "vocab_size": 51_865,
    "num_mel_bins": 80,
    "d_model": 384,
    "max_source_positions": 1500,
    "max_target_positions": 448,
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 6),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 1536),
}
_HEAD_WIDTH = 64
_READ = (*_DEFAULTS, "activation_function", "tie_word_embeddings", "architectures", "model_type")
# The network computes scale_embedding's factor, and never applies it.
_INERT = re.compile(
    r".*dropout|.*layerdrop|mask_(time|feature)_.*|apply_spec_augment|init_std|(torch_)?dtype|is_encoder_decoder"
    r"|scale_embedding|num_hidden_layers|classifier_proj_size|use_weighted_layer_sum|.*implementation.*"
    r"|gradient_checkpointing|id2label|label2id"
)


def config_use(key: str, value: Any, decodes: bool) -> Use:
    """It `decodes` if there is no generation config, whose keys would otherwise hide the older ones here."""
    if key in _READ:
        return "read"
    if key == "median_filter_width":
        return "inert" if value == 7 else "surrounding"
    if _INERT.fullmatch(key):
        return "inert"
    use = generation_use(key, value)
    return "inert" if use == "surrounding" and not decodes else use


def _sizes(stated: Mapping[str, Any] | None, tensors: Tensors | None, file: str) -> dict[str, int]:
    found = sizes_in(tensors) if tensors is not None else {}
    if stated is None:
        return _DEFAULTS | found
    if tensors is None and (absent := [key for key in _DEFAULTS if key not in stated]):
        raise PortamentoError(f"{file} lacks {absent[0]}", "Give it the model's own config.json.")
    sizes = {key: typed(stated.get(key, default), int, f"{key} in {file}") for key, default in _DEFAULTS.items()}
    for key, size in sizes.items():
        if size != found.get(key, size):
            has = f"has {key} = {size}" if key in stated else f"has no {key}, which makes it {size}"
            raise PortamentoError(
                f"{file} disagrees with the weights: it {has}, and the tensors fit {found[key]}",
                "Is it another model's config? If it is only out of date, mend it.",
            )
        if size < 1:
            raise PortamentoError(f"{key} in {file} can't be {size}", "Mend it.")
    return sizes


def network_config(
    stated: Mapping[str, Any] | None, tensors: Tensors | None, file: str, given: LoadOptions, remarks: Remarks
) -> Config:
    """`stated` is the config, and `tensors` are canonical. Either may be absent."""
    sizes = _sizes(stated, tensors, file)
    recorded = {}
    if stated is not None:
        recorded["heads"] = sizes["encoder_attention_heads"]
        recorded["activation"] = stated.get("activation_function", "gelu")
    facts = Facts(SETTABLE, recorded, given, "whisper")
    width = sizes["d_model"]
    heads = facts.settle("heads", max(width // _HEAD_WIDTH, 1), f"each head of OpenAI's models is {_HEAD_WIDTH} wide")
    stacks = []
    for side, positions in (("encoder", "max_source_positions"), ("decoder", "max_target_positions")):
        key = f"{side}_attention_heads"
        count = sizes[key] if heads == recorded.get("heads") else heads
        if count < 1 or width % count:
            raise PortamentoError(
                f"{key} can't be {count}: the weights are {width} wide", "Give their number with --set heads=N."
            )
        stacks.append(Stack(sizes[f"{side}_layers"], count, sizes[f"{side}_ffn_dim"], sizes[positions]))
    activation = facts.settle("activation", "gelu", "all of OpenAI's models have it")
    tied = _tied(None if stated is None else bool(stated.get("tie_word_embeddings", True)), tensors, file, facts)
    remarks.assumptions += facts.assumptions
    remarks.notes += facts.overridden
    encoder, decoder = stacks
    return Config(width, sizes["vocab_size"], encoder, decoder, LogMel(sizes["num_mel_bins"]), activation, tied)


def _tied(stated: bool | None, tensors: Tensors | None, file: str, facts: Facts) -> bool:
    if tensors is None:
        return stated is not False
    if OUTPUT_LAYER not in tensors:
        if stated is False and not facts.known("tied"):
            raise PortamentoError(
                f"{file} disagrees with the weights: it has tie_word_embeddings = false, and they lack {OUTPUT_LAYER}",
                "transformers would make a random one. If the model is in fact tied, give --set tied=true.",
            )
        return True
    if same_values(tensors[OUTPUT_LAYER], tensors[EMBEDDING]):
        return True
    if not stated:
        return False
    reason = (
        f"{file} ties the output layer, but {OUTPUT_LAYER} differs from the token embedding. transformers 5 then uses "
        "it, and transformers 4 uses the embedding"
    )
    return bool(facts.settle("tied", False, reason))
