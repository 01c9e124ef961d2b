"""mlx-whisper's folder: written without MLX, and read whoever converted it."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import all_bits, cli_json, close, edit_json, refusal, without

import portamento
from portamento.backends.mlx import affine
from portamento.families import FAMILIES
from portamento.formats.reading import open_checkpoint
from portamento.model import LoadOptions
from portamento.tensors import Held
from portamento.verification.originals import rounds_to

pytest.importorskip("whisper.model")
mlx_whisper = pytest.importorskip("mlx_whisper")

import mlx.core as mx  # noqa: E402
import openai_models as models  # noqa: E402

TABLE = "encoder._positional_embedding"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """With OpenAI's table: the sinusoids, rounded to float16."""
    return models.with_positions(tmp_path_factory.mktemp("source"), lambda table: table.half())


@pytest.fixture(scope="module")
def theirs(source, tmp_path_factory):
    return models.saved_by_mlx(source, tmp_path_factory.mktemp("theirs") / "mlx", group_size=32, bits=6)


def weights_in(folder):
    return load_file(folder / "weights.safetensors")


def artifact_of(folder):
    family = FAMILIES["whisper"]
    return family.artifact(family.read(open_checkpoint(folder), LoadOptions()))


def awkward_matrix(dtype):
    weight = np.random.default_rng(0).normal(0, 0.1, (600, 128))
    weight[0], weight[1], weight[2] = 0, 0.3, np.abs(weight[2]) + 1
    weight[3:200] *= np.logspace(-8, 2, 197)[:, None]
    return weight.astype(np.float32), weight.astype(np.float32).astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("bits", [4, 8])
def test_quantising_gives_the_bits_of_mlx(bits, dtype):
    exact, weight = awkward_matrix(dtype)
    ours = {n: tensor.read() for n, tensor in enumerate(affine.quantised(Held(exact), weight.dtype, bits, 64, "w"))}
    assert all_bits(ours) == all_bits(dict(enumerate(map(np.array, mx.quantize(mx.array(weight), 64, bits)))))


@pytest.mark.parametrize("value", [np.nan, 1e6])
def test_a_weight_that_float16_cannot_hold_is_not_quantised(value):
    exact, weight = awkward_matrix("float16")
    exact[400, 7] = value
    with pytest.raises(portamento.PortamentoError, match="can't be quantised"):
        affine.quantised(Held(exact), weight.dtype, 4, 64, "w")[0].read()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("bits", affine.BITS)
def test_any_grid_is_read_and_stands_for_its_own_weights_alone(bits, dtype):
    exact, weight = awkward_matrix(dtype)
    words, scales, biases = mx.quantize(mx.array(weight), 32, bits)
    read = affine.dequantised(*(Held(np.array(part)) for part in (words, scales, biases)), bits)
    wanted = mx.dequantize(words, scales.astype(mx.float32), biases.astype(mx.float32), 32, bits)
    close(read.read(), np.array(wanted), 1e-5)
    assert rounds_to(exact, read)
    exact[300, 5] += 2 * abs(scales[300, 0].item())
    assert not rounds_to(exact, read)


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_the_folder_is_what_mlx_itself_saves_with_the_sources_heads(source, bits, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    edit_json(folder / "generation_config.json", alignment_heads=[[0, 1]])
    portamento.convert(folder, tmp_path / "ours", "mlx", quantize=bits and f"int{bits}", verify=False)
    wanted = models.saved_by_mlx(source, tmp_path / "theirs", **({"group_size": 64, "bits": bits} if bits else {}))
    heads = {"alignment_heads": np.array([[0, 1]])}
    assert all_bits(weights_in(tmp_path / "ours")) == all_bits(weights_in(wanted) | heads)
    assert artifact_of(tmp_path / "ours").model.config.carried["mlx"].settings == (
        artifact_of(wanted).model.config.carried["mlx"].settings
    )


def test_anothers_quantised_folder_passes_in_the_real_runtime(source, theirs):
    verdict = cli_json("verify", source, theirs, "--vary", "none", "--budget", "0.5", "--require", "task")
    assert set(verdict["levels"].values()) == {"passed"}


def test_a_folder_is_read_and_written_with_no_framework(theirs, tmp_path):
    arguments = ("convert", theirs, tmp_path / "out", "--to", "mlx", "--quantize", "int8", "--no-verify")
    done = without(("mlx", "mlx_whisper", "torch", "transformers"), *arguments)
    assert done.returncode == 0, done.stderr


def test_trained_positions_reach_the_runtime_with_its_default_arguments(tmp_path):
    source = models.with_trained_positions(tmp_path / "source", 0.3)
    result = portamento.convert(source, tmp_path / "out", "mlx", verify=False)
    assert any("positions were trained" in note for note in result.notes)
    model = mlx_whisper.load_models.load_model(str(tmp_path / "out"), mx.float16)
    encoded = model.embed_audio(mx.array(models.FEATURES.numpy()).swapaxes(1, 2).astype(mx.float16))
    close(model.logits(mx.array([models.TOKENS]), encoded), models.logits_of(source), 0.01)
    short = {"language": "en", "sample_len": 2, "temperature": 0, "without_timestamps": True}
    assert mlx_whisper.transcribe(models.SPEECH, path_or_hf_repo=str(tmp_path / "out"), **short)["text"]


@pytest.mark.parametrize(
    ("change", "trained"),
    [
        (lambda table: table, False),
        (lambda table: table.half().bfloat16(), False),
        (lambda table: table * 0.9999, True),
    ],
)
def test_rounded_sinusoids_are_told_from_barely_trained_ones(change, trained, tmp_path):
    portamento.convert(models.with_positions(tmp_path / "source", change), tmp_path / "out", "mlx", verify=False)
    assert (TABLE in weights_in(tmp_path / "out")) == trained


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda folder: models.with_trained_positions(folder, 1e-4), "trained positions dropped"),
        (lambda folder: models.shallow(folder, tie_word_embeddings=False), "untied output layer dropped"),
    ],
)
def test_what_mlxs_converter_loses_in_silence_fails(make, cause, tmp_path):
    source = make(tmp_path / "source")
    verdict = cli_json("verify", source, models.saved_by_mlx(source, tmp_path / "mlx"), "--vary", "none", status=1)
    assert verdict["first_divergence"]["cause"] == cause


