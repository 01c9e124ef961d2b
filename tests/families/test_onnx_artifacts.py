"""Our exports, opened again: against each other, after another tool has rewritten them, and when damaged."""

import json
import shutil

import onnx
import onnxruntime
import pytest
import yaml
from onnx import helper, numpy_helper
from support import refusal
from tiny import saved_transformers

import portamento
from testbed.conformer import experiment, u2pp

CHUNKS = {"chunk_size": 4, "left_chunks": 2}
UNITS = ["<blank>", *"ABCDEF", "<sos/eos>"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    saved_transformers(folder / "wav2vec2")
    experiment(folder / "wenet", u2pp(16, 2, 8, 32, 2), UNITS)
    portamento.convert(folder / "wav2vec2", folder / "graph", "onnx", verify=False)
    for target in ("onnx", "sherpa-onnx"):
        portamento.convert(folder / "wenet", folder / target, target, verify=False, **CHUNKS)
    return folder


def edit(path, change):
    model = onnx.load(path)
    change(model)
    onnx.save(model, path)


def with_metadata(**changes):
    return lambda model: helper.set_model_props(model, {one.key: one.value for one in model.metadata_props} | changes)


def doubling(name):
    def change(model):
        (tensor,) = (one for one in model.graph.initializer if one.name == name)
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 2, name))

    return change


def tanh_for(operator):
    """No weight changes, so only running the graph can show it."""

    def change(model):
        for node in (node for node in model.graph.node if node.op_type == operator):
            node.op_type, node.name = "Tanh", node.name.replace(operator, "Tanh")

    return change


def test_an_export_that_onnxruntime_optimised_is_still_right(made, tmp_path, short_speech):
    port = shutil.copytree(made / "graph", tmp_path / "port")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(port / "model.onnx")
    onnxruntime.InferenceSession(made / "graph/model.onnx", options)
    assert portamento.verify(made / "wav2vec2", port, audio=short_speech)
    edit(port / "model.onnx", doubling("encoder.layers.1.attention.out_proj.bias"))
    assert not portamento.verify(made / "wav2vec2", port, audio=short_speech)


@pytest.mark.parametrize(("target", "file"), [("onnx", "decoder.onnx"), ("sherpa-onnx", "model.onnx")])
def test_a_file_that_no_stream_goes_through_is_run_too(made, tmp_path, short_speech, target, file):
    port = shutil.copytree(made / target, tmp_path / "port")
    edit(port / file, tanh_for("Relu"))
    for reference in (made / "wenet", made / target):
        assert portamento.verify(reference, made / target, audio=short_speech)
        assert portamento.verify(reference, port, audio=short_speech).levels.outputs == "failed"


def test_the_metadata_that_the_runtime_reads_is_held_to_the_source(made, tmp_path, short_speech):
    port = shutil.copytree(made / "onnx", tmp_path / "port")
    edit(port / "encoder.onnx", with_metadata(eos_symbol="2"))
    for reference in (made / "wenet", made / "onnx"):
        verdict = portamento.verify(reference, port, audio=short_speech)
        assert not verdict and "eos" in " ".join(verdict.first_divergence.evidence)


def test_another_weight_for_the_reverse_decoder_fails(made, tmp_path, short_speech):
    source = shutil.copytree(made / "wenet", tmp_path / "source")
    settings = yaml.safe_load((source / "train.yaml").read_text())
    settings["model_conf"]["reverse_weight"] = 0.5
    (source / "train.yaml").write_text(yaml.safe_dump(settings))
    verdict = portamento.verify(source, made / "onnx", audio=short_speech)
    assert not verdict and "reverse_weight" in " ".join(verdict.first_divergence.evidence)


def test_a_graph_that_was_copied_alone_still_gets_normalised_audio(made, tmp_path, short_speech):
    shutil.copyfile(made / "graph/model.onnx", tmp_path / "alone.onnx")
    assert portamento.verify(made / "wav2vec2", tmp_path / "alone.onnx", audio=short_speech)


def test_one_file_loads_as_a_session_and_several_are_refused(made):
    assert isinstance(portamento.load_model(made / "graph"), onnxruntime.InferenceSession)
    with pytest.raises(portamento.PortamentoError, match="several graphs"):
        portamento.load_model(made / "onnx")


@pytest.mark.parametrize(
    ("change", "words"), [({"version": 2}, "later"), ({"streaming": {}}, "damaged"), ({"files": ["a", "b"]}, "missing")]
)
def test_a_record_that_can_not_be_used_is_refused(made, tmp_path, change, words):
    path = shutil.copytree(made / "onnx", tmp_path / "port") / "encoder.onnx"
    record = json.loads({one.key: one.value for one in onnx.load(path).metadata_props}["portamento"])
    edit(path, with_metadata(portamento=json.dumps(record | change)))
    assert words in refusal("verify", made / "wenet", path)
