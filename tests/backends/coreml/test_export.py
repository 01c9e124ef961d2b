import json
import sys

import coremltools as ct
import numpy as np
import pytest
import soundfile
import torch
import transformers
from coremltools.converters.mil.frontend.milproto.load import load as load_program
from support import cli, cli_json, close, refusal, without
from tiny import LAYER_NORM, saved_transformers

import portamento
from portamento.backends.coreml.builder import Builder
from portamento.formats.reading import open_checkpoint
from portamento.speech.audio import bundled_clip

SHORT = {"min_length": 4000, "default_length": 8000, "max_length": 24_000}


def export(tmp_path, name="port", options=SHORT, **flags):
    return portamento.convert(tmp_path / "source", tmp_path / f"{name}.mlpackage", "coreml", options=options, **flags)


def as_coremltools_reads_it(path):
    """Its loader checks every operator's arguments against the operator set, and works out each shape again."""
    model = ct.models.MLModel(str(path), skip_model_load=True)
    spec = model.get_spec()
    function = load_program(spec, spec.specificationVersion, model.weights_dir).functions["main"]
    theirs = {output.name: output for operation in function.operations for output in operation.outputs}
    written = open_checkpoint(path).program.operations
    for operation in written:
        for output in operation.outputs:
            assert output.shape == tuple(
                n if isinstance(n, (int, np.integer)) else None for n in theirs[output.name].shape
            ), output
        if not operation.is_constant:
            assert set(theirs[operation.name].op.inputs) == set(operation.arguments), "Core ML fills in no defaults"
    return model, function


@pytest.mark.parametrize("settings", [{}, LAYER_NORM], ids=["group", "layer"])
@pytest.mark.parametrize("kind", ["Wav2Vec2ForCTC", "HubertModel", "WavLMForCTC"])
def test_an_export_gives_what_transformers_gives_and_comes_back_whole(tmp_path, kind, settings):
    settings = settings | {"num_buckets": 16, "max_bucket_distance": 20, "feat_proj_layer_norm": bool(settings)}
    model = saved_transformers(tmp_path / "source", kind, **settings)
    result = export(tmp_path)
    assert result and len(result.layers) > 30 and any("Apple's runtime was not run" in note for note in result.notes)
    assert {"4,000 samples", "8,000 samples", "6,137 samples"} < set(result.cases)
    as_coremltools_reads_it(result.output)
    audio = torch.randn(1, 17_001)
    ((name, found),) = portamento.load_model(result.output).predict({"audio": audio.numpy()}).items()
    wanted = model(audio)[0].detach()
    assert name == ("logprobs" if "CTC" in kind else "hidden")
    close(found, wanted.log_softmax(-1) if "CTC" in kind else wanted)

    back = portamento.convert(result.output, tmp_path / "back", "transformers")
    assert back.levels.outputs == "passed" and not back.assumptions
    assert json.loads((tmp_path / "back/config.json").read_text())["architectures"] == [kind]
    close(getattr(transformers, kind).from_pretrained(tmp_path / "back")(audio)[0], wanted)


def test_the_default_interface(tmp_path):
    saved_transformers(tmp_path / "source")
    (tmp_path / "labels.txt").write_text("\n".join(["<pad>", "|", *"abcdefghijklmnopqrstuvwxyzéñ中'"]))
    cli("convert", tmp_path / "source", tmp_path / "a.mlpackage", "--to", "coreml", "--vocab", tmp_path / "labels.txt")
    model, function = as_coremltools_reads_it(tmp_path / "a.mlpackage")
    spec = model.get_spec()
    (audio,), (output,) = spec.description.input, spec.description.output
    array = audio.type.multiArrayType
    assert (audio.name, output.name, spec.specificationVersion) == ("audio", "logprobs", ct.target.iOS18.value)
    assert array.shape == [1, 64_000] and array.dataType == array.FLOAT32
    assert [(one.lowerBound, one.upperBound) for one in array.shapeRange.sizeRanges] == [(1, 1), (16_000, 320_000)]
    said = model.user_defined_metadata
    assert json.loads(said["vocabulary"])[-2] == "中" and (said["blank"], said["do_normalize"]) == ("0", "true")
    assert "wav2vec2_encoder_layers_1_attention_q_proj_weight" in {operation.name for operation in function.operations}
    assert portamento.convert(tmp_path / "a.mlpackage", tmp_path / "back", "transformers").levels.task == "passed"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("ios", [16, 17, 18])
