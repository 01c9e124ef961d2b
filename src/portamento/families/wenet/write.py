"""From a Model to today's WeNet layout or to PaddleSpeech's, and what each of them can't express."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from portamento.families.wenet import keys
from portamento.families.wenet.cmvn import cmvn_json
from portamento.families.wenet.config import CMVN, Config, Stack, Tokenizer
from portamento.families.wenet.dataset import dataset_conf, dither_of, gone_since_2021
from portamento.families.wenet.experiment import RECORDED
from portamento.families.wenet.options import part
from portamento.families.wenet.preprocess import written_steps
from portamento.families.wenet.read import recipe, to_canonical
from portamento.families.wenet.tokenizer import FILE_NAMES, PIECES_KEYS, UNSPELLED
from portamento.model import Model
from portamento.model.vocabulary import WORD_START
from portamento.recipes.ledger import Plan
from portamento.tensors import ops
from portamento.tensors.dtypes import DTYPES

CMVN_FILE = "global_cmvn"

_DECODE = {
    "decoding_method": "attention_rescoring",
    "beam_size": 10,
    "ctc_weight": 0.5,
    "decoding_chunk_size": -1,
    "num_decoding_left_chunks": -1,
    "simulate_streaming": False,
}
"""PaddleSpeech's command line reads each of these, with no default."""


@dataclass(frozen=True)
class Beside:
    """What goes into an experiment folder besides the weights."""

    texts: dict[str, str]
    copies: dict[str, Path]
    notes: list[str]


def in_layout(model: Model, layout: str) -> Plan:
    plan = to_canonical(model.checkpoint, model.layout, model.config)
    counters = [name for name in model.config.shapes() if name.endswith("num_batches_tracked")]
    if layout == "paddle":
        plan = plan.without(counters, "Paddle's batch norm keeps no count")
    else:
        for name in (name for name in counters if name not in plan.tensors):
            plan.make(name, ops.constant((), DTYPES["int64"]), "zero: the source keeps no count, and nothing reads it")
    return plan.then(recipe(layout).inverse().apply(plan.tensors))


def _stack(stack: Stack) -> dict[str, Any]:
    return {
        "attention_heads": stack.heads,
        "linear_units": stack.feed_forward,
        "num_blocks": stack.layers,
        "dropout_rate": stack.dropout,
        "positional_dropout_rate": stack.position_dropout,
        "normalize_before": stack.norm_first,
    }


def _network(model: Model) -> dict[str, Any]:
    """The keys that both libraries take."""
    config: Config = model.config
    encoder = _stack(config.encoder) | {
        "output_size": config.width,
        "attention_dropout_rate": config.encoder.attention_dropout,
        "input_layer": config.subsampling,
        "pos_enc_layer_type": config.positions,
        "static_chunk_size": config.static_chunk,
        "use_dynamic_chunk": config.dynamic_chunk,
        "use_dynamic_left_chunk": config.dynamic_left_chunks,
    }
    if config.conformer:
        encoder |= {"macaron_style": config.macaron, "use_cnn_module": bool(config.kernel), "causal": config.causal}
        encoder |= {"cnn_module_kernel": config.kernel or 15, "cnn_module_norm": config.conv_norm}
    # PaddleSpeech's Transformer takes none of these keys. Written only when needed, they make it refuse such a model.
    unusual: dict[str, tuple[Any, Any]] = {
        "conv_norm_eps": (config.conv_eps, 1e-5),
        "activation_type": (config.encoder.activation, None if config.conformer else "relu"),
    }
    unusual["selfattention_layer_type"] = (
        ("rel_" if config.relative else "") + "selfattn",
        None if config.conformer else "selfattn",
    )
    encoder |= {key: value for key, (value, usual) in unusual.items() if value != usual}
    decoder: dict[str, Any] = {}
    if config.decoder:
        decoder = _stack(config.decoder) | {"self_attention_dropout_rate": config.decoder.attention_dropout}
        decoder["src_attention_dropout_rate"] = part(config._settings, "decoder_conf").get(
            "src_attention_dropout_rate", 0.0
        )
        decoder |= {} if config.reverse_layers is None else {"r_num_blocks": config.reverse_layers}
        decoder |= {} if config.decoder.activation == "relu" else {"activation_type": config.decoder.activation}
    loss = {
        "ctc_weight": config.ctc_weight,
        "lsm_weight": config.smoothing,
        "length_normalized_loss": config.normalise_length,
    }
    return {
        "input_dim": config.mels,
        "output_dim": config.units,
        "encoder": "conformer" if config.conformer else "transformer",
        "encoder_conf": encoder,
        "decoder": config.decoder and ("transformer" if config.reverse_layers is None else "bitransformer"),
        "decoder_conf": decoder,
        "model_conf": loss | ({} if config.reverse_layers is None else {"reverse_weight": config.reverse_weight}),
        "ctc_conf": {"ctc_blank_id": config.blank},
        "dataset_conf": dataset_conf(config, model.audio),
    }