@pytest.mark.parametrize("name", ["weights.npz", "model.safetensors"])
def test_the_weights_may_have_another_name(theirs, name, tmp_path):
    shutil.copy(theirs / "config.json", tmp_path)
    weights = weights_in(theirs)
    if name == "weights.npz":
        np.savez(tmp_path / name, **weights)
    else:
        save_file(weights, tmp_path / name)
    artifact = artifact_of(tmp_path)
    assert any("can't find" in note for note in artifact.notes) == (name == "model.safetensors")
    assert np.array_equal(artifact.native().decoder.token_embedding.weight, weights["decoder.token_embedding.weight"])


def test_what_stops_the_runtime_is_a_defect(theirs, tmp_path):
    assert not artifact_of(theirs).defects()
    folder = shutil.copytree(theirs, tmp_path / "mlx")
    edit_json(folder / "config.json", torch_dtype="float16")
    save_file(weights_in(theirs) | {"alignment_heads": np.array([[25, 6]])}, folder / "weights.safetensors")
    unknown, heads = artifact_of(folder).defects()
    assert "torch_dtype" in unknown.evidence[0] and heads.cause == "alignment heads of another model"
    with pytest.raises(TypeError):
        mlx_whisper.load_models.load_model(str(folder))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization": {"group_size": 64, "bits": 4}}, "doesn't fit"),
        ({"quantization": None}, "is quantised"),
        ({"quantization": [6]}, "quantization in config.json"),
        ({"quantization": {"group_size": 32, "bits": 4, "mode": "mxfp4"}}, "mxfp4"),
        ({"n_mels": 128}, "n_mels is 128"),
    ],
)
def test_a_config_that_disagrees_with_the_weights_is_refused(theirs, changes, message, tmp_path):
    folder = shutil.copytree(theirs, tmp_path / "mlx")
    edit_json(folder / "config.json", **changes)
    assert message in refusal("convert", folder, tmp_path / "out", "--to", "transformers")
    assert not (tmp_path / "out").exists()


def test_a_quantised_folder_comes_back_to_transformers(theirs, tmp_path):
    portamento.convert(theirs, tmp_path / "out", "transformers", dtype="float32", verify=False)
    model = mlx_whisper.load_models.load_model(str(theirs), mx.float32)
    model.set_dtype(mx.float32)
    wanted = model(mx.array(models.FEATURES.numpy()).swapaxes(1, 2), mx.array([models.TOKENS]))
    close(models.logits_of(tmp_path / "out"), np.array(wanted), 1e-3)
