"""From a Model to today's WeNet layout or to PaddleSpeech's, and what each of them can't express."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import yaml

from portamento.families.wenet.cmvn import cmvn_json
from portamento.families.wenet.config import CMVN, Config, Stack
from portamento.families.wenet.experiment import RECORDED
from portamento.families.wenet.options import part
from portamento.families.wenet.read import recipe, to_canonical
from portamento.model import Model
from portamento.recipes.ledger import Plan
from portamento.tensors import ops
from portamento.tensors.dtypes import DTYPES

CMVN_FILE, PIECES_FILE = "global_cmvn", "bpe.model"

_TRAINING = (
    "accum_grad",
    "grad_clip",
    "max_epoch",
    "log_interval",
    "optim",
    "optim_conf",
    "scheduler",
    "scheduler_conf",
)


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
        "rel_" * config.relative + "selfattn",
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
    fbank = {key: int(value) if value == int(value) else value for key, value in (model.audio.fbank or {}).items()}
    dataset = part(config._settings, "dataset_conf") if "collate_conf" not in config._settings else {}
    return {
        "input_dim": config.mels,
        "output_dim": config.units,
        "encoder": "conformer" if config.conformer else "transformer",
        "encoder_conf": encoder,
        "decoder": config.decoder and ("transformer" if config.reverse_layers is None else "bitransformer"),
        "decoder_conf": decoder,
        "model_conf": loss | ({} if config.reverse_layers is None else {"reverse_weight": config.reverse_weight}),
        "ctc_conf": {"ctc_blank_id": config.blank},
        "dataset_conf": dataset
        | {
            "fbank_conf": part(dataset, "fbank_conf") | fbank,
            "resample_conf": {"resample_rate": model.audio.sample_rate},
        },
        **{key: config._settings[key] for key in _TRAINING if key in config._settings},
    }


def _texts(model: Model, plan: Plan, name: str, settings: Mapping[str, Any]) -> dict[str, str]:
    texts = {name: yaml.safe_dump(dict(settings), allow_unicode=True, sort_keys=False)}
    if model.config.cmvn:
        texts[CMVN_FILE] = cmvn_json(*(plan.tensors[f"{CMVN}.{key}"].read() for key in ("mean", "istd")))
    return texts


def units_table(model: Model) -> str:
    assert model.vocabulary is not None
    return "".join(f"{token} {index}\n" for index, token in enumerate(model.vocabulary.tokens))


def wenet_texts(model: Model, plan: Plan) -> dict[str, str]:
    config: Config = model.config
    settings = _network(model)
    settings["encoder_conf"]["norm_eps"] = config.encoder.eps
    settings["decoder_conf"] |= {"norm_eps": config.decoder.eps} if config.decoder else {}
    tokens, older = model.vocabulary.tokens if model.vocabulary else (), part(config._settings, "tokenizer_conf")
    specials = {"<blank>": config.blank, "<sos>": config.sos, "<eos>": config.eos}
    specials |= {"<unk>": tokens.index("<unk>")} if "<unk>" in tokens else {}
    settings |= {
        "model": "asr_model",
        "ctc": "ctc",
        "cmvn": "global_cmvn" if config.cmvn else None,
        "cmvn_conf": {"cmvn_file": CMVN_FILE if config.cmvn else None, "is_json_cmvn": True},
        "tokenizer": "bpe" if config._pieces else "char",
        "tokenizer_conf": {
            "symbol_table_path": "units.txt",
            "bpe_path": PIECES_FILE if config._pieces else None,
            "non_lang_syms_path": None,
            "split_with_space": older.get("split_with_space", False),
            "special_tokens": part(older, "special_tokens") | specials,
        },
        RECORDED: {"mask_rule": config.mask_rule},
    }
    return _texts(model, plan, "train.yaml", settings) | ({"units.txt": units_table(model)} if tokens else {})


def paddle_texts(model: Model, plan: Plan) -> dict[str, str]:
    config: Config = model.config
    settings: dict[str, Any] = _network(model) | {
        "cmvn_file": CMVN_FILE if config.cmvn else None,
        "cmvn_file_type": "json",
        "vocab_filepath": "vocab.txt",
        "unit_type": "spm" if config._pieces else "char",
        "spm_model_prefix": PIECES_FILE.removesuffix(".model") if config._pieces else "",
        RECORDED: {
            "layer_norm_eps": config.encoder.eps,
            "mask_rule": config.mask_rule,
            "sos": config.sos,
            "eos": config.eos,
        },
    }
    if config.decoder and config.decoder.eps != config.encoder.eps:
        settings["decoder_conf"]["norm_eps"] = config.decoder.eps
    texts = _texts(model, plan, "config.yaml", settings)
    return texts | (
        {"vocab.txt": "".join(f"{token}\n" for token in model.vocabulary.tokens)} if model.vocabulary else {}
    )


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