def test_int8_is_per_channel_and_symmetric_for_every_deployment_target(tmp_path, ios, dtype):
    model = saved_transformers(tmp_path / "source", "WavLMForCTC", initializer_range=0.1, **LAYER_NORM)
    options = SHORT | {"deployment_target": f"iOS{ios}", "quantize_all": True, "normalize": True}
    result = export(tmp_path, options=options, quantize="int8", dtype=dtype)
    assert result and 30 < result.cost.snr_db < 60, result.first_divergence
    stored = {
        one.name: one for one in as_coremltools_reads_it(result.output)[1].operations if "constexpr" in one.op_type
    }
    kind = "constexpr_blockwise_shift_scale" if ios == 18 else "constexpr_affine_dequantize"
    assert len(stored) == 23 and {one.op_type for one in stored.values()} == {kind}
    exact = model.lm_head.weight.detach().numpy()
    error = np.abs(stored["lm_head_weight_quantized"].materialized_val_inference() - exact)
    assert (error.max(1) <= np.abs(exact).max(1) / (253.9 if dtype == "float32" else 220)).all()
    back = portamento.convert(result.output, tmp_path / "back", "transformers")
    assert back.levels.outputs == "passed" and any("23 as int8" in note for note in back.notes)


def test_a_layer_that_int8_ruins_is_kept_out(tmp_path):
    model = saved_transformers(tmp_path / "source", "HubertModel", initializer_range=0.1, **LAYER_NORM)
    layer = model.encoder.layers[1].feed_forward
    layer.intermediate_dense.bias.data[0], layer.output_dense.weight.data[:, 0] = -1e3, 300  # huge, and never heard
    layer.output_dense.weight.data[:, 1:] *= 10
    model.save_pretrained(tmp_path / "source")
    careful = export(tmp_path, quantize="int8")
    assert careful and careful.quantisation.schemes["encoder.layers.1.feed_forward"] == "float"
    blind = export(tmp_path, "blind", SHORT | {"quantize_all": True}, quantize="int8")
    assert blind.levels.outputs == "passed" and blind.first_divergence.cause == "cost over budget"


def test_float16_keeps_unlikely_labels_and_fails_on_overflow(tmp_path):
    model = saved_transformers(tmp_path / "source", **LAYER_NORM)
    model.lm_head.bias.data[3] = -40
    model.save_pretrained(tmp_path / "source")
    audio, result = torch.randn(1, 8000), export(tmp_path, dtype="float16")
    found = portamento.load_model(result.output).predict({"audio": audio.numpy()})["logprobs"]
    close(found, model(audio)[0].detach().log_softmax(-1), 0.1)
    model.wav2vec2.encoder.layers[1].feed_forward.intermediate_dense.weight.data *= 4e4
    model.save_pretrained(tmp_path / "source")
    wrong = export(tmp_path, "hot", dtype="float16").first_divergence
    assert wrong.cause == "float16 overflow" and wrong.port_layer == "encoder.layers.1.feed_forward.intermediate_dense"


def test_enumerated_lengths_are_checked_with_their_padding(tmp_path, short_speech):
    saved_transformers(tmp_path / "source", "WavLMForCTC")
    result = export(tmp_path, options={"lengths": "12000, 6000"}, audio=short_speech, dtype="float16")
    assert result and result.cases[:2] == ["short.wav, padded", "6,000 samples"]
    assert any("hears its padding" in note for note in result.notes)
    array = as_coremltools_reads_it(result.output)[0].get_spec().description.input[0].type.multiArrayType
    assert [list(one.shape) for one in array.enumeratedShapes.shapes] == [[1, 6000], [1, 12_000]]
    assert cli_json("lint", result.output, "--for", "ane")["passed"]
    fixed = export(tmp_path, "fixed", {"lengths": 6000, "deployment_target": 15})
    assert fixed and as_coremltools_reads_it(fixed.output)[1].outputs[0].shape == (1, 18, 32)


