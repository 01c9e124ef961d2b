"""Streaming exports, in their real consumers and with faults planted in the written files."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import sherpa_onnx
import soundfile
import torch
import yaml
from onnx import helper, numpy_helper
from safetensors.numpy import load_file
from support import cli, cli_json, close, refusal

import portamento
from portamento.speech.audio import bundled_clip
from testbed.conformer import experiment, u2pp

CHUNKS = {"chunk_size": 4, "left_chunks": 3}
FLAGS = ("--chunk-size", 4, "--left-chunks", 3)


@pytest.fixture(scope="module")
def exported(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    for target in ("onnx", "sherpa-onnx", "bpu"):
        assert portamento.convert(shared / "wenet/u2pp", folder / target, target, **CHUNKS)
    return folder


@pytest.mark.parametrize("norm", ["plain", "conv"])
def test_the_bpu_graphs_give_what_wenet_gave(shared, tmp_path, norm):
    portamento.convert(shared / "wenet/bpu", tmp_path / "bpu", "bpu", options={"layer_norm": norm}, **CHUNKS)
    expected = load_file(shared / "wenet/bpu/expected.safetensors")
    encoder, ctc = (onnxruntime.InferenceSession(tmp_path / f"bpu/{name}.onnx") for name in ("encoder", "ctc"))
    caches = [np.zeros_like(expected[f"bpu.r_{name}_cache"][0]) for name in ("att", "cnn")]
    for n in range(10):
        chunk = expected["stream.feats"][:, None, 32 * n : 32 * n + 39]
        feed = {"chunk": chunk, "att_cache": caches[0], "cnn_cache": caches[1], "att_mask": expected["bpu.att_mask"][n]}
        hidden, *caches = encoder.run(None, feed)
        found = [hidden, *caches, *ctc.run(["probs"], {"hidden": hidden})]
        for name, values in zip(("output", "r_att_cache", "r_cnn_cache", "ctc_out"), found, strict=True):
            close(values, expected[f"bpu.{name}"][n])
    config = yaml.safe_load((tmp_path / "bpu/config_encoder.yaml").read_text())
    for place in config["calibration_parameters"]["cal_data_dir"].split(";"):
        assert len(list((tmp_path / "bpu" / place).iterdir())) > 3


def test_a_full_size_model_has_no_conv_outside_the_limits(tmp_path):
    settings = u2pp(512, 12, heads=8, input_layer="conv2d8", pos_enc_layer_type="no_pos", cnn_module_kernel=15)
    settings["encoder_conf"]["selfattention_layer_type"] = "selfattn"
    portamento.convert(experiment(tmp_path / "big", settings), tmp_path / "bpu", "bpu", verify=False)
    for name in ("encoder", "ctc"):
        model = onnx.load(tmp_path / f"bpu/{name}.onnx")
        assert model.opset_import[0].version == 11 and model.ir_version <= 7
        weights = {tensor.name: tensor.dims for tensor in model.graph.initializer}
        kernels = np.array([weights[node.input[1]] for node in model.graph.node if node.op_type == "Conv"])
        assert kernels[:, :2].max() <= 2048 and kernels[:, 2:].max() <= 7 and kernels[:, 1:].prod(1).max() <= 32_768
        found = cli_json("lint", tmp_path / f"bpu/{name}.onnx", "--for", "xj3", status=int(name == "ctc"))
        assert {one["operator"] for one in found["findings"] if one["kind"] != "cpu"} <= {"Concat"}


PLAIN = {"input_layer": "conv2d8", "pos_enc_layer_type": "no_pos", "selfattention_layer_type": "selfattn"}
PLAIN |= {"cnn_module_norm": "batch_norm", "cnn_module_kernel": 4}
REWRITES = {
    "a long depthwise kernel": {"cnn_module_kernel": 15},
    "a wide feed-forward": {"linear_units": 2100},
    "conv2d": {"input_layer": "conv2d"},
    "conv2d6": {"input_layer": "conv2d6"},
    "a layer-norm conv module": {"cnn_module_norm": "layer_norm"},
    "absolute positions": {"pos_enc_layer_type": "abs_pos"},
    "relative positions": {"pos_enc_layer_type": "rel_pos", "selfattention_layer_type": "rel_selfattn"},
}


def test_a_long_chunk_s_sigmoids_are_split_and_still_right(tmp_path):
    source = experiment(tmp_path / "source", u2pp(192, 1, 20, 256, 2, **PLAIN))
    assert portamento.convert(source, tmp_path / "bpu", "bpu", chunk_size=48, left_chunks=1).levels.outputs == "passed"
    assert sum(node.op_type == "Sigmoid" for node in onnx.load(tmp_path / "bpu/encoder.onnx").graph.node) == 8
    assert cli_json("lint", tmp_path / "bpu/encoder.onnx", "--for", "xj3")["passed"]


@pytest.mark.parametrize("rewrite", REWRITES)
def test_each_bpu_rewrite_alone(tmp_path, rewrite):
    source = experiment(tmp_path / "source", u2pp(16, 2, 20, 32, 2, **PLAIN | REWRITES[rewrite]))
    before = (source / "final.pt").read_bytes()
    result = portamento.convert(source, tmp_path / "bpu", "bpu", **CHUNKS)
    assert result.levels.outputs == "passed" and (source / "final.pt").read_bytes() == before
    assert any("no longer fits" in note for note in result.notes) == ("conv2d" in rewrite or "positions" in rewrite)


def rerouted(path, name, nodes, constants):
    """Pass a graph's input through `nodes`, the last of which gives `changed`."""
    model = onnx.load(path)
    for node in model.graph.node:
        node.input[:] = ["changed" if one == name else one for one in node.input]
    for node in reversed(nodes):
        model.graph.node.insert(0, node)
    model.graph.initializer.extend(numpy_helper.from_array(values, key) for key, values in constants.items())
    onnx.save(model, path)


