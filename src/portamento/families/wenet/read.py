"""From a checkpoint and its experiment folder to a Model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from portamento.errors import PortamentoError
from portamento.families.family import builtin_recipe
from portamento.families.wenet import espnet, options
from portamento.families.wenet.config import CMVN, Config, MaskRule, Stack
from portamento.families.wenet.experiment import RECORDED, era_of, find_settings, passed_over
from portamento.families.wenet.front_end import front_end_notes, front_end_of, stated_mels
from portamento.families.wenet.keys import unknown_notes
from portamento.families.wenet.normalising import find_normalising
from portamento.families.wenet.options import part, section, unsupported
from portamento.families.wenet.preprocess import Preprocess, read_preprocess
from portamento.families.wenet.tokenizer import UNSPELLED, read_tokenizer, read_units, vocabulary_of
from portamento.formats.reads import note_read
from portamento.model import LoadOptions, Model
from portamento.model.facts import Facts, typed
from portamento.recipes.conform import conform, unplaced
from portamento.recipes.ledger import Plan
from portamento.recipes.recipe import Recipe, Unmatched
from portamento.tensors import Checkpoint, Held, Tensors

RECIPES = Path(__file__).with_name("recipes")
SETTINGS: dict[str, Any] = {
    "layer_norm_eps": PositiveFloat,
    "mask_rule": MaskRule,
    "sos": NonNegativeInt,
    "eos": NonNegativeInt,
}


def recipe(layout: str) -> Recipe:
    return builtin_recipe(RECIPES / f"{layout}.yaml", {})


def to_canonical(checkpoint: Checkpoint, layout: str, config: Config | None = None) -> Plan:
    try:
        plan = recipe(layout).apply(checkpoint, f"the {layout} recipe")
    except Unmatched as error:
        raise unplaced(error.names, checkpoint.path, "a WeNet model") from error
    if config and config._cmvn:
        names = (f"{CMVN}.mean", f"{CMVN}.istd")
        if names[0] in plan.tensors:
            plan = plan.without(names, "the CMVN of preprocess_config takes its place, or is folded into it")
        for name, values in zip(names, config._cmvn, strict=True):
            plan.make(name, Held(values), "from the CMVN file")
    return plan


def _refuse_other_models(settings: dict[str, Any], checkpoint: Checkpoint) -> None:
    if "joint" in settings or "joint_conf" in settings or any(name.startswith("joint.") for name in checkpoint):
        raise unsupported("a transducer")
    allowed = {
        "model": ("asr_model",),
        "encoder": ("conformer", "transformer"),
        "decoder": ("transformer", "bitransformer", None),
        "ctc": ("ctc",),
        "cmvn": ("global_cmvn", None),
    }
    for key, known in allowed.items():
        if settings.get(key, known[0]) not in known:
            paraformer = any(word in str(settings[key]) for word in ("sanm", "paraformer"))
            raise unsupported(f"{key}: {settings[key]}{' (Paraformer)' if paraformer else ''}")
    if "predictor" in settings or "context_module" in settings:
        raise unsupported(
            "a predictor, as transducers and Paraformer have" if "predictor" in settings else "context biasing"
        )


def _size(settings: dict[str, Any], key: str, fallback: int) -> int:
    return int(typed(settings.get(key) or fallback, PositiveInt, key))


def config_of(
    settings: dict[str, Any],
    checkpoint: Checkpoint,
    tensors: Tensors,
    layout: str,
    load_options: LoadOptions,
    preprocess: Preprocess | None = None,
) -> tuple[Config, Facts]:
    encoder = section(options.EncoderOptions, settings["encoder_conf"], "encoder_conf")
    decoder = section(options.DecoderOptions, settings.get("decoder_conf"), "decoder_conf")
    loss = section(options.Loss, settings.get("model_conf"), "model_conf")
    era, specials = era_of(settings, checkpoint, layout), part(settings, "tokenizer_conf", "special_tokens")
    recorded = {"layer_norm_eps": encoder.norm_eps, "sos": specials.get("<sos>"), "eos": specials.get("<eos>")}
    facts = Facts(
        SETTINGS, part(settings, RECORDED) | {k: v for k, v in recorded.items() if v is not None}, load_options, "WeNet"
    )
    eps = facts.settle("layer_norm_eps", era.eps, f"as in {era.name}")
    # Today's WeNet has a key for each stack's epsilon. One that is left out is 1e-5, whatever the other is.
    decoder_eps = eps if facts.overridden else decoder.norm_eps or (1e-5 if encoder.norm_eps else eps)
    conformer = settings.get("encoder", "transformer" if era.name == "PaddleSpeech" else "conformer") == "conformer"
    head = tensors.get("ctc.ctc_lo.bias")
    units = _size(settings, "output_dim", head.size if head else 1)
    # Before WeNet 3 the attention's class was chosen by several rules in turn, so the tensors decide.
    relative = any(name.endswith("linear_pos.weight") for name in tensors)
    if era.name == "WeNet 3":
        relative = (encoder.selfattention_layer_type or ("rel_selfattn" if conformer else "selfattn")) == "rel_selfattn"
    both_ways = (
        settings.get("decoder", "bitransformer" if any("left_decoder" in n for n in tensors) else "") == "bitransformer"
    )

    def stack(given: Any, activation: Any, eps: float, attention_dropout: float) -> Stack:
        dropouts = given.dropout_rate, given.positional_dropout_rate, attention_dropout
        return Stack(
            given.num_blocks,
            given.attention_heads,
            given.linear_units,
            activation,
            given.normalize_before,
            eps,
            *dropouts,
        )

    config = Config(
        mels=_size(settings, "input_dim", stated_mels(settings, preprocess)),
        units=units,
        width=encoder.output_size,
        encoder=stack(
            encoder, encoder.activation_type or ("swish" if conformer else "relu"), eps, encoder.attention_dropout_rate
        ),
        conformer=conformer,
        subsampling=encoder.input_layer,
        positions=encoder.pos_enc_layer_type or ("rel_pos" if conformer else "abs_pos"),
        relative=relative,
        macaron=conformer and encoder.macaron_style,
        kernel=encoder.cnn_module_kernel if conformer and encoder.use_cnn_module else 0,
        causal=encoder.causal,
        conv_norm=encoder.cnn_module_norm,
        conv_eps=encoder.conv_norm_eps,
        mask_rule=facts.settle(
            "mask_rule", era.mask_rule, f"as in {era.name}" + (" since 2.2" if era.name == "WeNet 2" else "")
        ),
        cmvn=f"{CMVN}.mean" in tensors or f"{CMVN}.istd" in tensors,
        static_chunk=encoder.static_chunk_size,
        dynamic_chunk=encoder.use_dynamic_chunk,
        dynamic_left_chunks=encoder.use_dynamic_left_chunk,
        decoder=stack(decoder, decoder.activation_type, decoder_eps, decoder.self_attention_dropout_rate)
        if settings.get("decoder", True)
        else None,
        reverse_layers=decoder.r_num_blocks if both_ways else None,
        sos=facts.settle("sos", units - 1, "the last unit, where the config names none"),
        eos=facts.settle("eos", units - 1, "the last unit, where the config names none"),
        blank=section(options.CtcOptions, settings.get("ctc_conf"), "ctc_conf").ctc_blank_id,
        ctc_weight=loss.ctc_weight,
        smoothing=loss.lsm_weight,
        reverse_weight=loss.reverse_weight if both_ways else 0.0,
        normalise_length=loss.length_normalized_loss,
        _settings=settings,
        _preprocess=preprocess,
    )
    faults = {
        "attention_heads doesn't divide output_size": any(
            s and config.width % s.heads for s in (config.encoder, config.decoder)
        ),
        f"sos, eos and the blank must be below output_dim, {units}": max(config.sos, config.eos, config.blank) >= units,
        "a conv module that isn't causal needs an odd cnn_module_kernel": config.kernel
        and not config.causal
        and config.kernel % 2 == 0,
        f"an input_dim of {config.mels} is too small for {config.subsampling}": config.subsampled(config.mels) < 1,
        "the encoder has no layers": not config.encoder.layers,
    }
    if fault := next((fault for fault, found in faults.items() if found), None):
        raise PortamentoError(fault, "Check the config, and --set.")
    return config, facts


def _blame(config: Config, name: str) -> str:
    """The settings that a tensor's presence and shape come from."""
    attention = "rel_selfattn" if config.relative else "selfattn"
    stack, where = (config.decoder, "decoder_conf") if name.startswith("decoder") else (config.encoder, "encoder_conf")
    marks = {
        ("ctc_lo", "output_layer", "embed.0"): f"output_dim: {config.units}",
        (
            "pos_bias",
            "linear_pos",
        ): f"attention_heads: {config.encoder.heads}, selfattention_layer_type: {attention}",
        ("depthwise",): f"cnn_module_kernel: {config.kernel}",
        ("conv_module.norm.",): f"cnn_module_norm: {config.conv_norm}",
        ("w_1", "w_2"): f"{where}.linear_units: {stack and stack.feed_forward}",
        ("encoder.embed", "cmvn"): f"input_dim: {config.mels}, input_layer: {config.subsampling}",
    }
    found = [text for words, text in marks.items() if any(word in name for word in words)]
    found += [f"output_size: {config.width}", f"{where}.num_blocks: {stack and stack.layers}"]
    return f"The config has {', '.join(found)}."


