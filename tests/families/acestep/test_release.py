import csv
import json

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import ROOT, all_bits, bits, cli, cli_json, edit_json, refusal
from tiny import small_dcae

import portamento
from portamento.families.acestep.family import AceStepFamily
from portamento.model import LoadOptions
from portamento.tensors import Checkpoint, ops
from portamento.tensors.dtypes import FLOAT32
from testbed.weights import shaken

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def training(tmp_path):
    model = small_dcae()
    state = {f"vae.{name}": tensor for name, tensor in model.state_dict().items()} | {"critic.weight": torch.ones(3)}
    torch.save({"state_dict": state}, tmp_path / "train.ckpt")
    model.save_config(tmp_path / "settings")
    return tmp_path / "train.ckpt", "--take", "vae", "--config", tmp_path / "settings/config.json"


def test_a_component_is_released_for_diffusers_and_its_cost_measured(training, tmp_path):
    result = cli_json("convert", *training, tmp_path / "out", "--to", "diffusers", "--dtype", "bfloat16")
    assert set(result["levels"].values()) == {"passed"} and 20 < result["cost"]["snr_db"] < 60
    loaded = diffusers.AutoencoderDC.from_pretrained(tmp_path / "out", torch_dtype=torch.bfloat16)
    assert all_bits(loaded.state_dict()) == all_bits(small_dcae().bfloat16().state_dict())
    cli("convert", tmp_path / "out", tmp_path / "again", "--to", "diffusers", "--shard-size", "40kB")
    assert len(list((tmp_path / "again").glob("*.safetensors"))) > 1
    tight = cli_json(
        "convert", *training, tmp_path / "no", "--to", "diffusers", "--dtype", "bf16", "--budget", "1e-4", status=1
    )
    assert tight["levels"]["outputs"] == "passed" and tight["first_divergence"]["cause"] == "cost over budget"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"latent_channels": 8}, ("latent_channels = 8", "fit 4", "(4, 16, 3, 3)", "(8, 16, 3, 3)")),
        ({"encoder_layers_per_block": [1, 3]}, ("has no source", "encoder_layers_per_block.1 = 3")),
    ],
)
def test_a_config_that_disagrees_names_the_setting(training, tmp_path, change, words):
    edit_json(training[-1], **change)
    message = refusal("convert", *training, tmp_path / "out", "--to", "diffusers")
    assert all(word in message for word in words), message


def test_a_class_that_is_not_installed_is_written_at_level_1(training, tmp_path):
    edit_json(training[-1], _class_name="MyOwnCodec")
    result = cli_json("convert", *training, tmp_path / "out", "--to", "diffusers")
    assert result["levels"] == {"weights": "passed", "outputs": "not_run", "task": "not_run"}
    assert "--config" in refusal("convert", *training[:3], tmp_path / "other", "--to", "diffusers")


def test_a_transformers_folder_with_tied_weights_needs_no_flags(tmp_path):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 20}
    sizes |= {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in (("attention_heads", 2), ("ffn_dim", 8))}
    model = shaken(transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes)))
    model.save_pretrained(tmp_path / "in")
    result = portamento.convert(tmp_path / "in", tmp_path / "out", "transformers", dtype="float16")
    assert result.levels.outputs == "passed" and (tmp_path / "out/generation_config.json").exists()
    loaded = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path / "out")
    assert all_bits(loaded.state_dict()) == all_bits(model.half().state_dict())
    assert portamento.verify(tmp_path / "in", tmp_path / "out").levels.weights == "passed"


