"""Exports as their runtimes will meet them: an old onnxruntime, the BPU's int8, and a stream's start."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from support import cli, cli_json, close

import portamento
from portamento.backends.onnx.builder import Graph
from portamento.backends.onnx.fixed_scales import InInt8
from portamento.backends.onnx.layers import INT8_FRAMES
from portamento.families.wenet import bpu_graph, onnx_export, onnx_graph
from portamento.families.wenet.bpu_graph import BpuGraph
from testbed.conformer import experiment, u2pp

CHUNKS = {"chunk_size": 4, "left_chunks": 2}
INT8 = {"quantize": "int8", "budget": 1}
SMALL = {"macaron_style": False}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return experiment(tmp_path_factory.mktemp("consumers") / "source", u2pp(8, 1, 8, 8, 2, **SMALL) | {"decoder": None})


@pytest.fixture
def quick(short_speech):
    return {"audio": short_speech, "vary": "none"}


def first_revision(folder):
    for path in folder.glob("*.onnx"):
        model = onnx.load(path)
        entry = next(entry for entry in model.metadata_props if entry.key == "portamento")
        added = ("revision", "tokenizer", "tokenizer_stated", "connect_symbol")
        entry.value = json.dumps({key: value for key, value in json.loads(entry.value).items() if key not in added})
        onnx.save(model, path)


def test_every_int8_scheme_is_within_the_opset_of_wenets_runtime(source, tmp_path, quick, monkeypatch):
    quantise = onnx_export.quantise

    def by_frame(*arguments):
        precision, choice = quantise(*arguments)
        return replace(precision, schemes=precision.schemes | {"ctc.ctc_lo": INT8_FRAMES}), choice

    monkeypatch.setattr(onnx_export, "quantise", by_frame)
    assert portamento.convert(source, tmp_path / "port", "onnx", **INT8, **quick).levels.outputs == "passed"
    models = [onnx.load(path) for path in (tmp_path / "port").glob("*.onnx")]
    assert {(model.ir_version, model.opset_import[0].version) for model in models} == {(8, 17)}
    assert {"MatMulInteger", "ReduceMax"} <= {node.op_type for model in models for node in model.graph.node}


def test_opset_18_fails_but_for_an_export_of_the_first_revision(source, tmp_path, quick, monkeypatch):
    monkeypatch.setattr(onnx_graph, "OPSET", 18)
    portamento.convert(source, tmp_path / "port", "onnx", verify=False, **INT8, **quick)
    assert "opset 18, not 17" in portamento.verify(source, tmp_path / "port", **quick).first_divergence.evidence[0]
    first_revision(tmp_path / "port")
    verdict = portamento.verify(source, tmp_path / "port", budget=1, **quick)
    assert verdict and any("1.13.1" in note for note in verdict.notes)


def test_the_bpus_mask_survives_int8_and_the_cost_is_said(source, tmp_path, quick):
    result = portamento.convert(source, tmp_path / "port", "bpu", **CHUNKS, **quick)
    (note,) = (note for note in result.notes if "every tensor rounded to int8" in note)
    assert result and 15 < float(note.partition("SNR ")[2].split()[0]) < 50
    assert cli_json("lint", tmp_path / "port/encoder.onnx", "--for", "xj3")["passed"]
    assert any("start a stream at position 8" in note for note in result.notes)
    (tmp_path / "port/calibration/att_mask/0000.bin").write_bytes(b"cut")
    assert any("not simulated" in note for note in portamento.verify(source, tmp_path / "port", **quick).notes)


def test_a_mask_that_is_added_fails_in_int8_but_for_an_export_of_the_first_revision(
    source, tmp_path, quick, monkeypatch
):
    def added(self, scores, _):
        return (scores + terms[0]).apply("Softmax", axis=3)

    def as_a_term(mask, _):
        terms.append((mask + np.full((1, 2, 4, 12), -1, np.float32)) * np.full((1, 1, 1, 1), 1e9, np.float32))

    terms = []
    monkeypatch.setattr(BpuGraph, "masked_softmax", added)
    monkeypatch.setattr(bpu_graph.Value, "cast", as_a_term)
    portamento.convert(source, tmp_path / "port", "bpu", verify=False, **CHUNKS, **quick)
    wrong = portamento.verify(source, tmp_path / "port", **quick).first_divergence
    assert (wrong.cause, wrong.layer) == ("range too wide for int8", "encoder.encoders.0.self_attn")
    assert "In int8" in cli("lint", tmp_path / "port/encoder.onnx", "--for", "xj3", status=1).stdout
    first_revision(tmp_path / "port")
    verdict = portamento.verify(source, tmp_path / "port", **quick)
    assert verdict and any("mask won't survive" in note for note in verdict.notes)


def test_the_masked_softmax_is_torchs_however_high_the_hidden_scores(tmp_path):
    built = BpuGraph(None, {}, 4)
    graph, shape = built.graph, (1, 2, 4, 12)
    graph.output("y", built.masked_softmax(graph.input("x", shape), graph.input("seen", shape, bool)), shape)
    graph.save(tmp_path / "softmax.onnx")
    session, random = portamento.load_model(tmp_path / "softmax.onnx"), np.random.default_rng(0)
    for spread in (0.01, 1, 30, 1000):
        seen = np.broadcast_to(np.arange(12) >= random.integers(12), shape).copy()
        scores = (random.normal(0, spread, shape) + 500 * ~seen).astype(np.float32)
        wanted = torch.from_numpy(scores).masked_fill(torch.from_numpy(~seen), -torch.inf).softmax(3)
        close(session.run(None, {"x": scores, "seen": seen})[0], wanted, 1e-6)


def test_the_simulation_rounds_as_torchs_fake_quantiser_does(tmp_path):
    random, graph = np.random.default_rng(0), Graph(11)
    kernel = (random.normal(size=(3, 4, 1, 1)) * [[[[1]]], [[[0.01]]], [[[5]]]]).astype(np.float32)
    graph.output("y", graph.input("x", (1, 4, 1, 9)).apply("Conv", graph.constant("w", kernel)), (1, 3, 1, 9))
    graph.save(tmp_path / "conv.onnx")
    x, weight = torch.from_numpy(random.normal(size=(1, 4, 1, 9)).astype(np.float32)), torch.from_numpy(kernel)

    def rounded(values, calibration):
        return torch.fake_quantize_per_tensor_affine(values, float(calibration.abs().max()) / 127, 0, -128, 127)

    steps, zeros = weight.abs().amax((1, 2, 3)) / 127, torch.zeros(3, dtype=torch.int32)
    small = torch.fake_quantize_per_channel_affine(weight, steps, zeros, 0, -128, 127)
    wanted = rounded(torch.conv2d(rounded(1.5 * x, x), small), torch.conv2d(x, weight))
    close(InInt8(tmp_path / "conv.onnx", [{"x": x.numpy()}]).run({"x": 1.5 * x.numpy()})[0], wanted, 1e-5)


CAUSAL = torch.full((6, 6), -torch.inf).triu(1)
MASKINGS = {  # how the scores are masked, and the operator that is blamed
    "added": (lambda x, mask: x + (1 - mask) * -1e9, "Add"),
    "added, as BERT does": (lambda x, mask: x + (1 - mask) * -10_000.0, "Add"),
    "taken away": (lambda x, mask: x - (1 - mask) * 1e30, "Sub"),
    "a causal table": (lambda x, mask: x * mask + CAUSAL, "Add"),
    "chosen, and then added": (lambda x, mask: x + torch.zeros_like(x).masked_fill(mask == 0, -3e38), "Add"),
    "filled in, and then scaled": (lambda x, mask: x.masked_fill(mask == 0, -1e9) * 0.125, "Mul"),
    "filled in on the CPU": (lambda x, mask: x.masked_fill(mask == 0, -torch.inf), None),
    "a small term": (lambda x, mask: x + (1 - mask) * -30, None),
    "no mask, but a large gain and a clamp": (lambda x, mask: (x * 32_768).clamp(min=-1e9) * mask, None),
}


@pytest.mark.parametrize("masking", MASKINGS)
def test_lint_finds_a_range_that_int8_can_not_hold_in_anyones_graph(tmp_path, masking):
    masked, blamed = MASKINGS[masking]

    class Attention(torch.nn.Module):
        def forward(self, x, mask):
            return masked(x, mask).softmax(3) + x

    inputs = (torch.zeros(1, 2, 6, 6), torch.ones(1, 2, 6, 6))
    torch.onnx.export(Attention(), inputs, tmp_path / "net.onnx", opset_version=11, dynamo=False)
    found = cli_json("lint", tmp_path / "net.onnx", "--for", "xj3", status=1 if blamed else 0)["findings"]
    assert [one["operator"] for one in found if one["kind"] == "int8"] == ([blamed] if blamed else [])


@pytest.mark.parametrize("positions", ["rel_pos", "no_pos"])
def test_the_start_of_a_stream_is_mentioned_only_where_it_shows(tmp_path, short_speech, positions):
    source = experiment(tmp_path / "source", u2pp(8, 1, 8, 8, 2, pos_enc_layer_type=positions))
    notes = portamento.convert(source, tmp_path / "port", "onnx", verify=False, **CHUNKS).notes
    assumed = cli_json("transcribe", tmp_path / "port", short_speech)["assumptions"]
    model, feats = portamento.load_model(source), torch.randn(1, 19, 80) * 4 + 12
    first, second = (model.encoder.forward_chunk(feats, offset, 8, None, None)[0] for offset in (0, 8))
    shows = not torch.equal(first, second)
    assert shows == (positions == "rel_pos")
    assert any("start a stream" in note for note in notes) == shows
    assert any("start a stream" in one["reason"] for one in assumed) == shows
    (tmp_path / "list.csv").write_text(f"{short_speech},a b")
    scored = cli_json("evaluate", tmp_path / "port", "--manifest", tmp_path / "list.csv")
    assert any("start a stream" in note for note in scored["notes"]) == shows


def test_a_model_of_128_mel_bins_is_exported_with_the_flags_that_its_runtime_needs(tmp_path, quick):
    settings = u2pp(8, 1, 8, 8, 2, **SMALL) | {"input_dim": 128, "dataset_conf": {"fbank_conf": {"num_mel_bins": 128}}}
    result = portamento.convert(experiment(tmp_path / "source", settings), tmp_path / "port", "onnx", **quick)
    assert result.levels.outputs == "passed" and any("--num_bins 128" in note for note in result.notes)
