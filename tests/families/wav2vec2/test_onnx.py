import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from support import cli, cli_json, close
from tiny import LAYER_NORM, saved_transformers

import portamento
from portamento.measure.sensitivity import Damage, Scheme, choose
from testbed.plain_export import export_plainly


@pytest.mark.parametrize("settings", [{}, LAYER_NORM], ids=["group", "layer"])
@pytest.mark.parametrize("kind", ["Wav2Vec2ForCTC", "HubertModel", "WavLMForCTC"])
def test_any_batch_and_length_gives_what_transformers_gives(tmp_path, kind, settings):
    model = saved_transformers(tmp_path / "source", kind, **settings)
    result = portamento.convert(tmp_path / "source", tmp_path / "port", "onnx")
    assert result and len(result.layers) > 10
    session = onnxruntime.InferenceSession(tmp_path / "port/model.onnx")
    for shape in ((1, 400), (3, 7013)):
        audio = torch.randn(shape)
        close(session.run(None, {"audio": audio.numpy()})[0], model(audio)[0].detach().numpy())


@pytest.mark.parametrize("settings", [{}, LAYER_NORM], ids=["group", "layer"])
def test_a_padded_batch_with_normalisation_built_in(tmp_path, settings):
    model = saved_transformers(tmp_path / "source", **settings)
    assert portamento.convert(
        tmp_path / "source", tmp_path / "port", "onnx", options={"lengths": True, "normalize": True}
    )
    audio = torch.randn(2, 6000) * 0.1 + 0.02
    feed = {"audio": audio.numpy(), "lengths": np.array([6000, 3000])}
    found, alone = onnxruntime.InferenceSession(tmp_path / "port/model.onnx").run(None, feed)[0], audio[1:, :3000]
    wanted = model((alone - alone.mean()) / (alone.var(correction=0) + 1e-7).sqrt())[0][0].detach().numpy()
    close(found[1, : len(wanted)], wanted)
    assert json.loads((tmp_path / "port/preprocessor_config.json").read_text())["do_normalize"] is False


def test_float16_is_checked_for_overflow_on_activations(tmp_path):
    model = saved_transformers(tmp_path / "source", **LAYER_NORM)
    assert portamento.convert(tmp_path / "source", tmp_path / "fine", "onnx", dtype="float16")
    model.wav2vec2.encoder.layers[1].feed_forward.intermediate_dense.weight.data *= 4e4
    model.save_pretrained(tmp_path / "source")
    found = cli_json("convert", tmp_path / "source", tmp_path / "hot", "--to", "onnx", "--dtype", "float16", status=1)
    assert "overflow" in found["first_divergence"]["cause"]


def test_int8_keeps_to_its_budget_or_says_what_is_reachable(tmp_path):
    saved_transformers(tmp_path / "source", "HubertModel", **LAYER_NORM)
    flags = ("--to", "onnx", "--quantize", "int8")
    found = cli_json("convert", tmp_path / "source", tmp_path / "port", *flags)
    assert 0 < found["cost"]["fraction"] <= found["cost"]["budget"] and any("VNNI" in note for note in found["notes"])
    assert "MatMulInteger" in {node.op_type for node in onnx.load(tmp_path / "port/model.onnx").graph.node}
    failed = cli("convert", tmp_path / "source", tmp_path / "tight", *flags, "--budget", 1e-5, status=1)
    assert "Accept that with --budget" in failed.output and not (tmp_path / "tight").exists()


def test_the_default_quantisation_of_onnxruntime_fails(real_960h, tmp_path):
    portamento.convert(real_960h, tmp_path / "port", "onnx", verify=False)

    export_plainly(real_960h, tmp_path / "plain.onnx")
    quantize_dynamic(tmp_path / "plain.onnx", tmp_path / "port/model.onnx", weight_type=QuantType.QUInt8)
    verdict = portamento.verify(real_960h, tmp_path / "port")
    assert not verdict and verdict.cost.fraction > verdict.cost.budget


def test_the_search_spares_the_layers_that_cost_most():
    harm = {"a": (0.001, 0.001), "b": (0.2, 0.002), "c": (0.3, 0.3), "d": (0.001, 0.001)}
    schemes = [Scheme("fast", 0.3), Scheme("careful", 0.4), Scheme("exact", 1)]

    def damage(levels):
        return Damage(*2 * [sum((*harm[layer], 0)[level] ** 2 for layer, level in levels.items()) ** 0.5])

    choice = choose(dict.fromkeys(harm, 1.0), schemes, damage, 0.02)
    assert choice.met and choice.schemes == {"a": "fast", "b": "careful", "c": "exact", "d": "fast"}
    assert not choose(dict.fromkeys(harm, 1.0), schemes, damage, 1e-4).met


def test_weights_too_large_for_one_file_go_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("portamento.backends.onnx.builder.EMBEDDED_BYTES", 1000)
    saved_transformers(tmp_path / "source")
    assert portamento.convert(tmp_path / "source", tmp_path / "port", "onnx", dtype="float16")
    assert (tmp_path / "port/model.onnx.data").stat().st_size > 10_000
