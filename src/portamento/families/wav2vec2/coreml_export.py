"""Plan an export to `coreml`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from portamento.backends.coreml.builder import Builder
from portamento.backends.coreml.options import ios_of
from portamento.backends.coreml.quantise import INT8, parts_of, quantise
from portamento.errors import PortamentoError
from portamento.families import FAMILIES
from portamento.families.wav2vec2 import coreml_files
from portamento.families.wav2vec2.config import MASK_EMBEDDING
from portamento.families.wav2vec2.coreml_program import Wav2Vec2Program, own_name
from portamento.formats.coreml import spec
from portamento.formats.coreml.bundle import write_package
from portamento.formats.coreml.program import MOST_CHOICES, Input, Program, Variable
from portamento.model import Model
from portamento.speech.calibration import calibration_clips
from portamento.speech.features import network_inputs
from portamento.targets.target import Bundle, Job
from portamento.tasks import CTC, SIGNAL

LEAST, DEFAULT, MOST = 16_000, 64_000, 320_000


def _audio(options: Mapping[str, Any], shortest: int) -> Input:
    choices = sorted(set(options.get("lengths", ())))
    if choices and {"min_length", "max_length"} & set(options):
        raise PortamentoError(
            "--option lengths lists the lengths, so there is no range to set", "Give one or the other."
        )
    most = options.get("max_length", max(MOST, options.get("min_length", 0)))
    least, most = (choices[0], choices[-1]) if choices else (options.get("min_length", min(LEAST, most)), most)
    usual = min(choices, key=lambda length: abs(length - DEFAULT)) if choices else min(max(DEFAULT, least), most)
    default = options.get("default_length", usual)
    faults = {
        f"{least:,} samples are too few: one frame needs {shortest}": least < shortest,
        f"min_length, {least:,}, is above max_length, {most:,}": least > most,
        f"default_length, {default:,}, is not one of the lengths": default not in (choices or range(least, most + 1)),
        f"Core ML takes at most {MOST_CHOICES} listed lengths, not {len(choices)}": len(choices) > MOST_CHOICES,
    }
    if fault := next((fault for fault, found in faults.items() if found), None):
        raise PortamentoError(fault, "Lengths count samples, as in --option lengths=16000,64000")
    if least == most:
        return Input(Variable("audio", "fp32", (1, least)), (1, least))
    ranges = () if choices else ((1, 1), (least, most))
    return Input(Variable("audio", "fp32", (1, None)), (1, default), ranges, tuple((1, length) for length in choices))


def _check(job: Job, model: Model) -> None:
    if job.dtype == "bfloat16":
        raise PortamentoError("Core ML doesn't compute in bfloat16", "Use --dtype float16, or leave it out.")
    if job.options.get("quantize_all") and not job.quantize:
        raise PortamentoError("--option quantize_all goes with --quantize int8", "Give both, or neither.")
    if job.options.get("normalize") and not model.audio.normalize:
        raise PortamentoError("--option normalize was given, but this model takes its audio as it is", "Leave it out.")


def plan(job: Job) -> Bundle:
    model, options = job.model, job.options
    assert model is not None
    spec.protos()  # a missing extra should stop us before the long work
    _check(job, model)
    family, config, ios = FAMILIES[model.family], model.config, ios_of(options, bool(job.quantize))
    audio, tensors = _audio(options, config.least_samples), family.comparable(model)
    eps = model.audio.normalize_eps if options.get("normalize") else None
    bundle = Bundle(family.canonical(model).without([MASK_EMBEDDING], "used only in training"), [])

    # WavLM's gates are a few hundred numbers each, and scale all of a head's position bias.
    weights = [name for name, t in tensors.items() if job.quantize and len(t.shape) > 1 and "gru_rel_pos" not in name]
    if weights and not options.get("quantize_all"):
        parts, free = parts_of(weights), Input(Variable("audio", "fp32", (1, None)), (1, DEFAULT))
        constants = {part: [own_name(config, name).replace(".", "_") for name in parts[part]] for part in parts}
        clips = calibration_clips(job.clips(), model.audio.sample_rate)
        heard = [network_inputs(model.audio, [clip])["audio"] for clip in clips]
        exact = Wav2Vec2Program(Builder(ios, "fp32"), config, tensors, free, None).program
        bundle.choice = choice = quantise(exact, constants, heard, CTC if config.head else SIGNAL, job.budget)
        weights = [name for part, scheme in choice.schemes.items() if scheme == INT8 for name in parts[part]]

    def program() -> Program:
        builder = Builder(ios, "fp16" if job.dtype == "float16" else "fp32", {own_name(config, n) for n in weights})
        built = Wav2Vec2Program(builder, config, tensors, audio, eps).program
        return replace(built, metadata=coreml_files.describe(model, eps is not None))

    def write(folder: Path) -> list[str]:
        write_package(program(), folder)
        if folder.suffix == ".mlpackage":
            return []
        return ["Xcode and coremltools open a package only if its name ends in .mlpackage."]

    bundle.write = write
    return bundle
