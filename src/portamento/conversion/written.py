"""The second half of `convert`: write, open what was written as anyone would, and hold it to the source."""

import shutil
from dataclasses import replace
from pathlib import Path

from portamento import progress
from portamento.conversion.planning import Planned
from portamento.conversion.result import Conversion
from portamento.errors import some
from portamento.families import FAMILIES
from portamento.formats import writing
from portamento.formats.checksums import summed
from portamento.formats.reading import open_checkpoint
from portamento.model import Arrays, Divergence, LoadOptions, Model
from portamento.room import require_disk
from portamento.sources.artifacts import open_graph
from portamento.targets.target import Bundle
from portamento.tensors.size import gap
from portamento.verification.compare import Options, compare, compare_weights, require_memory_for
from portamento.verification.probe import Probe
from portamento.verification.timing import valid_part
from portamento.verification.verdict import NO_OUTPUTS


def require_room(planned: Planned, output: Path, verify: bool) -> None:
    bundle, reference = planned.bundle, planned.reference
    nbytes = sum(tensor.nbytes for file in bundle.weights for tensor in file.tensors.values())
    if bundle.write:  # a runtime's weights take at least half a byte each
        nbytes += sum(tensor.size for tensor in bundle.plan.tensors.values()) // 2
    require_disk(output, nbytes, "the port", "Free some space, or write it to another disk.")
    if verify and reference and not bundle.unchecked and not (bundle.check and bundle.check[0]):
        require_memory_for(FAMILIES[reference.family].artifact(reference))


def write_bundle(bundle: Bundle, place: Path, result: Conversion, read_back: bool, one_file: bool) -> None:
    """Level 1 is the plan, which accounts for every tensor, and this reading back."""
    for file in bundle.weights:
        (place / file.name).parent.mkdir(parents=True, exist_ok=True)
        tensors = {name: summed(tensor) for name, tensor in file.tensors.items()}
        written = writing.write(place / file.name, file.container, tensors, file.shard_bytes, file.metadata)
        if read_back and (wrong := writing.read_back(written, tensors)):
            evidence = f"{some(wrong)} did not read back as written."
            result.fail("weights", Divergence(wrong[0], "damaged in writing", "Check the disk.", (evidence,)))
            return
    if bundle.write and not one_file:
        place.mkdir(exist_ok=True)
    for name in (*bundle.texts, *bundle.copies):
        (place / name).parent.mkdir(parents=True, exist_ok=True)
    for name, text in bundle.texts.items():
        (place / name).write_text(text, encoding="utf-8")
    for name, data in bundle.binaries.items():
        (place / name).write_bytes(data)
    for name, path in bundle.copies.items():
        with progress.task(f"Copying {name}"):
            shutil.copyfile(path, place / name)
    if bundle.write:
        with progress.task(f"Writing for {result.target}"):
            result.notes += bundle.write(place)
    elif read_back:
        result.levels.weights = "passed"


def check_written(planned: Planned, place: Path, probe: Probe, budget: float | None) -> None:
    bundle, model, result = planned.bundle, planned.model, planned.result
    folder, reference = bundle.check or ("", planned.reference)
    why = bundle.unchecked or ("" if reference else "without the recipe, the source is not a model to compare with")
    if why:
        result.notes.append(f"{NO_OUTPUTS}: {why}" if "." in why else f"{NO_OUTPUTS}: {why}.")
    # Tensors that were written as they are have been read back already. A graph's have not.
    source = reference or model
    if source is None or result.first_divergence or (why and not bundle.write):
        return
    family = FAMILIES[source.family]
    written = open_checkpoint(place / folder)
    port_model = None if written.format == "onnx" else family.read(written, LoadOptions())
    port = family.artifact(port_model) if port_model else open_graph(written, LoadOptions())
    if why:
        result.adopt(compare_weights(family.artifact(source), port))
        return
    result.adopt(compare(family.artifact(source), port, probe, Options(budget=budget, weights_suffice=True)))
    if bundle.caveat and port_model and result.cases:
        moved = _movement(port_model, replace(port_model, config=bundle.caveat.config), probe)
        result.notes[result.notes.index(bundle.caveat.text)] += f" On the probe that moves {moved}."


def _movement(model: Model, other: Model, probe: Probe) -> str:
    """How far another config moves each output, on the real frames of the probe's ordinary cases."""
    loaded = [FAMILIES[model.family].loaded(one, probe.devices[1]) for one in (model, other)]
    largest: dict[str, float] = {}
    alone: dict[str, Arrays] = {}
    for case in (case for case in probe.cases(loaded[0]) if not case.extreme):
        before, after = (one.runner.run(case.inputs) for one in loaded)
        alone[case.name] = before
        for name, values in before.items():
            shapes = [alone[item][name].shape for item in case.items]
            parts = [valid_part(values.shape, shape, n, len(shapes)) for n, shape in enumerate(shapes)]
            for part in parts or [None]:
                moved = gap(values[part or ...], after[name][part or ...]).peak
                largest[name] = max(largest.get(name, 0.0), moved)
    return ", ".join(f"{name} by up to {moved:.2g}" for name, moved in largest.items() if moved) or "nothing"
