"""float16 and int8 for any `.tflite` file, with each layer's precision chosen by what it costs."""

import zipfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from portamento.backends.export import Lowered, Lowering
from portamento.backends.litert import editing
from portamento.backends.litert.artifact import LiteRtArtifact, signature_for
from portamento.backends.litert.graph import LiteProgram, LiteSignature, read_program
from portamento.backends.litert.narrowing import FLOAT16, INT8, INT8_WEIGHTS, LiteWeight, narrow, weights_of
from portamento.errors import PortamentoError, some
from portamento.formats.scratch import Scratch
from portamento.formats.tflite import reader
from portamento.measure.outputs import Outputs, damage_of_outputs
from portamento.measure.sensitivity import Choice, Damage, Scheme, choose

# Each one's share of float32's size. Float arithmetic counts as somewhat more, so that int8's is kept where it can be.
_SCHEMES = {
    INT8: (Scheme(INT8, 0.25), Scheme(INT8_WEIGHTS, 0.4), Scheme("float32", 1.0)),
    FLOAT16: (Scheme(FLOAT16, 0.5), Scheme("float32", 1.0)),
}
_HARMLESS = 0.25  # of the budget


def _graphs_run(program: LiteProgram, signature: LiteSignature) -> set[int]:
    found, waiting = set(), [signature.graph]
    while waiting:
        number = waiting.pop()
        if number not in found:
            found.add(number)
            waiting += [called for node in program.graphs[number].nodes for called in node.calls]
    return found


def _layers(lowering: Lowering, checkpoint: reader.TfliteCheckpoint, graphs: set[int]) -> dict[str, list[LiteWeight]]:
    """The weights that these graphs read, under the names that `inspect` gives them."""
    model, layers = editing.load(lowering.source), defaultdict(list)
    for weight in weights_of(model):
        use = next((use for use in weight.uses if use.graph in graphs), None)
        if use and weight.suits(lowering.scheme):
            tensor = model.subgraphs[use.graph].operators[use.operator].inputs[use.position]
            layers[checkpoint.names[use.graph, int(tensor)].removesuffix(".weight")].append(weight)
    if not layers:
        raise PortamentoError(
            f"the graph has no float32 conv, product or table that {lowering.scheme} would make smaller",
            "Give the model in float32, or leave its precision as it is.",
        )
    return layers


def _write(lowering: Lowering, layers: Mapping[str, list[LiteWeight]], schemes: Mapping[str, str], path: Path) -> None:
    model = editing.load(lowering.source)
    narrow(model, {weight: one for name, one in schemes.items() if one != "float32" for weight in layers[name]})
    editing.save(model, path)


def _outputs(path: Path, lowering: Lowering) -> Outputs:
    runner = LiteRtArtifact.of(reader.read(path), lowering.feeds[0]).load().runner
    return [list(runner.run(feed).values()) for feed in lowering.feeds]


def _choice(lowering: Lowering, layers: Mapping[str, list[LiteWeight]], trial: Path) -> Choice | None:
    """None if every layer can be in float16, as is usual."""
    schemes = _SCHEMES[lowering.scheme]
    measure, budget = damage_of_outputs(_outputs(lowering.source, lowering), lowering.task, lowering.budget)

    def damage(levels: Mapping[str, int]) -> Damage:
        trial.unlink(missing_ok=True)  # the last one may still be mapped
        _write(lowering, layers, {name: schemes[level].name for name, level in levels.items()}, trial)
        return measure(_outputs(trial, lowering))

    if lowering.scheme == FLOAT16:
        whole = damage(dict.fromkeys(layers, 0))
        if max(whole.smooth, whole.cost) <= _HARMLESS * budget:
            return None
    sizes = {name: float(sum(weight.values.size for weight in weights)) for name, weights in layers.items()}
    choice = choose(sizes, schemes, damage, budget)
    in_integers = {name for name in layers if any(use.in_integers for one in layers[name] for use in one.uses)}
    told = [
        replace(one, scheme=INT8_WEIGHTS) if one.scheme == INT8 and one.layer not in in_integers else one
        for one in choice.layers
    ]
    return replace(choice, layers=told, of="weights")


def _carry_attachments(source: Path, output: Path) -> None:
    """Labels and vocabularies are a zip archive on the end of the file."""
    if zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as attached, zipfile.ZipFile(output, "a") as carried:
            for file in attached.infolist():
                carried.writestr(file, attached.read(file))


def lower(lowering: Lowering) -> Lowered:
    checkpoint = reader.read(lowering.source)
    program = read_program(checkpoint)
    signature = signature_for(program, lowering.feeds[0])
    layers = _layers(lowering, checkpoint, _graphs_run(program, signature))
    with Scratch() as folder:
        choice = _choice(lowering, layers, Path(folder, "trial.tflite"))
    _write(lowering, layers, choice.schemes if choice else dict.fromkeys(layers, FLOAT16), lowering.output)
    _carry_attachments(lowering.source, lowering.output)
    others = [one.key for one in program.signatures if one is not signature]
    unmeasured = f"The cost was measured on {signature.key}. Weights that only {some(others)} reads stay in float32."
    return Lowered(choice, (unmeasured,) if others else ())