@pytest.fixture(scope="module")
def true_shapes(shared):
    with (shared / "ace-step/checkpoint_tensors.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return {row["name"]: tuple(map(int, row["shape"].replace("?", "2").split("x"))) for row in rows}


def test_the_true_shapes_give_the_released_configs(shared, true_shapes, tmp_path):
    tensors = {name: ops.constant(shape, FLOAT32) for name, shape in true_shapes.items()}
    configs = AceStepFamily().read(Checkpoint(tensors, "torch", tmp_path / "x"), LoadOptions()).config
    released = [
        json.loads((shared / f"ace-step/{name}.config.json").read_text()) for name in ("transformer", "dcae", "vocoder")
    ]
    assert list(configs.values()) == released


@pytest.fixture
def ace_state(true_shapes):
    """Every real name, with a small real DCAE and the other shapes cut down."""
    torch.manual_seed(0)
    state = {name: torch.randn([min(n, 3) for n in shape]) for name, shape in true_shapes.items()}
    state = {name: t for name, t in state.items() if not name.startswith(("vae.encoder", "vae.decoder"))}
    return state | {f"vae.{name}": tensor for name, tensor in small_dcae().state_dict().items()}


def test_ace_step_is_split_and_every_tensor_accounted_for_once(ace_state, tmp_path):
    torch.save(ace_state | {"odd_one": torch.ones(1)}, tmp_path / "in")
    result = portamento.convert(tmp_path / "in", tmp_path / "out", "ace-step", dtype="bfloat16", options={"run": True})
    assert result.levels.outputs == "passed"
    assert sorted(name for entry in result.ledger for name in entry.sources) == sorted([*ace_state, "odd_one"])
    dropped = {entry.sources[0]: entry.reason for entry in result.ledger if entry.action == "dropped"}
    assert len(dropped) == 743 and dropped["odd_one"] == "it belongs to no component"
    assert len(load_file(tmp_path / "out/ace_step_transformer" / WEIGHTS)) == 874
    vocoder = load_file(tmp_path / "out/music_vocoder" / WEIGHTS)
    assert len(vocoder) == 713
    for name, tensor in vocoder.items():
        source = ace_state[f"vae.vocoder.{name}"]
        assert bits(tensor) == bits(source if name.startswith("mel_transform") else source.bfloat16())


def test_a_lone_vocoder_and_a_missing_tensor(ace_state, tmp_path):
    vocoder = {name.removeprefix("vae.vocoder."): t for name, t in ace_state.items() if name.startswith("vae.vocoder.")}
    torch.save(
        {n.replace(".weight_g", ".parametrizations.weight.original0"): t for n, t in vocoder.items()}, tmp_path / "in"
    )
    cli("convert", tmp_path / "in", tmp_path / "out", "--to", "ace-step")
    assert all_bits(load_file(tmp_path / "out/music_vocoder" / WEIGHTS)) == all_bits(vocoder)
    del ace_state["transformers.transformer_blocks.7.attn.to_k.bias"]
    torch.save(ace_state, tmp_path / "in")
    assert "23 of the 24" in refusal("convert", tmp_path / "in", tmp_path / "other", "--to", "ace-step")


def test_the_documented_recipe_composes_dcae_and_vocoder(ace_state, tmp_path):
    torch.save(ace_state, tmp_path / "in")
    example = ROOT / "examples/ace-step-compose"
    flags = ("--to", "diffusers", "--config", example.with_suffix(".json"))
    cli("convert", tmp_path / "in", tmp_path / "one", *flags, "--recipe", example.with_suffix(".yaml"))
    cli("convert", tmp_path / "in", tmp_path / "split", "--to", "ace-step")
    cli(
        "convert",
        f"dcae={tmp_path}/split/music_dcae_f8c8",
        f"vocoder={tmp_path}/split/music_vocoder",
        tmp_path / "two",
        *flags,
    )
    expected = {f"dcae.{name}": tensor for name, tensor in small_dcae().state_dict().items()}
    expected |= {name.removeprefix("vae."): t for name, t in ace_state.items() if name.startswith("vae.vocoder.")}
    for folder in ("one", "two"):
        assert all_bits(load_file(tmp_path / folder / WEIGHTS)) == all_bits(expected)