def read(checkpoint: Checkpoint, layout: str, load_options: LoadOptions) -> Model:
    if layout == espnet.LAYOUT:
        raise espnet.refusal(checkpoint)
    settings, path = find_settings(checkpoint, load_options)
    if espnet.is_espnet_config(settings):
        raise espnet.refusal(checkpoint)
    _refuse_other_models(settings, checkpoint)
    for key, kind in (("encoder_conf", options.EncoderOptions), ("decoder_conf", options.DecoderOptions)):
        section(kind, settings.get(key), key)  # an unsupported option explains odd tensors better than they do
    folders = [path.parent, checkpoint.path.parent]
    preprocess = read_preprocess(settings, folders)
    tensors = to_canonical(checkpoint, layout).tensors
    config, facts = config_of(settings, checkpoint, tensors, layout, load_options, preprocess)
    shapes = config.shapes()
    counters = [name for name in shapes if name.endswith("num_batches_tracked")]
    conform(tensors, shapes, checkpoint.path, "the model", counters, blame=lambda name: _blame(config, name))

    front_end = front_end_of(settings, preprocess, config.mels)
    normalising = find_normalising(settings, preprocess.cmvn if preprocess else None, tensors, config.mels, folders)
    tokenizer = read_tokenizer(settings, layout, folders)
    spelled = tokenizer.kind not in UNSPELLED or load_options.vocab
    tokens, units = read_units(settings, tokenizer, config.units, load_options) if spelled else ((), None)
    vocabulary = vocabulary_of(tokens, config.blank, tokenizer.connect_symbol) if tokens else None
    files = (path, preprocess.path if preprocess else None, *normalising.files, units)
    named_files = tuple(filter(None, (*tokenizer.files.values(), tokenizer.units)))
    note_read(named_files)
    config = replace(
        config,
        cmvn=config.cmvn or normalising.statistics is not None,
        _cmvn=normalising.statistics,
        _tokenizer=tokenizer,
    )

    notes = [*facts.overridden, *normalising.notes, *front_end_notes(settings, preprocess, front_end)]
    if units == tokenizer.units:
        notes += passed_over(units, "units.txt", folders)
    if not spelled:
        notes.append(
            f"Portamento can't write the text of WeNet's {tokenizer.kind} tokenizer, so it gives no transcripts."
        )
    notes += unknown_notes(settings, path)
    return Model(
        "wenet",
        layout,
        checkpoint,
        config,
        front_end,
        vocabulary,
        tuple(facts.assumptions),
        tuple(notes),
        files=tuple(dict.fromkeys(filter(None, files))),
        named_files=named_files,
    )