def _beside(model: Model, plan: Plan, library: str, settings: dict[str, Any], left_out: list[str]) -> Beside:
    """The config, with all of the source's that it can hold, and the CMVN and the tokenizer's files."""
    config: Config = model.config
    settings = keys.with_the_rest(settings, config._settings, library)
    name = "train.yaml" if library == "wenet" else "config.yaml"
    texts = {name: yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)}
    if config.cmvn:
        texts[CMVN_FILE] = cmvn_json(*(plan.tensors[f"{CMVN}.{key}"].read() for key in ("mean", "istd")))
    files = config._tokenizer.files
    notes = keys.left_out_notes(
        [*keys.left_out(config._settings, settings), *gone_since_2021(config._settings), *left_out]
    )
    notes += [
        f"The tokenizer's {key} is not with the source. Copy that file into the port as {FILE_NAMES[key]}."
        for key, path in files.items()
        if path is None
    ]
    return Beside(texts, {FILE_NAMES[key]: path for key, path in files.items() if path}, notes)


def _tokenizer_conf(tokenizer: Tokenizer) -> dict[str, Any]:
    """The source's, with the names that its files have in the port."""
    absent = {key: None for key in FILE_NAMES if key in tokenizer.settings}
    return dict(tokenizer.settings) | absent | {key: FILE_NAMES[key] for key in tokenizer.files}


def units_table(model: Model) -> str:
    assert model.vocabulary is not None
    return "".join(f"{token} {index}\n" for index, token in enumerate(model.vocabulary.tokens))


def for_wenet(model: Model, plan: Plan) -> Beside:
    config: Config = model.config
    tokenizer = config._tokenizer
    settings = _network(model)
    settings["encoder_conf"]["norm_eps"] = config.encoder.eps
    settings["decoder_conf"] |= {"norm_eps": config.decoder.eps} if config.decoder else {}
    tokens = model.vocabulary.tokens if model.vocabulary else ()
    specials = {"<blank>": config.blank, "<sos>": config.sos, "<eos>": config.eos}
    specials |= {"<unk>": tokens.index("<unk>")} if "<unk>" in tokens else {}
    needed = {"bpe_path": None, "non_lang_syms_path": None, "split_with_space": False}
    settings |= {
        "vocab_size": config.units,
        "model": "asr_model",
        "ctc": "ctc",
        "cmvn": "global_cmvn" if config.cmvn else None,
        "cmvn_conf": {"cmvn_file": CMVN_FILE if config.cmvn else None, "is_json_cmvn": True},
        "tokenizer": tokenizer.kind,
        "tokenizer_conf": needed | _tokenizer_conf(tokenizer),
        RECORDED: {"mask_rule": config.mask_rule},
    }
    settings["tokenizer_conf"] |= {
        "symbol_table_path": "units.txt",
        "special_tokens": part(dict(tokenizer.settings), "special_tokens") | specials,
    }
    augmenting = config._preprocess.augmenting if config._preprocess else ()
    beside = _beside(model, plan, "wenet", settings, [f"preprocess_config's {kind}" for kind in augmenting])
    if tokens:
        beside.texts["units.txt"] = units_table(model)
    elif tokenizer.units:
        beside.copies["units.txt"] = tokenizer.units
    if "<space>" in tokens and model.layout == "paddle":
        beside.notes.append("WeNet prints the unit <space> as it is, where PaddleSpeech prints a space.")
    return beside


