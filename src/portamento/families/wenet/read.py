"""From a checkpoint and its experiment folder to a Model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from portamento.families.family import builtin_recipe
from portamento.families.wenet import espnet, options
from portamento.families.wenet.config import CMVN, Config
from portamento.families.wenet.experiment import find_settings, passed_over
from portamento.families.wenet.front_end import front_end_notes, front_end_of
from portamento.families.wenet.keys import unknown_notes
from portamento.families.wenet.network_config import config_of
from portamento.families.wenet.normalising import find_normalising
from portamento.families.wenet.options import section, unsupported
from portamento.families.wenet.preprocess import read_preprocess
from portamento.families.wenet.tokenizer import UNSPELLED, read_tokenizer, read_units, vocabulary_of
from portamento.formats.reads import note_read
from portamento.model import LoadOptions, Model
from portamento.recipes.conform import conform, unplaced
from portamento.recipes.ledger import Plan
from portamento.recipes.recipe import Recipe, Unmatched
from portamento.tensors import Checkpoint, Held

RECIPES = Path(__file__).with_name("recipes")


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
