"""From a checkpoint to a Model: derive the config, write down what is assumed, and check every tensor."""

import re
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveFloat, PositiveInt

from portamento.errors import PortamentoError
from portamento.families.wav2vec2 import (
    coreml_files,
    fairseq_files,
    tokenizer_files,
    torchaudio_files,
    transformers_files,
)
from portamento.families.wav2vec2.blank_weight import Mode, with_blank_weight
from portamento.families.wav2vec2.config import MASK_EMBEDDING, Activation, Architecture, Config, Head
from portamento.families.wav2vec2.derive import derive
from portamento.families.wav2vec2.keys import unknown_notes
from portamento.families.wav2vec2.labels import likely_labels
from portamento.families.wav2vec2.layouts import Naming
from portamento.families.wav2vec2.paths import module_paths
from portamento.families.wav2vec2.stored import StoredSettings, unsupported
from portamento.model import Assumption, FrontEnd, LoadOptions, Model, Vocabulary
from portamento.model.facts import Facts, typed
from portamento.model.vocabulary import TextStyle
from portamento.recipes.adapters import refuse_lora
from portamento.recipes.conform import conform, unplaced
from portamento.recipes.ledger import Plan
from portamento.recipes.recipe import Unmatched
from portamento.speech.vocabularies import from_tokens, names_a_blank, read_tokens
from portamento.tensors import Checkpoint, Computed, ops
from portamento.tensors.dtypes import is_float

SETTINGS: dict[str, Any] = {
    "heads": PositiveInt,
    "norm_first": bool,
    "normalize": bool,
    "strides": tuple[PositiveInt, ...],
    "sample_rate": Annotated[int, Field(ge=1000, le=384_000)],
    "layer_norm_eps": PositiveFloat,
    "architecture": Architecture,
    "activation": Activation,
    "conv_activation": Activation,
    "max_distance": PositiveInt,
    "blank": NonNegativeInt,
    "blank_weight": FiniteFloat,
}
_RELEASED_HEADS = {768: 12, 1024: 16, 1280: 16, 1920: 16}
_REFUSED = {
    r".*adapter_layer.*": "MMS language adapters",
    r"(\w+\.)?adapter\..*": "a convolutional adapter",
    r"projector\..*|tdnn\..*": "a sequence classification or speaker head",
    r"layer_weights": "a weighted sum of layers",
    r".*conv_module.*": "Conformer layers",
    r".*(pos_conv\.[1-9]\.0|pos_conv_embed\.layers)\..*": "a stack of positional convs, as data2vec has",
}
_FILES = {"fairseq": fairseq_files, "torchaudio": torchaudio_files}


def has_other_parts(checkpoint: Checkpoint) -> bool:
    return any(map(re.compile("|".join(_REFUSED)).fullmatch, checkpoint))


def to_canonical(checkpoint: Checkpoint, naming: Naming) -> Plan:
    if naming.layout == "coreml":
        return coreml_files.to_canonical(checkpoint)
    refuse_lora(checkpoint, checkpoint.path)
    inner = Plan()
    for name, tensor in checkpoint.items():
        for pattern, what in _REFUSED.items():
            if re.fullmatch(pattern, name.removeprefix(naming.outer)):
                raise unsupported(f"{what} ({name})", by_its_class=naming.layout == "transformers")
        inner.put((name,), {name.removeprefix(naming.outer): tensor})
    if strays := [name for name in checkpoint if not name.startswith(naming.outer)]:
        raise unplaced(strays, checkpoint.path, "a wav2vec2 model", f"The model is under --take {naming.outer[:-1]}")
    try:
        plan = inner.then(naming.recipe().apply(inner.tensors, f"the {naming.layout} recipe"))
    except Unmatched as error:
        raise unplaced(error.names, checkpoint.path, f"a {naming.layout} wav2vec2 model") from error
    norm = plan.tensors.get("feature_projection.layer_norm.weight")
    if naming.layout == "fairseq" and norm and not any("post_extract_proj" in name for name in checkpoint):
        width, why = norm.size, "fairseq has no projection between equal widths, so it is the identity"
        if width == derive(plan.tensors)["width"]:
            identity = Computed((width, width), norm.dtype, lambda: np.eye(width, dtype=norm.dtype))
            plan.make("feature_projection.projection.weight", identity, why)
            plan.make("feature_projection.projection.bias", ops.constant((width,), norm.dtype), why)
    return plan


