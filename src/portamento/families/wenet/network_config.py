"""Settle the network's own settings, from train.yaml, the tensors and the release of WeNet that wrote them."""

from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from portamento.errors import PortamentoError
from portamento.families.wenet.config import CMVN, Config, MaskRule, Stack
from portamento.families.wenet.experiment import RECORDED, Era, era_of
from portamento.families.wenet.front_end import stated_mels
from portamento.families.wenet.options import CtcOptions, DecoderOptions, EncoderOptions, Loss, part, section
from portamento.families.wenet.preprocess import Preprocess
from portamento.model import LoadOptions
from portamento.model.facts import Facts, typed
from portamento.tensors import Checkpoint, Tensors

SETTINGS: dict[str, Any] = {
    "layer_norm_eps": PositiveFloat,
    "mask_rule": MaskRule,
    "sos": NonNegativeInt,
    "eos": NonNegativeInt,
}
"""The keys of --set."""


def config_of(
    settings: dict[str, Any],
    checkpoint: Checkpoint,
    tensors: Tensors,
    layout: str,
    load_options: LoadOptions,
    preprocess: Preprocess | None = None,
) -> tuple[Config, Facts]:
    encoder = section(EncoderOptions, settings["encoder_conf"], "encoder_conf")
    decoder = section(DecoderOptions, settings.get("decoder_conf"), "decoder_conf")
    loss = section(Loss, settings.get("model_conf"), "model_conf")
    era = era_of(settings, checkpoint, layout)
    facts = _facts(settings, encoder, load_options)
    eps = facts.settle("layer_norm_eps", era.eps, f"as in {era.name}")
    # Today's WeNet has a key for each stack's epsilon. One that is left out is 1e-5, whatever the other is.
    decoder_eps = eps if facts.overridden else decoder.norm_eps or (1e-5 if encoder.norm_eps else eps)
    mask_rule_since = "WeNet 2 since 2.2" if era.name == "WeNet 2" else era.name
    conformer = settings.get("encoder", "transformer" if era.name == "PaddleSpeech" else "conformer") == "conformer"
    head = tensors.get("ctc.ctc_lo.bias")
    units = _size(settings, "output_dim", head.size if head else 1)
    both_ways = _decodes_both_ways(settings, tensors)
    config = Config(
        mels=_size(settings, "input_dim", stated_mels(settings, preprocess)),
        units=units,
        width=encoder.output_size,
        encoder=_encoder_stack(encoder, conformer, eps),
        conformer=conformer,
        subsampling=encoder.input_layer,
        positions=encoder.pos_enc_layer_type or ("rel_pos" if conformer else "abs_pos"),
        relative=_attends_relatively(encoder, conformer, era, tensors),
        macaron=conformer and encoder.macaron_style,
        kernel=encoder.cnn_module_kernel if conformer and encoder.use_cnn_module else 0,
        causal=encoder.causal,
        conv_norm=encoder.cnn_module_norm,
        conv_eps=encoder.conv_norm_eps,
        mask_rule=facts.settle("mask_rule", era.mask_rule, f"as in {mask_rule_since}"),
        cmvn=f"{CMVN}.mean" in tensors or f"{CMVN}.istd" in tensors,
        static_chunk=encoder.static_chunk_size,
        dynamic_chunk=encoder.use_dynamic_chunk,
        dynamic_left_chunks=encoder.use_dynamic_left_chunk,
        decoder=_decoder_stack(decoder, decoder_eps) if settings.get("decoder", True) else None,
        reverse_layers=decoder.r_num_blocks if both_ways else None,
        sos=facts.settle("sos", units - 1, "the last unit, where the config names none"),
        eos=facts.settle("eos", units - 1, "the last unit, where the config names none"),
        blank=section(CtcOptions, settings.get("ctc_conf"), "ctc_conf").ctc_blank_id,
        ctc_weight=loss.ctc_weight,
        smoothing=loss.lsm_weight,
        reverse_weight=loss.reverse_weight if both_ways else 0.0,
        normalise_length=loss.length_normalized_loss,
        _settings=settings,
        _preprocess=preprocess,
    )
    if fault := _contradiction(config):
        raise PortamentoError(fault, "Check the config, and --set.")
    return config, facts


def _facts(settings: dict[str, Any], encoder: EncoderOptions, load_options: LoadOptions) -> Facts:
    specials = part(settings, "tokenizer_conf", "special_tokens")
    keys = {"layer_norm_eps": encoder.norm_eps, "sos": specials.get("<sos>"), "eos": specials.get("<eos>")}
    stated = {key: value for key, value in keys.items() if value is not None}
    return Facts(SETTINGS, part(settings, RECORDED) | stated, load_options, "WeNet")


def _size(settings: dict[str, Any], key: str, fallback: int) -> int:
    return int(typed(settings.get(key) or fallback, PositiveInt, key))


def _attends_relatively(encoder: EncoderOptions, conformer: bool, era: Era, tensors: Tensors) -> bool:
    """Before WeNet 3 the attention's class was chosen by several rules in turn, so the tensors decide."""
    if era.name != "WeNet 3":
        return any(name.endswith("linear_pos.weight") for name in tensors)
    if encoder.selfattention_layer_type:
        return encoder.selfattention_layer_type == "rel_selfattn"
    return conformer


def _decodes_both_ways(settings: dict[str, Any], tensors: Tensors) -> bool:
    if "decoder" in settings:
        return bool(settings["decoder"] == "bitransformer")
    return any("left_decoder" in name for name in tensors)


def _encoder_stack(given: EncoderOptions, conformer: bool, eps: float) -> Stack:
    activation = given.activation_type or ("swish" if conformer else "relu")
    sizes = given.num_blocks, given.attention_heads, given.linear_units
    dropouts = given.dropout_rate, given.positional_dropout_rate, given.attention_dropout_rate
    return Stack(*sizes, activation, given.normalize_before, eps, *dropouts)


def _decoder_stack(given: DecoderOptions, eps: float) -> Stack:
    sizes = given.num_blocks, given.attention_heads, given.linear_units
    dropouts = given.dropout_rate, given.positional_dropout_rate, given.self_attention_dropout_rate
    return Stack(*sizes, given.activation_type, given.normalize_before, eps, *dropouts)


def _contradiction(config: Config) -> str | None:
    if any(stack and config.width % stack.heads for stack in (config.encoder, config.decoder)):
        return "attention_heads doesn't divide output_size"
    if max(config.sos, config.eos, config.blank) >= config.units:
        return f"sos, eos and the blank must be below output_dim, {config.units}"
    if config.kernel and not config.causal and config.kernel % 2 == 0:
        return "a conv module that isn't causal needs an odd cnn_module_kernel"
    if config.subsampled(config.mels) < 1:
        return f"an input_dim of {config.mels} is too small for {config.subsampling}"
    if not config.encoder.layers:
        return "the encoder has no layers"
    return None
