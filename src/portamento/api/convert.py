"""`convert`: plan, write beside the output, verify, and only then move it into place."""

import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from portamento import progress
from portamento.api import models
from portamento.conversion.gather import gather, open_source
from portamento.sources.probes import listed, probe_of
from portamento.conversion.record import write_record
from portamento.report.files import check_report, write_report
from portamento.sources.source import Place, Source, load_options_of, unknown_architecture
from portamento.conversion.written import check_written
from portamento.errors import PortamentoError, some, suggest
from portamento.families import FAMILIES, LIBRARY, recognise
from portamento.families.family import Family
from portamento.formats import writing
from portamento.formats.checksums import summed
from portamento.formats.staging import check_output, staged
from portamento.measure.sensitivity import Choice
from portamento.model import Model, LoadOptions
from portamento.model.facts import typed_choices
from portamento.model import Divergence
from portamento.verification.verdict import Verdict
from portamento.recipes.ledger import Entry
from portamento.recipes.precision import cast_weights, parse_dtype, uncast_notes
from portamento.recipes.recipe import load_recipe
from portamento.targets import TARGETS
from portamento.targets.target import Bundle, Job, Target


@dataclass
class Conversion(Verdict):
    target: str = ""
    quantisation: Choice | None = None
    output: Path | None = None
    """None if the port failed, and so was not kept."""
    ledger: list[Entry] = field(default_factory=list)


def parse_size(size: int | str | None) -> int | None:
    if size is None:
        return None
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?", str(size).strip().lower())
    nbytes = int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")) if found else 0
    if nbytes < 1:
        raise PortamentoError(f"--shard-size {size} is not a size", "Write it as 500MB, 2GB or 2GiB.")
    return nbytes


def _family_for(source: Source, target: Target, load_options: LoadOptions) -> Family | None:
    family = source.family(load_options, target.families)
    # A class is written only for the library that has it.
    return None if family is LIBRARY and LIBRARY.read(source.checkpoint, load_options).layout != target.name else family


def _suitable(source: Source, load_options: LoadOptions) -> str:
    names = [name for name, target in TARGETS.items() if not target.families or _family_for(source, target, load_options)]
    return f"Targets that suit it: {', '.join(names)}."


def _unsuited(source: Source, target: Target, load_options: LoadOptions) -> PortamentoError:
    advice = [_suitable(source, load_options)]
    if LIBRARY.name in target.families:
        advice.insert(0, f"To write it for a class of {target.name}, give that class's config with --config FILE.")
    if family := recognise(source.checkpoint):
        return PortamentoError(f"--to {target.name} doesn't suit this {family.name} model", *advice)
    if source.family(load_options, [LIBRARY.name]):
        library = LIBRARY.read(source.checkpoint, load_options).layout
        return PortamentoError(f"--to {target.name} doesn't suit this model, whose config is one of {library}", *advice)
    return unknown_architecture(source.checkpoint, *advice)


def _models(source: Source, shaped: Source, target: Target, load_options: LoadOptions) -> tuple[Model | None, Model | None]:
    """The model to write, and the reference to hold it to. `shaped` is `source` after the user's recipe."""
    if not target.families:
        return None, None
    family = _family_for(shaped, target, load_options)
    if family is None:
        raise _unsuited(shaped, target, load_options)
    model = shaped.read(family, load_options)
    untouched = all(source.plan.tensors.get(name) is tensor for name, tensor in shaped.plan.tensors.items())
    if untouched:  # the recipe, if any, only left things out
        return model, model
    # The reference must not come through the recipe, or a wrong recipe would be wrong on both sides.
    with suppress(PortamentoError):
        if source.family(load_options, [family.name]) and _outline(reference := source.read(family, load_options)) == _outline(
            model
        ):
            return model, reference
    return model, None


def _outline(model: Model) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in FAMILIES[model.family].comparable(model).items()}


def _check_flags(target: Target, sharded: bool, quantize: str | None, streamed: bool) -> None:
    if quantize and quantize.lower() != "int8":
        raise PortamentoError(f"--quantize {quantize} is not offered", "Use --quantize int8.")
    for flag, given, ability in (
        ("--shard-size", sharded, "shards"),
        ("--quantize", quantize, "quantises"),
        ("--chunk-size", streamed, "streams"),
    ):
        if given and not getattr(target, ability):
            able = [name for name, other in TARGETS.items() if getattr(other, ability)]
            raise PortamentoError(f"--to {target.name} doesn't take {flag}", f"These do: {', '.join(able)}.")


