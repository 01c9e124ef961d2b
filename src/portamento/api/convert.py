"""`convert`: plan, write beside the output, verify, and only then move it into place."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from portamento.api.delivery import Delivery
from portamento.conversion.earlier import own_cards
from portamento.conversion.gather import gather, open_sources
from portamento.conversion.planning import Request, plan_conversion
from portamento.conversion.result import Conversion
from portamento.conversion.targets import destination_of, is_one_file
from portamento.errors import PortamentoError, some
from portamento.exporting.code import code_source
from portamento.exporting.pretrained import is_pretrained, live_source
from portamento.exporting.run import export_request
from portamento.exporting.source import is_code, is_live
from portamento.exporting.stored import stored_source
from portamento.formats.guard import claim, guarded
from portamento.formats.staging import check_output
from portamento.formats.writing import CONTAINERS
from portamento.recipes.recipe import load_recipe
from portamento.report.files import check_report, check_report_beside
from portamento.sources.adapter_files import find_adapter
from portamento.sources.adapting import own_adapter, with_adapter
from portamento.sources.languages import with_language
from portamento.sources.named import Weights
from portamento.sources.probes import levels_of, probe_of
from portamento.sources.source import Place, load_options_of
from portamento.targets.runtimes import RUNTIMES


@guarded()
def convert(
    source: Any,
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
    state: Mapping[str, str] | None = None,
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
        source: A file, a folder, a Hub id, your class as `FILE.py:NAME`, or a live torch module. Several stored
            ones are joined under prefixes.
        output: The file or folder to write.
        to: A library, a runtime or a container, such as `flax`, `onnx` or `safetensors`.
        recipe: A file of rules that rename and reshape tensors.
        average: Average several sources, and don't join them.
        options: The target's own, such as `{"fixed_length": 16_000}`.
        dtype: `float32`, `float16` or `bfloat16`.
        quantize: `int8`, or where the target has them `int5` or `int4`, within `budget`.
        shard_size: Shard above this size, such as `2GB`.
        chunk_size: Export for streaming, so many output frames at a time.
        left_chunks: The chunks of context that such a stream keeps; -1 for all.
        verify: False writes without checking.
        force: Replace a file, or an earlier port's files in a folder.
        inputs: A tuple or a dict of the network's own inputs, or a file of them.
        audio: Recordings to run on, in place of the bundled one.
        text: What each recording says.
        manifest: A list of recordings, of which 8 are taken.
        gradients: Losses and gradients too.
        device: `cpu` or `cuda`.
        vary: Which of `length`, `batch`, `level`, `state` and `repeat` are tried, or `none`. All by default.
        state: For a step model: the output that is fed back into each state input.
        require: Levels that have to be run and passed: `weights`, `outputs`, `task`.
        budget: What a lossy port may cost, as a fraction.
        report: Where to write the verdict as an HTML page.
        weights: A checkpoint to load into your class.
        adapter: A PEFT adapter, as a folder or a Hub id, which is merged into the model.
        take: The prefix of the model's tensors, or `model` or `ema` to choose a set of weights.
        config: The model's config file, if it isn't beside the weights.
        vocab: A file of its labels.
        settings: What its files don't state, such as `{"heads": 16}`.

    Returns:
        The verdict, with the `output` that was written and the `ledger` of its tensors.

    Example:
        result = portamento.convert("facebook/wav2vec2-base-960h", "out", "onnx", require="outputs")
        print(result.passed, result.output)
    """
    output = Path(output)
    claim(output)
    check_report_beside(report, output)
    check_report(report)
    load_options = load_options_of(take, config, vocab, settings)
    probe = probe_of(audio, text, inputs, device, gradients, manifest, vary, state)
    required = levels_of(require)
    if required and not verify:
        raise PortamentoError("--require and --no-verify were both given", "Give one.")
    rules = load_recipe(Path(recipe)) if recipe else None
    peft = find_adapter(adapter)
    sources = list(source) if isinstance(source, Iterable) and is_live(source) and not callable(source) else [source]
    runtime = RUNTIMES.get(to.strip().lower())
    one_file = is_one_file(to) and shard_size is None
    request = Request(
        options or {}, dtype, quantize, shard_size, chunk_size, left_chunks, budget, verify, own_cards(output)
    )
    delivery = Delivery(output, one_file, report, required, rules, peft)

    def make_way(files: Iterable[Path]) -> None:
        check_output(output, [*files, *(peft.files if peft else [])], force, may_be_folder=not one_file)
        check_report(report)

    if runtime and is_code(sources):
        exporting = export_request(runtime, request, rules)
        code = code_source(sources[0], weights, load_options, probe, peft)
        if is_pretrained(code.reference.native()):
            code = live_source(code, runtime, load_options)
        make_way(code.reference.files)
        return delivery.of_export(code, exporting, probe)

    opened = open_sources(sources, weights, load_options, to, peft)
    make_way(file for one in opened for file in one.files)
    gathered = gather(opened, load_options, average)
    if to.strip().lower() not in CONTAINERS or load_options.settings:
        gathered = with_language(gathered, load_options)
    # A container takes a PEFT state dict as it is, and a recipe was written for its names.
    if peft is None and rules is None and to.strip().lower() not in CONTAINERS:
        peft = own_adapter(gathered)
        delivery = replace(delivery, adapter=peft)
    gathered = with_adapter(gathered, peft, load_options)
    if runtime and (stored := stored_source(gathered, opened, runtime, load_options, probe, request)):
        return delivery.of_export(stored, export_request(runtime, request, rules), probe)

    if probe.state:
        raise PortamentoError(
            f"--state is for a step model of your own, exported to {some(RUNTIMES)}",
            "Leave it out. A WeNet model streams with --chunk-size.",
        )
    destination, plan = destination_of(to, gathered, load_options), gathered.plan
    if rules:
        plan = plan.then(rules.apply(plan.tensors, Path(str(recipe)).name, strict=True))
    planned = plan_conversion(gathered, plan, destination, request, load_options, probe)
    return delivery.of_plan(planned, opened, request, probe)