def read(checkpoint: Checkpoint, naming: Naming, load_options: LoadOptions) -> Model:
    plan = to_canonical(checkpoint, naming)
    sizes = derive(plan.tensors)
    files = coreml_files if naming.layout == "coreml" else _FILES.get(naming.layout, transformers_files)
    stored: StoredSettings = files.read(checkpoint, load_options, sizes["labels"])
    facts = Facts(SETTINGS, stored.values, load_options, "wav2vec2")
    if naming.layout in _FILES or "hubert" not in (
        naming.base[:-1],
        stored.values.get("architecture", "hubert"),
    ):
        sizes["projection_norm"] = True
    # Where the files state a size it has the last word, and the tensors are checked against it.
    stated = {key: _like(stored, key, sizes[key]) for key in sizes if key in stored.values}
    config = _settle(sizes | stated, naming, stored, facts, len(checkpoint))
    disputed = [
        f"The config says {stored.spelled[key]} is {stated[key]}, and the tensors have {sizes[key]}."
        for key in stated
        if stated[key] != sizes[key]
    ]
    _check_tensors(checkpoint, plan, config, naming, " ".join(disputed))
    layer_norm = config.extractor_norm == "layer"
    front_end = FrontEnd(
        facts.settle("sample_rate", 16_000, "every released model's"),
        facts.settle("normalize", layer_norm, f"usual with a {config.extractor_norm}-norm extractor"),
        1e-5 if naming.layout in _FILES else 1e-7,
    )
    vocabulary = _vocabulary(config, naming, stored, facts, load_options)
    if _is_own(vocabulary, stored):
        config = replace(config, _tokenizer_folder=stored.tokenizer_folder)
    blank_weight = facts.known("blank_weight")
    notes = facts.overridden + stored.notes + unknown_notes(stored.stated)
    if naming.outer:
        notes.append(f"Removed the prefix {naming.outer} from every name.")
    notes += coreml_files.losses(checkpoint) if naming.layout == "coreml" else []
    own_config = transformers_files.config_path(checkpoint, load_options) == checkpoint.path.with_name("config.json")
    model = Model(
        "wav2vec2",
        naming.layout,
        checkpoint,
        config,
        front_end,
        vocabulary,
        tuple(facts.assumptions),
        tuple(notes),
        as_saved=own_config and "architecture" in stored.values and not facts.overridden and not naming.outer,
        files=tuple(stored.files),
        stated=tuple(stored.stated),
    )
    if not blank_weight or not config.head:
        return model
    if naming.layout != "fairseq":
        if load_options.gaps_only:
            return model
        raise PortamentoError("--set blank_weight is for a fairseq checkpoint", "Leave it out.")
    mode = typed(stored.values.get("blank_mode", "add"), Mode, "the stored blank_mode")
    (weight,), (bias,) = plan.origin("head.weight"), plan.origin("head.bias")
    return with_blank_weight(model, weight, bias, blank_weight, mode)


def _is_own(vocabulary: Vocabulary | None, stored: StoredSettings) -> bool:
    """Whether the source's tokenizer files, by themselves, give this vocabulary."""
    if vocabulary is None or stored.vocabulary is None or stored.tokenizer is None:
        return vocabulary is None
    pad = tokenizer_files.special_token(stored.tokenizer, "pad_token")
    return vocabulary.tokens == stored.vocabulary.tokens and vocabulary.tokens[vocabulary.blank] == pad


def _like(stored: StoredSettings, key: str, derived: Any) -> Any:
    kinds = {int: PositiveInt, tuple: tuple[PositiveInt, ...]}
    return typed(stored.values[key], kinds.get(type(derived), type(derived)), f"the stored {stored.spelled[key]}")


