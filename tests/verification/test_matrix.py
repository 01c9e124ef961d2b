"""One model in every form: the verdict must not depend on which two forms are compared."""

import shutil
import warnings
from functools import cache

import numpy as np
import pytest
import small_net
import tiny
import torch
import transformers
from tflite_files import edited

import portamento
from portamento.speech.audio import bundled_clip
from portamento.speech.features import normalize

INPUTS = {"audio": normalize(bundled_clip(16_000).samples[4000:8000], 1e-7)[None]}
FAULTY = "encoder.layers.1.feed_forward.output_dense"
REFERENCES = ("checkpoint", "live", "trace", "onnx", "coreml")
PORTS = [
    (kind, precision)
    for kind in (*REFERENCES, "onnx by torch")
    for precision in ("float", "half", "int8")
    if (kind, precision) != ("checkpoint", "int8")  # no library of the family loads one
]
LOSSY = {"float": {}, "half": {"dtype": "float16"}, "int8": {"quantize": "int8", "budget": 1}}


def live(folder, precision):
    model = transformers.Wav2Vec2ForCTC.from_pretrained(folder).eval()
    if precision == "int8":
        return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    return model.half() if precision == "half" else model


def by_torch(folder, path, precision):
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.float16 import convert_float_to_float16

    audio = torch.from_numpy(INPUTS["audio"])
    free = {"audio": {0: "batch", 1: "samples"}}
    torch.onnx.export(live(folder, "float"), (audio,), path, input_names=["audio"], dynamic_axes=free, dynamo=False)
    if precision == "half":
        onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    if precision == "int8":
        quantize_dynamic(path, path, ["MatMul"])
    return path


@pytest.fixture(scope="module")
def form(tmp_path_factory, short_speech):
    root = tmp_path_factory.mktemp("matrix")
    model = tiny.saved_transformers(root / "right", initializer_range=0.1, **tiny.LAYER_NORM)
    shutil.copytree(root / "right", root / "wrong")
    model.get_submodule(f"wav2vec2.{FAULTY}").bias.data.zero_()
    model.save_pretrained(root / "wrong")

    @cache
    def make(kind, precision, source):
        folder, path = root / source, root / f"{source} {kind} {precision}"
        if kind == "live":
            return live(folder, precision)
        if kind == "trace":
            traced = make("onnx" if precision == "int8" else "checkpoint", precision, source)
            return portamento.trace(traced, path, INPUTS, vary="level").output
        if kind == "onnx by torch":
            return by_torch(folder, path.with_suffix(".onnx"), precision)
        target = "transformers" if kind == "checkpoint" else kind
        options = {"min_length": 400} if kind == "coreml" else {}
        if kind == "coreml" and precision == "int8":
            options["quantize_all"] = True
        arguments = {"options": options, "audio": short_speech, "verify": False} | LOSSY[precision]
        return portamento.convert(folder, path, target, **arguments).output

    with warnings.catch_warnings(action="ignore"):
        yield lambda kind, precision="float", source="right": make(kind, precision, source)


@pytest.mark.parametrize(("kind", "precision"), PORTS)
@pytest.mark.parametrize("reference", REFERENCES)
def test_a_right_port_passes_and_a_lost_bias_is_found(form, reference, kind, precision):
    right = portamento.verify(form(reference), form(kind, precision), INPUTS, vary="level")
    assert right.passed, right.first_divergence
    assert (right.cost is None) == (precision == "float")
    # A trace holds values that were rounded as they were computed, and it can't be run again.
    stays_rounded = kind == "trace" and precision != "float"
    assert right.levels.outputs == ("not_run" if stays_rounded else "passed"), right.notes

    wrong = portamento.verify(form(reference), form(kind, precision, "wrong"), INPUTS, vary="level", budget=1)
    assert wrong.passed is False and wrong.levels.outputs == "failed"
    assert FAULTY in wrong.first_divergence.layer


SMALL_FORMS = ("live", "trace", "onnx", "mlx", "litert")
SMALL_PORTS = [(kind, precision) for kind in ("mlx", "litert") for precision in ("float", "half", "int8")]
SMALL_PAIRS = [(reference, *port) for reference in SMALL_FORMS for port in SMALL_PORTS]
SMALL_PAIRS += [(reference, kind, "float") for reference in ("mlx", "litert") for kind in SMALL_FORMS[:3]]


@pytest.fixture(scope="module")
def small_form(tmp_path_factory):
    """For the runtimes that no family is exported to. The wrong one has lost its conv's bias."""
    import mlx.core as mx
    import mlx.nn

    root = tmp_path_factory.mktemp("small")

    @cache
    def make(kind, precision, wrong):
        model, path = small_net.in_torch(), root / f"{kind} {precision} {wrong}"
        if wrong:
            model.conv.bias.data.zero_()
        if kind == "trace":
            return portamento.trace(make("litert", precision, wrong), path, (small_net.FEATURES,), vary="level").output
        if kind == "onnx":
            torch.onnx.export(model, (torch.from_numpy(small_net.FEATURES),), path, dynamo=False)
            return path
        if kind == "litert":
            exported = small_net.EXPORTED / f"{precision}.tflite"
            return edited(exported, path, np.zeros_like, "CONV_2D", 2) if wrong else exported
        if kind == "mlx":
            model = small_net.in_mlx(model)
            if precision == "half":
                model.set_dtype(mx.float16)
            if precision == "int8":
                mlx.nn.quantize(model, group_size=32, bits=8)
        return model

    with warnings.catch_warnings(action="ignore"):
        yield lambda kind, precision="float", wrong=False: make(kind, precision, wrong)


@pytest.mark.parametrize(("reference", "kind", "precision"), SMALL_PAIRS)
def test_the_same_holds_for_mlx_and_litert(small_form, reference, kind, precision):
    inputs = (small_net.FEATURES,)
    right = portamento.verify(small_form(reference), small_form(kind, precision), inputs, vary="level")
    assert right.passed, right.first_divergence
    # The export has its norm's gain folded into a matrix, so it doesn't hold what MLX's weights were rounded from.
    stays_rounded = reference in ("litert", "trace") and kind == "mlx" and precision != "float"
    assert right.levels.outputs == ("not_run" if stays_rounded else "passed"), right.notes
    assert (right.cost is None) == (precision == "float")

    wrong = portamento.verify(small_form(reference), small_form(kind, precision, True), inputs, vary="level", budget=1)
    assert wrong.passed is False and wrong.first_divergence.layer == "conv"