def _unit_type(tokenizer: Tokenizer) -> str:
    if tokenizer.kind in PIECES_KEYS:
        return "spm"
    return "word" if tokenizer.connect_symbol == " " else "char"


def _paddle_text_notes(model: Model) -> Iterator[str]:
    tokenizer: Tokenizer = model.config._tokenizer
    tokens = model.vocabulary.tokens if model.vocabulary else ()
    if tokenizer.kind in UNSPELLED:
        yield f"PaddleSpeech has no {tokenizer.kind} tokenizer, and will print this model's units as they are."
    elif tokenizer.connect_symbol not in ("", " "):
        yield f"PaddleSpeech can't join units with {tokenizer.connect_symbol!r}, and will put nothing between them."
    elif _unit_type(tokenizer) != "spm" and any(WORD_START in token for token in tokens):
        yield f"With no sentencepiece model, PaddleSpeech prints {WORD_START} where a word starts."
    if tokens and "<eos>" not in tokens:
        yield (
            "PaddleSpeech's training and test scripts add a unit to a vocabulary that has no <eos>, and the head "
            "would no longer fit. To use them, give the last unit that name."
        )


def for_paddle(model: Model, plan: Plan) -> Beside:
    config: Config = model.config
    tokenizer, fbank = config._tokenizer, model.audio.fbank or {}
    unit_type = _unit_type(tokenizer)
    settings: dict[str, Any] = _network(model) | {
        "cmvn_file": CMVN_FILE if config.cmvn else None,
        "cmvn_file_type": "json",
        "vocab_filepath": "vocab.txt",
        "unit_type": unit_type,
        "spm_model_prefix": FILE_NAMES["bpe_path"].removesuffix(".model") if unit_type == "spm" else "",
        # Its command line and its server take the steps themselves here, and no path.
        "preprocess_config": {"process": written_steps(model.audio, dither_of(config), config._preprocess)},
        "feat_dim": config.mels,
        "window_ms": fbank["frame_length"],
        "stride_ms": fbank["frame_shift"],
        "decode": _DECODE | part(config._settings, "decode"),
        RECORDED: {
            "layer_norm_eps": config.encoder.eps,
            "mask_rule": config.mask_rule,
            "sos": config.sos,
            "eos": config.eos,
            "tokenizer": {"unit_type": unit_type, "class": tokenizer.kind, "settings": _tokenizer_conf(tokenizer)},
        },
    }
    if config.decoder and config.decoder.eps != config.encoder.eps:
        settings["decoder_conf"]["norm_eps"] = config.decoder.eps
    beside = _beside(model, plan, "paddle", settings, [])
    if model.vocabulary:
        beside.texts["vocab.txt"] = "".join(f"{token}\n" for token in model.vocabulary.tokens)
    elif tokenizer.units:
        beside.copies["vocab.txt"] = tokenizer.units
    beside.notes.extend(_paddle_text_notes(model))
    return beside


def as_paddlespeech(config: Config) -> tuple[Config, list[str], list[str]]:
    """What `U2Model` would compute from our files, how that differs, and what it would refuse outright."""
    last, decoder = config.units - 1, config.decoder
    fixed = replace(config, encoder=replace(config.encoder, eps=1e-12), mask_rule="old", sos=last, eos=last, blank=0)
    fixed = replace(fixed, decoder=decoder and replace(decoder, eps=1e-12))
    differs = {
        f"a layer norm epsilon of 1e-12, not {config.encoder.eps:g}": config.encoder.eps != 1e-12,
        "the mask rule of 2021": config.mask_rule != "old",
        f"sos and eos {last}, not {config.sos} and {config.eos}": (config.sos, config.eos) != (last, last),
        f"the blank 0, not {config.blank}": config.blank != 0,
    }
    refuses = {
        "no_pos": config.positions == "no_pos",
        "this pairing of positions and attention": config.relative
        != (config.conformer and config.positions == "rel_pos"),
        "a model with no decoder": decoder is None,
        "this activation": (decoder and decoder.activation != "relu")
        or (not config.conformer and config.encoder.activation != "relu"),
        "these epsilons": config.conv_eps != 1e-5 or (decoder and decoder.eps != config.encoder.eps),
    }
    return fixed, [what for what, found in differs.items() if found], [what for what, found in refuses.items() if found]