def _settle(sizes: dict[str, Any], naming: Naming, stored: StoredSettings, facts: Facts, tensors: int) -> Config:
    width, wavlm, convs = sizes["width"], "buckets" in sizes, len(sizes["kernels"])
    architecture: Any = facts.known("architecture") or (
        "wavlm" if wavlm else "hubert" if naming.base == "hubert." else "wav2vec2"
    )
    if wavlm != (architecture == "wavlm"):
        has = "has" if wavlm else "lacks"
        raise PortamentoError(
            f"the model is said to be {architecture}, but it {has} WavLM's position tensors",
            "Check its config.",
        )
    if wavlm:
        sizes["heads"] = facts.known("heads") or sizes["heads"]
        sizes["max_distance"] = facts.settle("max_distance", 800, "every released WavLM's")
    elif width in _RELEASED_HEADS:
        sizes["heads"] = facts.settle("heads", _RELEASED_HEADS[width], f"as in released models of width {width}")
    else:
        wide = next(heads for heads in range(max(width // 64, 1), 0, -1) if width % heads == 0)
        sizes["heads"] = facts.settle("heads", wide, "heads are usually 64 wide")
    norm = sizes["extractor_norm"]
    head: Head = "frames" if naming.head == "classifier" or stored.values.get("head") == "frames" else "ctc"
    config = Config(
        architecture=architecture,
        norm_first=facts.settle("norm_first", norm == "layer", f"usual with a {norm}-norm extractor"),
        strides=facts.settle("strides", (5, *[2] * (convs - 1)), "every released model's"),
        layer_norm_eps=facts.settle("layer_norm_eps", 1e-5, "transformers' default"),
        activation=facts.known("activation") or "gelu",
        conv_activation=facts.known("conv_activation") or "gelu",
        head=head if sizes["labels"] else None,
        carried=stored.carried,
        _preprocessor=stored.preprocessor,
        _tokenizer=stored.tokenizer,
        **sizes,
    )
    faults = {
        f"{config.heads} heads don't divide the width, {width}": width % config.heads,
        f"{len(config.strides)} strides and {len(config.conv_widths)} widths don't fit {convs} convs": not (
            len(config.strides) == len(config.conv_widths) == convs
        ),
        f"the extractor's norm is {norm}, not group or layer": norm not in ("group", "layer"),
        f"{config.layers} layers are stated, more than the checkpoint has tensors": config.layers > tensors,
        f"max_distance is too small for {config.buckets} buckets": wavlm
        and not 0 < config.buckets // 4 < config.max_distance,
    }
    if fault := next((fault for fault, found in faults.items() if found), None):
        raise PortamentoError(fault, "Check --set and the model's config.")
    if naming.layout == "torchaudio" and (beyond := torchaudio_files.limits(config)):
        raise PortamentoError(f"a torchaudio model can't have {beyond[0]}", "Leave that --set out.")
    return config


def _check_tensors(checkpoint: Checkpoint, plan: Plan, config: Config, naming: Naming, disputed: str) -> None:
    paths = module_paths(naming, config)

    def spell(name: str) -> str:
        module, _, leaf = name.rpartition(".")
        if naming.layout == "flax" and leaf == "weight":
            leaf = "scale" if module.endswith("norm") else "kernel"
        return ", ".join(plan.origin(name)) or f"{naming.outer}{paths.get(module, module)}.{leaf}"

    conform(
        plan.tensors,
        config.shapes(),
        checkpoint.path,
        "the model",
        [MASK_EMBEDDING],
        spell,
        lambda _: disputed,
    )
    for name, tensor in plan.tensors.items():
        if not is_float(tensor.dtype) or tensor.dtype.itemsize < 2:
            raise unsupported(f"quantised weights ({spell(name)} is {tensor.dtype})")


def _blank_among_given(vocabulary: Vocabulary, loss_blank: int, facts: Facts) -> int:
    """Many configs have a pad_token_id that nobody set, so a label's name counts for more."""
    if loss_blank == vocabulary.blank or not names_a_blank(vocabulary.tokens):
        return loss_blank
    reason = f"by the names of the labels in --vocab, though the config's pad_token_id is {loss_blank}"
    return int(facts.settle("blank", vocabulary.blank, reason))


def _vocabulary(
    config: Config, naming: Naming, stored: StoredSettings, facts: Facts, load_options: LoadOptions
) -> Vocabulary | None:
    vocabulary, own = stored.vocabulary, stored.vocabulary is not None and load_options.gaps_only
    likely = likely_labels(config.labels, config.extractor_norm)
    if load_options.vocab and not own:
        if not config.head:
            raise PortamentoError("--vocab was given, but the model has no head", "Leave --vocab out.")
        vocabulary = from_tokens(read_tokens(load_options.vocab, config.labels))
        stored.files.append(load_options.vocab)
        if naming.layout == "fairseq":
            vocabulary = replace(vocabulary, blank=0)
        elif config.head == "ctc" and stored.loss_blank in range(config.labels):
            vocabulary = replace(vocabulary, blank=_blank_among_given(vocabulary, stored.loss_blank, facts))
    elif vocabulary is None and naming.layout in _FILES and config.head == "ctc" and likely:
        vocabulary = from_tokens(likely[1])
        reason = f"the head has {config.labels} outputs"
        facts.assumptions.append(Assumption("vocabulary", likely[0], reason, "--vocab FILE"))
    if vocabulary and stored.values.get("spaced"):
        vocabulary = replace(vocabulary, style=TextStyle(spaced=True))
    if vocabulary and not own and (blank := facts.known("blank")) is not None:
        vocabulary = replace(vocabulary, blank=blank, conflict="")
    if vocabulary and not 0 <= vocabulary.blank < len(vocabulary.tokens) == config.labels:
        raise PortamentoError(
            f"{len(vocabulary.tokens)} labels with the blank at {vocabulary.blank} don't fit a head of {config.labels}",
            "Check --set blank, or give the labels with --vocab FILE.",
        )
    return vocabulary
