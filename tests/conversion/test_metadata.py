"""What a checkpoint's file holds besides tensors."""

import json

import onnx
import pytest
import torch
from conversion.folders import fates, wav2vec2
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import cli_json

import portamento

LORA = {"format": "mlx", "lora_adapter_metadata": '{"lora_alpha": 64}', "作者": "é"}


def saved(path, metadata, names="ab"):
    save_file({name: torch.ones(4, 4) for name in names}, path, metadata)
    return path


def metadata_of(path):
    return safe_open(path, "pt").metadata()


def test_it_survives_a_cast_and_sharding_and_joining(tmp_path):
    source = saved(tmp_path / "a.safetensors", LORA)
    portamento.convert(source, tmp_path / "shards", "safetensors", dtype="bfloat16", shard_size=40)
    assert [metadata_of(path) for path in (tmp_path / "shards").glob("*.safetensors")] == [LORA, LORA]
    assert metadata_of(portamento.convert(tmp_path / "shards", tmp_path / "b", "safetensors").output) == LORA


def test_every_shard_and_the_index_have_their_say(tmp_path):
    saved(tmp_path / "1.safetensors", {"step": "1"}, "a")
    saved(tmp_path / "2.safetensors", {"step": "2", "only": "here"}, "b")
    index = {"metadata": {"total_size": 128, "rank": 8}, "weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    found = metadata_of(portamento.convert(tmp_path, tmp_path / "out/b", "safetensors").output)
    assert found == {"format": "pt", "rank": "8", "step": "1", "step (2.safetensors)": "2", "only": "here"}


@pytest.mark.parametrize("target", ["torch", "npz", "pdparams", "msgpack"])
def test_a_container_without_a_place_for_it_names_it(tmp_path, target):
    result = portamento.convert(saved(tmp_path / "a", LORA), tmp_path / "b", target)
    assert fates(result, "metadata")["lora_adapter_metadata"] == "dropped" and "作者" in " ".join(result.notes)


def test_what_would_be_untrue_of_the_port_is_left_out(tmp_path):
    first = saved(tmp_path / "a", {"modelspec.hash_sha256": "0x1", "step": "1", "licence": "MIT"})
    second = saved(tmp_path / "b", {"step": "2"})
    assert "modelspec.hash_sha256" in metadata_of(portamento.convert(first, tmp_path / "c", "safetensors").output)
    result = portamento.convert([first, second], tmp_path / "d", "safetensors", average=True)
    assert metadata_of(result.output) == {"format": "pt", "licence": "MIT"}
    assert fates(result, "metadata")["1:step"] == fates(result, "metadata")["1:modelspec.hash_sha256"] == "dropped"


def test_a_librarys_folder_keeps_it_and_says_its_own_format(tmp_path):
    weights = wav2vec2(tmp_path / "model") / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(weights).items()}, weights, LORA)
    port = portamento.convert(weights.parent, tmp_path / "port", "transformers", verify=False).output
    assert metadata_of(port / "model.safetensors") == LORA | {"format": "pt"}


def test_other_containers_metadata(tmp_path):
    weight = onnx.numpy_helper.from_array(torch.ones(2).numpy(), "w")
    graph = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weight]), doc_string="a VAD")
    onnx.helper.set_model_props(graph, {"sample_rate": "8000"})
    onnx.save(graph, tmp_path / "a.onnx")
    port = portamento.convert(tmp_path / "a.onnx", tmp_path / "a", "safetensors").output
    assert metadata_of(port) == {"format": "pt", "sample_rate": "8000", "doc_string": "a VAD"}

    script = torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2))
    torch.jit.save(script, tmp_path / "b.jit", _extra_files={"labels": "a b", "pieces": b"\xff"})
    result = portamento.convert(tmp_path / "b.jit", tmp_path / "b", "safetensors")
    assert metadata_of(result.output)["labels"] == "a b" and fates(result, "metadata")["pieces"] == "dropped"

    torch.save({"state_dict": {"w": torch.ones(2)}, "epoch": 0, "config": {"rate": 8000}}, tmp_path / "c.pt")
    result = portamento.convert(tmp_path / "c.pt", tmp_path / "c", "torch")
    assert fates(result, "metadata") == {"epoch": "dropped", "config": "dropped"}


def test_diff_names_metadata_that_differs(tmp_path):
    a = saved(tmp_path / "a.safetensors", {"alpha": "64", "step": "5", "author": "me"})
    found = cli_json("diff", a, saved(tmp_path / "b.safetensors", {"alpha": "1", "step": "5"}))
    assert found["equal"] and found["notes"] == ["Metadata that differs: alpha.", "Metadata only in A: author."]
    assert not cli_json("diff", a, a)["notes"]
