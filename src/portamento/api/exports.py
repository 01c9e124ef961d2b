"""Verify an ONNX export against the model that it came from."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from portamento import progress
from portamento.api.foreign import hearing_raw_audio
from portamento.sources.probes import Probe
from portamento.errors import PortamentoError, some
from portamento.families import FAMILIES
from portamento.formats.reading import read_file
from portamento.model import PLAIN, Arrays, Model, LoadedModel, Tap, Overrides
from portamento.model import Case
from portamento.verification.lossy import Lossy
from portamento.verification.streams import streamed
from portamento.model import Divergence
from portamento.verification.verdict import Verdict
from portamento.verification.compare import Checks, check_outputs
from portamento.model.altered import Altered
from portamento.speech.ctc import log_softmax
from portamento.speech.features import pad
from portamento.targets.onnx import build, restore
from portamento.backends.onnx.export import Export
from portamento.backends.onnx.layers import Precision
from portamento.tensors import Checkpoint


def check_files(verdict: Verdict, model: Model, export: Export, scratch: Path | None = None) -> dict[str, Checkpoint]:
    """Level 1. With a `scratch` folder, also gives a lossy export's files with their rounding taken out."""
    with progress.task("Reading the graphs back"):
        wanted, files = build.graphs_of(model, export.record, Precision()), dict(export.files)
        verdict.levels.weights = "passed"
        for name, file in export.files.items():
            if name not in wanted:
                raise PortamentoError(f"the reference has nothing that {name} could stand for", "Is it the same model?")
            constants, wrong = restore.unrounded(file, wanted[name].constants)
            if wrong:
                evidence = f"{some(wrong)} in {name} should have the reference's values."
                verdict.fail(
                    "weights", Divergence(wrong[0].rpartition(".")[0], "different weights", evidence=(evidence,))
                )
            if faults := export.interface_faults(name, wanted[name]):
                verdict.fail("weights", Divergence(name, "another interface", "Export it again.", tuple(faults[:3])))
            if scratch and export.record["lossy"]:
                restore.save_unrounded(file, constants, scratch / name)
                files[name] = read_file(scratch / name)
    return files


class _Scores(Altered):
    """The decoders' results as log-probabilities, on real steps only: the runtime pads with other tokens."""

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        real = (np.arange(inputs["targets"].shape[1] + 1) <= inputs["target_lengths"][:, None])[..., None]
        return {name: log_softmax(values) * real for name, values in super().run(inputs, None, overrides).items()}


def _decoder_case(model: Model) -> Case:
    random = np.random.default_rng(0)
    targets, lengths = pad([random.integers(model.config.units, size=count) for count in (7, 3, 0)], -1)
    hidden = random.standard_normal((1, 40, model.config.width), np.float32)
    return Case("three hypotheses", {"encoder_out": hidden, "targets": targets, "target_lengths": lengths})


def check_export(
    verdict: Verdict, model: Model, export: Export, probe: Probe, checks: Checks, budget: float | None
) -> None:
    record, files = export.record, Verdict()
    with tempfile.TemporaryDirectory(prefix="portamento-") as scratch:
        exact = check_files(files, model, export, Path(scratch))
        verdict.levels.weights, verdict.first_divergence = files.levels.weights, files.first_divergence
        with progress.task("Loading both models"):
            ours, theirs = (
                FAMILIES[model.family].side(model, probe.devices[0]),
                export.side(probe.devices[1], files=exact),
            )
        if record["options"].get("normalize"):
            ours = hearing_raw_audio(ours, record["front_end"]["normalize_eps"])
        parts = [(streamed(ours), streamed(theirs), probe.cases(ours, theirs))]
        if record["target"] == "sherpa-onnx":
            kept = ("feats", "feats_lengths")
            cases = [replace(case, inputs={name: case.inputs[name] for name in kept}) for case in probe.cases(ours)]
            parts = [*parts[: len(export.files) - 1], (ours, theirs, cases)]
        if "decoder.onnx" in export.files:
            parts.append((LoadedModel(_Scores(ours.runner)), LoadedModel(_Scores(theirs.runner)), [_decoder_case(model)]))
        lossy = None
        if record["lossy"]:
            native = streamed(export.side(probe.devices[1])).runner
            lossy = Lossy(parts[0][0].runner, budget, port=native, ranges=record["lossy"] == "float16")
            verdict.notes.append(
                f"The port is {record['lossy']}: layers were compared without its rounding, and its cost with it."
            )
        verdict.first_divergence = None  # a wrong layer says more than a wrong tensor
        check_outputs(verdict, *parts[0], replace(checks, lossy=lossy))
        for part in parts[1:] if verdict.first_divergence is None else ():
            check_outputs(more := Verdict(), *part, Checks())
            verdict.layers, verdict.cases, verdict.padding = (
                verdict.layers + more.layers,
                verdict.cases + more.cases,
                more.padding,
            )
            if more.first_divergence:
                verdict.fail("outputs", more.first_divergence)
    verdict.first_divergence = verdict.first_divergence or files.first_divergence