def convert(
    source: Place | Sequence[Place],
    output: Place,
    to: str,
    *,
    recipe: Place | None = None,
    average: bool = False,
    options: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    shard_size: int | str | None = None,
    chunk_size: int | None = None,
    left_chunks: int | None = None,
    verify: bool = True,
    force: bool = False,
    audio: Place | Sequence[Place] | None = None,
    text: str | Sequence[str] | None = None,
    manifest: Place | None = None,
    inputs: Any = None,
    gradients: bool = False,
    device: str | Sequence[str] | None = None,
    budget: float | None = None,
    report: Place | None = None,
    take: str | None = None,
    config: Place | None = None,
    vocab: Place | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Conversion:
    """Write `source` for the target `to`, and verify it. A port that fails is a result, and nothing is written."""
    load_options, probe = (
        load_options_of(take, config, vocab, settings),
        probe_of(audio, text, inputs, device, gradients, manifest),
    )
    rules, output = load_recipe(Path(recipe)) if recipe else None, Path(output)
    opened = [open_source(given) for given in listed(source)]
    given = [Path(place) for place in (recipe, config, vocab, *probe.files) if place]
    given += [file for one in opened for file in one.files]
    check_output(output, given, force)
    check_report(report, [*given, output])
    gathered = gather(opened, load_options, average)
    target, plan = TARGETS.get(to.strip().lower()), gathered.plan
    if target is None:
        raise PortamentoError(f"--to {to} is not a target", suggest(to, TARGETS), _suitable(gathered, load_options))
    _check_flags(target, shard_size is not None, quantize, chunk_size is not None or left_chunks is not None)
    if rules:
        plan = plan.then(rules.apply(plan.tensors, Path(str(recipe)).name, strict=True))
    if not plan.tensors:
        raise PortamentoError("no tensor is left to write", "Check the recipe's `drop` rules.")
    model, reference = _models(gathered, replace(gathered, plan=plan), target, load_options)
    if reference and reference.front_end:
        probe.clips(reference.front_end)  # unreadable audio should stop us before the long work, not after
        reference = models.with_inferred_config(reference, probe) if verify else reference
    if model and model.layout == "coreml" and not target.graph:
        dtype = dtype or "float32"  # the rounding is done, and half precision would only add to it
    if dtype and not target.graph:
        plan = plan.then(cast_weights(plan.tensors, parse_dtype(dtype)))
    checkpoint = replace(gathered.whole, tensors=plan.tensors)
    if model:
        model = replace(reference or model, layout=model.layout, checkpoint=checkpoint)
    chosen = typed_choices(options or {}, target.options, "--option", f"--to {target.name}")
    job = Job(checkpoint, model, reference, chosen, parse_size(shard_size), parse_dtype(dtype).name if dtype else "")
    job = replace(job, quantize=bool(quantize), budget=budget, chunk_size=chunk_size, left_chunks=left_chunks)
    bundle = target.plan(
        replace(job, clips=lambda: probe.clips(model.audio, model.audio.sample_rate // 4) if model else [])
    )
    for file in bundle.weights:
        writing.check_writable(file.container, file.tensors)

    plan = plan.then(bundle.plan)
    if dtype and not target.graph:
        plan.notes += uncast_notes(plan.tensors, parse_dtype(dtype))
    result = Conversion(target=target.name, ledger=plan.ledger, notes=[*plan.notes, *(model.notes if model else ())])
    result.assumptions = list(model.assumptions if model else ())
    result.notes += [bundle.caveat.text] if bundle.caveat else []
    result.quantisation = choice = bundle.choice
    if choice and not choice.met:
        reachable = f"With {choice.share:.0%} of the {choice.of} in int8, the least cost found is {choice.cost:.2%}."
        fix = f"Accept that with --budget {choice.cost * 1.1:.2g}, or leave --quantize out."
        result.fail(
            "task",
            Divergence("output", "cost over budget", fix, (reachable, f"The budget is {100 * choice.budget:.3g}%.")),
        )
        result.conclude()
        write_report(report, result, result.ledger)
        return result
    with staged(output) as stage:
        _write(bundle, stage.path, result, verify)
        if verify:
            check_written(result, stage.path, bundle, model, reference, probe, budget)
            result.conclude()
        if result.passed is not False:
            if stage.path.is_dir():
                write_record(stage.path, result, opened, rules)
            stage.commit()
            result.output = output
    write_report(report, result, result.ledger)
    return result


def _write(bundle: Bundle, place: Path, result: Conversion, read_back: bool) -> None:
    """Level 1 is the plan, which accounts for every tensor, and this reading back."""
    for file in bundle.weights:
        (place / file.name).parent.mkdir(parents=True, exist_ok=True)
        tensors = {name: summed(tensor) for name, tensor in file.tensors.items()}
        written = writing.write(place / file.name, file.container, tensors, file.shard_bytes)
        if read_back and (wrong := writing.read_back(written, tensors)):
            evidence = f"{some(wrong)} did not read back as written."
            result.fail("weights", Divergence(wrong[0], "damaged in writing", "Check the disk.", (evidence,)))
            return
    if bundle.write:
        place.mkdir()
    for name, text in bundle.texts.items():
        (place / name).write_text(text, encoding="utf-8")
    for name, path in bundle.copies.items():
        shutil.copyfile(path, place / name)
    if bundle.write:
        with progress.task("Building the graphs"):
            result.notes += bundle.write(place)
    elif read_back:
        result.levels.weights = "passed"