@pytest.mark.parametrize("fault", ["keys and values swapped", "no mask", "another layer's conv cache"])
@pytest.mark.parametrize("target", ["onnx", "bpu"])
def test_a_broken_stream_fails(shared, exported, tmp_path, target, fault):
    path = shutil.copytree(exported / target, tmp_path / "port") / "encoder.onnx"
    if fault == "no mask":
        either = [helper.make_node("Or" if target == "onnx" else "Max", ["att_mask", "one"], ["changed"])]
        rerouted(path, "att_mask", either, {"one": np.ones(1, bool if target == "onnx" else np.float32)})
    else:
        name = "att_cache" if "keys" in fault else "cnn_cache"
        axis = 2 if target == "bpu" else 3 if "keys" in fault else 0
        size = next(one.shape for one in onnxruntime.InferenceSession(path).get_inputs() if one.name == name)[axis]
        turned = [helper.make_node("Gather", [name, "order"], ["changed"], axis=axis)]
        rerouted(path, name, turned, {"order": np.roll(np.arange(size), size // 2)})
    wrong = cli_json("verify", shared / "wenet/u2pp", path.parent, status=1)["first_divergence"]
    assert "encoder.encoders.0" in wrong["layer"]
    assert "chunk" in wrong["case"] + wrong["layer"]


def test_sherpa_onnx_decodes_a_trained_model(learned, tmp_path):
    folder = learned[0]
    result = portamento.convert(folder / "wenet", tmp_path / "port", "sherpa-onnx", chunk_size=4, left_chunks=4)
    assert any("features differ" in note for note in result.notes)
    tokens, whole, streaming = (
        str(tmp_path / "port" / n) for n in ("tokens.txt", "model.onnx", "model-streaming.onnx")
    )
    offline = sherpa_onnx.OfflineRecognizer.from_wenet_ctc(whole, tokens)
    online = sherpa_onnx.OnlineRecognizer.from_wenet_ctc(tokens, streaming, chunk_size=4, num_left_chunks=4)
    samples = soundfile.read(folder / "0.wav", dtype="float32")[0]
    stream = offline.create_stream()
    stream.accept_waveform(16_000, samples)
    offline.decode_stream(stream)
    assert stream.result.text.strip().startswith("THE SINGER")
    stream = online.create_stream()
    stream.accept_waveform(16_000, samples)
    stream.input_finished()
    while online.is_ready(stream):
        online.decode_stream(stream)
    assert online.get_result(stream).startswith("THE SING")


@pytest.mark.parametrize("target", ["onnx", "sherpa-onnx", "bpu"])
def test_an_export_transcribes_and_traces_as_its_source(shared, exported, tmp_path, target):
    soundfile.write(clip := tmp_path / "clip.wav", bundled_clip(16_000).samples[:26_320], 16_000)
    said = [
        cli_json("transcribe", model, clip, *FLAGS)["results"] for model in (shared / "wenet/u2pp", exported / target)
    ]
    assert said[0][0]["text"] and said[0][0]["text"] == said[1][0]["text"]
    cli("trace", exported / target, "-o", tmp_path / "trace")
    assert any("encoder.encoders.1" in name for name in load_file(tmp_path / "trace"))


def test_units_that_a_spreadsheet_saved_with_commas_fail(shared, exported, tmp_path):
    folder = shutil.copytree(exported / "sherpa-onnx", tmp_path / "port")
    (folder / "tokens.txt").write_bytes((folder / "tokens.txt").read_bytes().replace(b" ", b","))
    (fault,) = portamento.verify(shared / "wenet/u2pp", folder, vary="none").divergences
    assert fault.layer == "tokens.txt" and "line 1 is" in fault.evidence[0]


def test_the_runtime_takes_a_short_last_chunk(shared, exported):
    feats = load_file(shared / "wenet/u2pp/expected.safetensors")["stream.feats"][:, :11]
    session = onnxruntime.InferenceSession(exported / "onnx/encoder.onnx")
    shapes = {one.name: one.shape for one in session.get_inputs()}
    feed = {"chunk": feats, "offset": np.array(12), "required_cache_size": np.array(12)}
    feed |= {"att_mask": np.arange(14).reshape(1, 1, -1) >= 12, "att_cache": np.zeros((2, 2, 12, 32), np.float32)}
    feed |= {"cnn_cache": np.zeros(shapes["cnn_cache"], np.float32)}
    caches, mask = (torch.from_numpy(feed[n]) for n in ("att_cache", "cnn_cache")), torch.from_numpy(feed["att_mask"])
    model = portamento.load_model(shared / "wenet/u2pp")
    wanted = model.encoder.forward_chunk(torch.from_numpy(feats), 12, 12, *caches, mask)[0].detach().numpy()
    close(session.run(None, {name: feed[name] for name in shapes})[0], wanted)


@pytest.mark.parametrize("target", ["onnx", "sherpa-onnx"])
def test_int8_reports_its_cost(learned, tmp_path, target):
    result = portamento.convert(learned[0] / "wenet", tmp_path / "port", target, quantize="int8", **CHUNKS)
    assert result and result.cost.fraction <= result.cost.budget
    path = tmp_path / "port" / ("encoder.onnx" if target == "onnx" else "model.onnx")
    assert "MatMulInteger" in {node.op_type for node in onnx.load(path).graph.node}


def test_a_model_that_can_not_stream_exports_whole(shared, tmp_path):
    assert portamento.convert(shared / "wenet/aishell_2021", tmp_path / "port", "onnx")


@pytest.mark.parametrize(
    ("case", "flags", "reason"),
    [
        ("aishell_2021", ("--to", "onnx", *FLAGS), "causal"),
        ("aishell_2021", ("--to", "bpu"), "causal"),
        ("u2pp", ("--to", "onnx", "--chunk-size", 0), "positive"),
        ("u2pp", ("--to", "bpu", "--left-chunks", -1), "fixed size"),
        ("u2pp", ("--to", "bpu", "--quantize", "int8"), "quantize"),
    ],
)
def test_what_a_target_can_not_hold_is_refused(shared, tmp_path, case, flags, reason):
    assert reason in refusal("convert", shared / "wenet" / case, tmp_path / "port", *flags)
    assert not (tmp_path / "port").exists()


def test_lint_names_the_nodes_of_any_graph(tmp_path):
    net = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3), torch.nn.Conv2d(4, 4, (1, 9)), torch.nn.Softmax(1))
    torch.onnx.export(net, torch.zeros(1, 4, 12, 12), tmp_path / "net.onnx", opset_version=11, dynamo=False)
    found = cli_json("lint", tmp_path / "net.onnx", "--for", "xj3", status=1)
    kinds = {one["node"]: one["kind"] for one in found["findings"]}
    assert kinds["/1/Conv"] == "limit" and kinds["/2/Softmax"] == "cpu" and "/0/Conv" not in kinds
    assert found["bpu_share"] == pytest.approx(14_400 / (14_400 + 2880 + 80))