@pytest.mark.parametrize("flags", [{}, {"dtype": "float16"}, {"quantize": "int8"}], ids=str)
def test_a_wrong_weight_or_operator_is_found_under_the_rounding(tmp_path, monkeypatch, flags):
    model = saved_transformers(tmp_path / "source", initializer_range=0.1, **LAYER_NORM)
    options = SHORT | {"quantize_all": "quantize" in flags}
    port = export(tmp_path, options=options, **flags).output
    model.wav2vec2.encoder.layers[1].attention.v_proj.weight.data[3, 5] += 0.02
    model.save_pretrained(tmp_path / "source")
    verdict = portamento.verify(tmp_path / "source", port)
    assert (
        verdict.levels.weights == "failed"
        and verdict.first_divergence.port_layer == "encoder.layers.1.attention.v_proj"
    )

    add = Builder.op
    monkeypatch.setattr(
        Builder, "op", lambda *a, **k: add(*a, **k | ({"mode": "TANH_APPROXIMATION"} if "mode" in k else {}))
    )
    wrong = export(tmp_path, "tanh", options, **flags).first_divergence
    assert wrong.port_layer == "feature_extractor.conv_layers.0" and "activation" in wrong.cause


def test_a_trace_stands_in_on_either_side(tmp_path):
    saved_transformers(tmp_path / "source")
    port = export(tmp_path, options={}, verify=False).output
    for model, name in ((tmp_path / "source", "ours"), (port, "theirs")):
        portamento.trace(model, tmp_path / name)
    for pair in ((tmp_path / "ours", port), (tmp_path / "source", tmp_path / "theirs"), (port, port)):
        verdict = portamento.verify(*pair)
        assert verdict and len(verdict.layers) > 30, verdict.first_divergence


def test_any_recording_is_transcribed_within_the_programs_lengths(real_960h, tmp_path):
    speech = bundled_clip(16_000).samples
    soundfile.write(tmp_path / "long.wav", np.tile(speech, 4), 16_000)
    soundfile.write(tmp_path / "short.wav", speech[:12_000], 16_000)
    port, flags = tmp_path / "port.mlpackage", ("--option", "max_length=160000", "--option", "quantize_all=true")
    cli("convert", real_960h, port, "--to", "coreml", "--quantize", "int8", "--no-verify", *flags)
    long, short = cli_json("transcribe", port, tmp_path / "long.wav", tmp_path / "short.wav")["results"]
    assert long["text"].count("TO THE NEXT WITHOUT A BREAK") == 4 and short["text"].startswith("THE YOUNG")
    (tmp_path / "list.jsonl").write_text(json.dumps({"wav": "short.wav", "txt": short["text"]}))
    assert cli_json("evaluate", port, "--manifest", tmp_path / "list.jsonl")["models"][0]["wer"] == 0


@pytest.mark.parametrize(("error", "passed"), [(0, True), (1, False)])
def test_on_macos_apples_runtime_is_held_to_the_interpreter(tmp_path, monkeypatch, error, passed):
    model = saved_transformers(tmp_path / "source", "HubertModel")
    port = export(tmp_path, verify=False).output

    class Mock:
        def __init__(self, path):
            assert path == str(port)

        def predict(self, inputs):
            return {"hidden": model(torch.from_numpy(inputs["audio"]))[0].detach().numpy() + error}

    monkeypatch.setattr("portamento.backends.coreml.apple.available", lambda: True)
    monkeypatch.setattr(sys.modules["coremltools"].models, "MLModel", Mock)
    verdict = portamento.verify(tmp_path / "source", port)
    assert verdict.passed is passed
    assert "Apple's runtime was run" in (verdict.notes[-1] if passed else verdict.first_divergence.evidence[0])


def test_without_torch_the_weights_are_still_checked(tmp_path):
    saved_transformers(tmp_path / "source")
    done = without(["torch"], "convert", tmp_path / "source", tmp_path / "a.mlpackage", "--to", "coreml", "--json")
    assert json.loads(done.stdout)["levels"] == {"weights": "passed", "outputs": "not_run", "task": "not_run"}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--option min_length=100", "one frame needs 400"),
        ("--option min_length=9000 --option max_length=8000", "above max_length"),
        ("--option lengths=8000,9000 --option default_length=8500", "not one of the lengths"),
        ("--option deployment_target=ios15 --quantize int8", "ios16, ios17"),
        ("--dtype bfloat16", "--dtype float16"),
        ("--chunk-size 4", "These do: onnx"),
    ],
)
def test_options_that_cannot_be_met(tmp_path, flags, said):
    saved_transformers(tmp_path / "source")
    assert said in refusal("convert", tmp_path / "source", tmp_path / "a.mlpackage", "--to", "coreml", *flags.split())
