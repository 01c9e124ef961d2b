"""The first half of `convert`: settle all that will be written, before any weight is read."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from portamento.conversion.gather import Gathered
from portamento.conversion.parts import account_for_parts, left_out_notes
from portamento.conversion.result import Conversion
from portamento.conversion.targets import Destination, scheme_of
from portamento.errors import PortamentoError
from portamento.families import FAMILIES
from portamento.families.family import Family
from portamento.formats import writing
from portamento.model import LoadOptions, Model
from portamento.model.facts import typed_choices
from portamento.recipes.ledger import Plan
from portamento.recipes.precision import cast_weights, parse_dtype, uncast_notes
from portamento.sources.artifacts import with_inferred_config
from portamento.sources.source import Source
from portamento.speech.audio import Clip
from portamento.targets.target import Bundle, Job
from portamento.verification.probe import Probe


@dataclass(frozen=True)
class Request:
    """How the user wants it written."""

    options: Mapping[str, Any]
    dtype: str | None
    quantize: str | None
    shard_size: int | str | None
    chunk_size: int | None
    left_chunks: int | None
    budget: float | None
    verify: bool
    own_cards: Sequence[Path] = ()
    """The user's, in the output's folder."""


@dataclass(frozen=True)
class Planned:
    bundle: Bundle
    model: Model | None
    """What is written, if it is of a family."""
    reference: Model | None
    """What that is held to."""
    result: Conversion
    """So far."""
    usage: str


def parse_size(size: int | str | None) -> int | None:
    if size is None:
        return None
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?", str(size).strip().lower())
    nbytes = int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")) if found else 0
    if nbytes < 1:
        raise PortamentoError(f"--shard-size {size} is not a size", "Write it as 500MB, 2GB or 2GiB.")
    return nbytes


def _models(source: Source, shaped: Source, family: Family, load_options: LoadOptions) -> tuple[Model, Model | None]:
    """The model to write, and the reference to hold it to. `shaped` is `source` after the user's recipe."""
    model = shaped.read(family, load_options)
    untouched = all(source.plan.tensors.get(name) is tensor for name, tensor in shaped.plan.tensors.items())
    if untouched:  # the recipe, if any, only left things out
        return model, model
    # The reference must not come through the recipe, or a wrong recipe would be wrong on both sides.
    with suppress(PortamentoError):
        if source.family(load_options, [family.name]):
            reference = source.read(family, load_options)
            if _outline(reference) == _outline(model):
                return model, reference
    return model, None


def _outline(model: Model) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in FAMILIES[model.family].comparable(model).items()}


def _folding(model: Model) -> Plan:
    plan = Plan()
    for name, tensor in model.checkpoint.items():
        plan.put((name,), {name: tensor}, model.folded.get(name, ""))
    return plan


def plan_conversion(
    source: Gathered, plan: Plan, destination: Destination, request: Request, load_options: LoadOptions, probe: Probe
) -> Planned:
    """`plan` leads from the source's tensors through the user's recipe."""
    streamed = request.chunk_size is not None or request.left_chunks is not None
    destination.check_flags(request.shard_size is not None, request.quantize, streamed)
    if not plan.tensors:
        raise PortamentoError("no tensor is left to write", "Check the recipe's `drop` rules.")
    shaped = replace(source, plan=plan)
    family, target = destination.exporter_for(shaped, load_options)
    model, reference = _models(source, shaped, family, load_options) if family else (None, None)
    if reference and reference.front_end:
        probe.clips(reference.front_end)  # unreadable audio should stop us before the long work, not after
        reference = with_inferred_config(reference, probe) if request.verify else reference
    if model and model.folded:
        plan = plan.then(_folding(model))
    dtype = request.dtype
    if model and source.whole.format == "coreml" and not target.runtime:
        dtype = dtype or "float32"  # the rounding is done, and half precision would only add to it
    cast = parse_dtype(dtype) if dtype and not target.runtime else None
    if cast is not None:
        plan = plan.then(cast_weights(plan.tensors, cast))
    checkpoint = replace(source.whole, tensors=plan.tensors)
    if model:
        model = replace(reference or model, layout=model.layout, checkpoint=checkpoint)

    def clips() -> list[Clip]:
        return probe.clips(model.audio, model.audio.sample_rate // 4) if model else []

    job = Job(
        checkpoint,
        model,
        reference,
        options=typed_choices(request.options, target.options, "--option", f"--to {target.name}"),
        shard_bytes=parse_size(request.shard_size),
        dtype=parse_dtype(dtype).name if dtype else "",
        quantize=scheme_of(request.quantize, target),
        budget=request.budget,
        chunk_size=request.chunk_size,
        left_chunks=request.left_chunks,
        clips=clips,
    )
    bundle = target.plan(job)
    for file in bundle.weights:
        writing.check_writable(file.container, file.tensors)
    plan = plan.then(bundle.plan)
    result = Conversion(target=target.name, ledger=plan.ledger, notes=list(plan.notes), quantisation=bundle.choice)
    if cast is not None:
        result.notes += uncast_notes(plan.tensors, cast)
    if model:
        result.notes += model.notes
        result.assumptions = list(model.assumptions)
    else:
        result.notes += source.adapter_notes
    if bundle.caveat:
        result.notes.append(bundle.caveat.text)
    result.parts = account_for_parts(
        source.checkpoints, model, target, bundle, plan.ledger, load_options, request.own_cards, source.adapted
    )
    result.notes += left_out_notes(result.parts)
    return Planned(bundle, model, reference, result, bundle.usage or target.usage)
