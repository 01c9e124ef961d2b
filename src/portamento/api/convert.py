"""`convert`: plan, write beside the output, verify, and only then move it into place."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from portamento.conversion.earlier import own_cards, written_earlier
from portamento.conversion.gather import gather, open_sources
from portamento.conversion.planning import Request, plan_conversion
from portamento.conversion.record import write_record
from portamento.conversion.result import Conversion
from portamento.conversion.targets import destination_of, is_one_file
from portamento.conversion.written import check_written, require_room, write_bundle
from portamento.errors import PortamentoError, some
from portamento.formats.guard import claim, guarded
from portamento.formats.staging import check_output, staged
from portamento.formats.writing import CONTAINERS
from portamento.recipes.recipe import load_recipe
from portamento.report.data import as_data
from portamento.report.files import check_report, check_report_beside, write_report
from portamento.sources.adapter_files import find_adapter
from portamento.sources.adapting import own_adapter, with_adapter
from portamento.sources.named import Weights
from portamento.sources.probes import levels_of, listed, probe_of
from portamento.sources.source import Place, load_options_of


@guarded()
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
    vary: str | Sequence[str] | None = None,
    require: str | Sequence[str] | None = None,
    budget: float | None = None,
    report: Place | None = None,
    weights: Weights = None,
    adapter: Place | None = None,
    take: str | None = None,
    config: Place | None = None,
    vocab: Place | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Conversion:
    """Write `source` for the target `to`, and verify it. A port that fails is a result, and nothing is written.

    Args:
        source: A file, a folder, a Hub id, or for a container your class. Several are joined under prefixes, or
            averaged with `average`.
        output: The file or folder to write. `force` replaces a file, or an earlier port's files in a folder.
        to: A library, a runtime or a container, such as `flax`, `onnx` or `safetensors`.
        recipe: A file of rules that rename and reshape tensors.
        options: The target's own.
        dtype: `float32`, `float16` or `bfloat16`.
        quantize: `int8`, or where the target has them `int5` or `int4`, within `budget`.
        shard_size: Shard above this size, such as `2GB`.
        chunk_size: Export for streaming, with `left_chunks` of context.
        adapter: A PEFT adapter, as a folder or a Hub id, which is merged into the source.
        verify: False writes without checking. The arguments after it are those of `portamento.verify`.

    Example:
        result = portamento.convert("facebook/wav2vec2-base-960h", "out", "onnx", require="outputs")
        print(result.passed, result.output)
    """
    output = Path(output)
    claim(output)
    check_report_beside(report, output)
    check_report(report)
    load_options = load_options_of(take, config, vocab, settings)
    probe = probe_of(audio, text, inputs, device, gradients, manifest, vary)
    required = levels_of(require)
    if required and not verify:
        raise PortamentoError("--require and --no-verify were both given", "Give one.")
    rules = load_recipe(Path(recipe)) if recipe else None
    peft = find_adapter(adapter)
    opened = open_sources(listed(source), weights, load_options, to, peft)
    one_file = is_one_file(to) and shard_size is None
    read = [file for one in opened for file in one.files] + (peft.files if peft else [])
    check_output(output, read, force, may_be_folder=not one_file)
    check_report(report)

    gathered = gather(opened, load_options, average)
    # A container takes a PEFT state dict as it is, and a recipe was written for its names.
    if peft is None and rules is None and to.strip().lower() not in CONTAINERS:
        peft = own_adapter(gathered)
    gathered = with_adapter(gathered, peft, load_options)
    destination, plan = destination_of(to, gathered, load_options), gathered.plan
    if rules:
        plan = plan.then(rules.apply(plan.tensors, Path(str(recipe)).name, strict=True))
    request = Request(
        options or {}, dtype, quantize, shard_size, chunk_size, left_chunks, budget, verify, own_cards(output)
    )
    planned = plan_conversion(gathered, plan, destination, request, load_options, probe)
    result = planned.result
    result.notes += [note for one in opened for note in one.notes]
    if result.quantisation and not result.quantisation.met:
        result.fail_on_cost(result.quantisation)
        result.conclude()
    else:
        require_room(planned, output, verify)
        with staged(output, written_earlier) as stage:
            write_bundle(planned.bundle, stage.path, result, verify, one_file)
            stage.check()  # now that the files' names are known, and before the long verification
            check_report_beside(report, output, stage.path)
            if verify:
                check_written(planned, stage.path, probe, budget)
                result.conclude(required)
            if result.passed is not False:
                if stage.path.is_dir():
                    write_record(stage.path, as_data(result), opened, rules, peft)
                stage.commit()
                result.output = output
                if stage.kept:
                    result.notes.append(f"Kept in {output}, and not part of this port: {some(stage.kept, 8)}.")
    write_report(report, result, result.ledger)
    return result
