"""`verify` and `trace`, for anything that can be run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from portamento.formats.guard import claim, guarded
from portamento.formats.staging import check_output, staged
from portamento.mending import Mending
from portamento.model import Assumption
from portamento.report.files import check_report, check_report_beside, read_pairs, write_report
from portamento.sources.adapter_files import find_adapter
from portamento.sources.classes import showing_tracebacks
from portamento.sources.named import Weights, meant_beside, open_model, refuse_idle_settings, with_classes
from portamento.sources.probes import levels_of, probe_of
from portamento.sources.source import Place, load_options_of
from portamento.verification.compare import Options, compare
from portamento.verification.spool import Spool
from portamento.verification.trace import run_for_trace, write_trace
from portamento.verification.verdict import Verdict


@guarded()
def verify(
    reference: Any,
    port: Any,
    inputs: Any = None,
    *,
    audio: Place | Sequence[Place] | None = None,
    text: str | Sequence[str] | None = None,
    manifest: Place | None = None,
    gradients: bool = False,
    device: str | Sequence[str] | None = None,
    vary: str | Sequence[str] | None = None,
    state: Mapping[str, str] | None = None,
    require: str | Sequence[str] | None = None,
    budget: float | None = None,
    pairs: Place | Mapping[str, str | None] | None = None,
    report: Place | None = None,
    fix: Place | None = None,
    force: bool = False,
    weights: Weights = None,
    adapter: Place | None = None,
    take: str | None = None,
    config: Place | None = None,
    vocab: Place | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Verdict:
    """Run both models, compare them layer by layer, and name the first layer that is wrong.

    Args:
        reference: A path, a Hub id, a trace, a live model, or your class as `FILE.py:NAME` or `MODULE:NAME`.
        port: The same. One that differs is a result, not an error.
        inputs: A tuple or a dict of the network's own inputs, or a file of them.
        audio: Recordings to run on, in place of the bundled one.
        text: What each recording says.
        manifest: A list of recordings, of which 8 are taken.
        gradients: Compare losses and gradients too.
        device: `cpu` or `cuda`, for both models or for each.
        vary: Which of `length`, `batch`, `level`, `state` and `repeat` are tried, or `none`. All by default.
        state: For a port that takes a stream a step at a time: the output that is fed back into each state input.
        require: Levels that have to be run and passed: `weights`, `outputs`, `task`.
        budget: What a lossy port may cost, as a fraction.
        pairs: The port's layer or output for each of the reference's. None leaves one out.
        report: Where to write the verdict as an HTML page. It replaces only an earlier report.
        fix: Where to write the port with its weights and stored settings mended.
        force: Let `fix` replace what is there.
        weights: A checkpoint to load into the classes so named, or a pair of them: the reference's and the port's.
        adapter: A PEFT adapter, as a folder or a Hub id, which is merged into the reference.
        take: The prefix of the model's tensors, or `model` or `ema` to choose a set of weights.
        config: The model's config file, if it isn't beside the weights.
        vocab: A file of its labels.
        settings: What its files don't state, such as `{"heads": 16}`.

    Returns:
        The verdict. It is true only if the port passed, and `print` gives its text.

    Example:
        verdict = portamento.verify(model, "model.onnx", inputs=(features,), require="outputs")
        print(verdict)
    """
    check_report(report)
    load_options = load_options_of(take, config, vocab, settings)
    probe = probe_of(audio, text, inputs, device, gradients, manifest, vary, state)
    options = Options(read_pairs(pairs), budget, levels_of(require))
    peft = find_adapter(adapter)
    reference, port = with_classes([reference, port], weights, load_options, probe, adapter=peft)
    reference = open_model(reference, load_options, probe, peft)
    port = open_model(port, load_options.for_port(), probe)
    if probe.inputs is None:
        reference, port = meant_beside(reference, port), meant_beside(port, reference)
    refuse_idle_settings(load_options, reference, port)
    check_report(report, [*reference.files, *port.files])
    if fix is not None:
        check_report_beside(report, Path(fix))
    mending = None if fix is None else Mending(Path(fix), force, reference, port, load_options.for_port())
    with showing_tracebacks(reference, port):
        verdict = compare(reference, port, probe, options)
        verdict.assumptions += probe.assumptions
        verdict.notes += probe.notes
        if mending:
            mending.write(verdict, probe, options)
    write_report(report, verdict)
    return verdict


def assert_same(reference: Any, port: Any, inputs: Any = None, **options: Any) -> Verdict:
    """For a test suite: `verify`, raising AssertionError with the verdict's text unless the port passes.

    Args:
        reference: The model that you trust, in any form that `verify` takes.
        port: Its copy.
        inputs: A tuple or a dict of the network's own inputs, or a file of them.
        options: Any other argument of `verify`.

    Example:
        portamento.assert_same(model, "model.onnx", inputs=(features,), require="outputs")
    """
    __tracebackhide__ = True
    verdict = verify(reference, port, inputs, **options)
    if not verdict.passed:
        raise AssertionError(str(verdict))
    return verdict


@dataclass(frozen=True)
class Traced:
    output: Path
    implementation: str
    cases: list[str]
    layers: list[str]
    assumptions: list[Assumption]
    notes: list[str]


@guarded()
def trace(
    model: Any,
    output: Place,
    inputs: Any = None,
    *,
    audio: Place | Sequence[Place] | None = None,
    text: str | Sequence[str] | None = None,
    manifest: Place | None = None,
    gradients: bool = False,
    device: str | None = None,
    vary: str | Sequence[str] | None = None,
    force: bool = False,
    weights: Weights = None,
    adapter: Place | None = None,
    take: str | None = None,
    config: Place | None = None,
    vocab: Place | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Traced:
    """Save a model's inputs, every layer's output, its noise and its weights, for `verify` to use in its place.

    Args:
        model: A path, a Hub id, a live model, or your class as `FILE.py:NAME` or `MODULE:NAME`.
        output: The safetensors file to write.
        inputs: A tuple or a dict of the network's own inputs, or a file of them.
        audio: Recordings to run on, in place of the bundled one.
        text: What each recording says.
        manifest: A list of recordings, of which 8 are taken.
        gradients: Losses and gradients too.
        device: `cpu` or `cuda`.
        vary: Which of `length`, `batch`, `level`, `state` and `repeat` are tried, or `none`. All by default.
        force: Replace an `output` that exists.
        weights: A checkpoint to load into your class.
        adapter: A PEFT adapter, as a folder or a Hub id, which is merged into the model.
        take: The prefix of the model's tensors, or `model` or `ema` to choose a set of weights.
        config: The model's config file, if it isn't beside the weights.
        vocab: A file of its labels.
        settings: What its files don't state, such as `{"heads": 16}`.

    Example:
        portamento.trace(model, "reference.safetensors", inputs=(features,))
    """
    output = Path(output)
    claim(output)
    probe = probe_of(audio, text, inputs, device, gradients, manifest, vary)
    load_options = load_options_of(take, config, vocab, settings)
    peft = find_adapter(adapter)
    (model,) = with_classes([model], weights, load_options, probe, adapter=peft)
    artifact = open_model(model, load_options, probe, peft)
    refuse_idle_settings(load_options, artifact)
    check_output(output, artifact.files, force)
    with Spool() as spool, staged(output) as stage, showing_tracebacks(artifact):
        traced = run_for_trace(artifact, probe, spool)
        assumptions = (*traced.model.assumptions, *probe.assumptions)
        traced = replace(traced, model=replace(traced.model, assumptions=assumptions))
        write_trace(stage.path, traced, probe.constants)
        stage.commit()
    cases, layers = [run.case.name for run in traced.runs], list(traced.runs[0].values)
    return Traced(
        output,
        traced.model.runner.description,
        cases,
        layers,
        list(traced.model.assumptions),
        [*artifact.notes, *probe.notes],
    )
