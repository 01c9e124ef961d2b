"""Whisper to and from CTranslate2, against its own converter and its own runtime."""

import json
import shutil
import struct

import faster_whisper
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from ctranslate2.converters import TransformersConverter
from safetensors.numpy import load_file
from support import FRAMEWORKS, all_bits, cli, cli_json, close, edit_json, refusal, without

from portamento.families import FAMILIES
from portamento.formats.reading import open_checkpoint
from portamento.model import CannotRun, LoadOptions, Prompt
from portamento.verification.decoding.logits import share_of_spread
from testbed.whisper_models import narrow

WHISPER = FAMILIES["whisper"]
BOTH_FILES = ["tokenizer.json", "preprocessor_config.json"]
SHALLOW = {"encoder_layers": 1, "num_hidden_layers": 1, "decoder_layers": 2}
NOISE = np.random.default_rng(0).standard_normal(16_000, np.float32) / 10


def converted(source, folder, quantization=None, copy_files=None, edit=None, **options):
    """By CTranslate2's converter. `edit` changes its specification before that is saved."""

    class Converter(TransformersConverter):
        def _load(self):
            spec = super()._load()
            if edit:
                edit(spec)
            return spec

    Converter(str(source), copy_files=copy_files, **options).convert(str(folder), quantization=quantization)
    return folder


def written(source, folder, *flags, to="ctranslate2"):
    return cli_json("convert", source, folder, "--to", to, "--no-verify", *flags)


def as_port(folder):
    return WHISPER.artifact(WHISPER.read(open_checkpoint(folder), LoadOptions().for_port()))


def causes(folder):
    return [defect.cause for defect in as_port(folder).defects()]


def verdict(source, port, status=0):
    return cli_json("verify", source, port, "--vary", "none", status=status)


def with_scalar(folder, name, layout, value):
    data = bytearray((folder / "model.bin").read_bytes())
    after_the_name = data.index(name.encode() + b"\0") + len(name) + 1
    struct.pack_into(layout, data, after_the_name + struct.calcsize("<BBI"), value)
    (folder / "model.bin").write_bytes(data)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return narrow(tmp_path_factory.mktemp("source"), **SHALLOW)


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    return narrow(tmp_path_factory.mktemp("english"), "english", **SHALLOW)


@pytest.fixture(scope="module")
def large_v3(tmp_path_factory):
    return narrow(tmp_path_factory.mktemp("large_v3"), "turbo", **SHALLOW)


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    """An untied output layer, an added token, trained positions, and norms that are all alike."""
    folder = narrow(tmp_path_factory.mktemp("unusual"), vocab_size=51_866, tie_word_embeddings=False, **SHALLOW)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    model.model.encoder.embed_positions.weight.data *= 1.1
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.reset_parameters()
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["[laughs]"])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def _complete(source, tmp_path_factory):
    return converted(source, tmp_path_factory.mktemp("complete") / "port", copy_files=BOTH_FILES)


@pytest.fixture
def theirs(_complete, tmp_path):
    return shutil.copytree(_complete, tmp_path / "theirs")


@pytest.fixture(scope="module")
def default_v3(large_v3, tmp_path_factory):
    return converted(large_v3, tmp_path_factory.mktemp("default_v3") / "port")


@pytest.mark.parametrize(
    ("model", "quantization", "flags"),
    [
        ("source", None, ""),
        ("source", "float16", "--dtype float16"),
        ("source", "int8_float16", "--quantize int8 --dtype float16"),
        ("english", "bfloat16", "--dtype bfloat16"),
        ("large_v3", "int8", "--quantize int8"),
        ("unusual", "int8", "--quantize int8"),
    ],
)
def test_our_files_are_the_converters(request, tmp_path, model, quantization, flags):
    source = request.getfixturevalue(model)
    ours, theirs = tmp_path / "ours", converted(source, tmp_path / "theirs", quantization)
    written(source, ours, *flags.split())
    for name in ("model.bin", "vocabulary.json"):
        assert (ours / name).read_bytes() == (theirs / name).read_bytes()
    own, wanted = (json.loads((folder / "config.json").read_text()) for folder in (ours, theirs))
    assert len(own) == 4 and own.items() <= wanted.items()
    assert not causes(ours)


def test_faster_whisper_needs_nothing_added_and_writing_needs_no_framework(large_v3, tmp_path, monkeypatch):
    arguments = ("convert", large_v3, tmp_path / "port", "--to", "ctranslate2", "--no-verify")
    assert without((*FRAMEWORKS, "ctranslate2", "tokenizers"), *arguments).returncode == 0
    monkeypatch.setattr(tokenizers.Tokenizer, "from_pretrained", pytest.fail)
    whisper = faster_whisper.WhisperModel(str(tmp_path / "port"))
    options = {"beam_size": 1, "temperature": 0, "max_new_tokens": 8, "without_timestamps": True}
    segments, _ = whisper.transcribe(NOISE, word_timestamps=True, **options)
    assert next(segments).words and whisper.hf_tokenizer.token_to_id("<|transcribe|>") == 50_360


def test_an_unusual_model_passes_in_int8(unusual, tmp_path):
    flags = ("--to", "ctranslate2", "--quantize", "int8", "--vary", "none", "--budget", "1")
    result = cli_json("convert", unusual, tmp_path / "port", *flags)
    assert set(result["levels"].values()) == {"passed"}
    assert "[laughs]" in " ".join(result["notes"]) and "8-bit activations" in " ".join(result["notes"])


def test_the_converters_default_folder_passes_with_a_note(source, theirs, monkeypatch):
    monkeypatch.setattr(tokenizers.Tokenizer, "from_pretrained", pytest.fail)
    for name in BOTH_FILES:
        (theirs / name).unlink()
    result = verdict(source, theirs)
    assert set(result["levels"].values()) == {"passed"} and "no tokenizer.json" in " ".join(result["notes"])


@pytest.mark.parametrize(
    ("model", "opening"),
    [("source", [50_258, 50_260, 50_359, 50_363]), ("source", [50_258, 50_260, 50_358]), ("english", [50_257])],
)
def test_forced_logits_are_raw_whatever_the_text(request, tmp_path, model, opening, capfd):
    source = request.getfixturevalue(model)
    written(source, tmp_path / "port")
    runtime = as_port(tmp_path / "port").decoder(1)
    text = [50_300, 50_400, 7, runtime.end, 220, 50_362, runtime.end]
    features = runtime.features(NOISE)
    capfd.readouterr()
    found = runtime.forced(runtime.encode(features), opening, text)
    assert capfd.readouterr() == ("", "")
    with torch.no_grad():
        network = transformers.WhisperForConditionalGeneration.from_pretrained(source)
        wanted = network(torch.tensor(features)[None], decoder_input_ids=torch.tensor([opening + text[:-1]])).logits
    close(found, wanted[0, -len(text) :].numpy())


def test_it_decodes_with_the_folders_lists(theirs):
    def first_tokens():
        runtime = as_port(theirs).decoder(1)
        return runtime.decode(runtime.encode(runtime.features(NOISE)), Prompt("en"), 3)

    before = first_tokens()
    edit_json(theirs / "config.json", suppress_ids_begin=before[:1])
    assert len(before) == 3 and first_tokens()[0] != before[0]
    edit_json(theirs / "config.json", suppress_ids=before, suppress_ids_begin=[])
    assert not set(first_tokens()) & set(before)


@pytest.mark.parametrize("quantization", ["int8_float16", "int16"])
def test_each_weight_of_the_converters_command_is_a_rounding_of_the_sources(source, tmp_path, quantization):
    port = converted(source, tmp_path / "port", quantization, load_as_float16=quantization == "int8_float16")
    wanted = WHISPER.comparable(WHISPER.read(open_checkpoint(source), LoadOptions()))
    weights = {name: tensor for name, tensor in as_port(port).canonical().tensors.items() if "_proj.weight" in name}
    for name, tensor in weights.items():
        least, most = tensor.bounds()
        assert (least <= wanted[name].read()).all() and (wanted[name].read() <= most).all()
        assert (1.03 * wanted[name].read() > most).any()


def test_large_v3_without_its_files_asks_for_translation(large_v3, default_v3):
    found = {one["cause"]: " ".join(one["evidence"]) for one in verdict(large_v3, default_v3, 1)["divergences"]}
    assert "translation" in found["missing tokenizer"] and "80 mel bins" in found["missing feature settings"]
    assert as_port(default_v3).decoder(1).opening(Prompt("zh")) == [50_258, 50_260, 50_359, 50_363]


def test_such_a_folder_comes_back_to_transformers_with_its_own_ids(large_v3, default_v3, tmp_path):
    written(default_v3, tmp_path / "back", to="transformers")
    back, original = (transformers.AutoTokenizer.from_pretrained(one) for one in (tmp_path / "back", large_v3))
    text = "<|yue|><|transcribe|> Mr. Quilter's 你好, naïve"
    assert back.get_vocab() == original.get_vocab()
    assert back.encode(text, add_special_tokens=False) == original.encode(text, add_special_tokens=False)
    assert all_bits(load_file(tmp_path / "back/model.safetensors")) == all_bits(
        load_file(large_v3 / "model.safetensors")
    )
    settings = json.loads((tmp_path / "back/generation_config.json").read_text())
    assert settings["task_to_id"]["transcribe"] == 50_360
    written(default_v3, tmp_path / "mended")
    assert not causes(tmp_path / "mended")


def test_another_models_tokenizer(source, default_v3, tmp_path):
    port = shutil.copytree(default_v3, tmp_path / "port")
    shutil.copy(source / "tokenizer.json", port)
    assert "another model's tokenizer" in causes(port)


def _without_generation_config(folder):
    (folder / "generation_config.json").unlink()


def _with_its_parents_heads(folder):
    edit_json(folder / "generation_config.json", alignment_heads=[[2, 2], [3, 0]])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(_without_generation_config, "no language ids"), (_with_its_parents_heads, "alignment heads outside the decoder")],
)
def test_settings_that_the_converter_gets_wrong_and_we_do_not(source, tmp_path, spoil, cause):
    spoil(source := shutil.copytree(source, tmp_path / "source"))
    port = converted(source, tmp_path / "theirs", copy_files=BOTH_FILES)
    assert verdict(source, port, 1)["first_divergence"]["cause"] == cause
    written(source, tmp_path / "ours")
    assert not causes(tmp_path / "ours")


def test_a_bias_on_the_keys(source, tmp_path):
    def edit(spec):
        spec.decoder.layer[1].attention.linear[1].bias[:64] = 1

    fault = verdict(source, converted(source, tmp_path / "port", edit=edit), 1)["first_divergence"]
    assert (fault["cause"], fault["layer"]) == ("a bias on the keys", "decoder.layers.1.encoder_attn.k_proj")


def test_another_activation_in_the_converters_hands(source, tmp_path):
    edit_json((source := shutil.copytree(source, tmp_path / "source")) / "config.json", activation_function="relu")
    assert "only gelu" in refusal("convert", source, tmp_path / "ours", "--to", "ctranslate2")
    assert "activation" in json.dumps(verdict(source, converted(source, tmp_path / "theirs"), 1)["divergences"])
    assert not (tmp_path / "ours").exists()


@pytest.mark.parametrize(
    ("name", "layout", "value"),
    [
        ("decoder/activation", "b", 0),
        ("decoder/pre_norm", "b", 0),
        ("decoder/scale_embeddings", "b", 1),
        ("decoder/alibi", "b", 1),
        ("decoder/start_from_zero_embedding", "b", 1),
        ("decoder/alignment_layer", "<h", 2),
    ],
)
def test_a_stored_setting_is_a_ports_defect_and_refuses_a_source(theirs, tmp_path, name, layout, value):
    with_scalar(theirs, name, layout, value)
    assert name in as_port(theirs).defects()[0].evidence[0]
    assert name in refusal("convert", theirs, tmp_path / "back", "--to", "transformers")


def test_the_stored_heads_reach_the_stand_in(source, theirs):
    with_scalar(theirs, "encoder/num_heads", "<h", 4)
    assert "encoder.layers.0.self_attn" in verdict(source, theirs, 1)["first_divergence"]["layer"]
    with_scalar(theirs, "encoder/num_heads", "<h", 0)
    assert "0 heads" in refusal("verify", source, theirs)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"suppress_ids": [10**8]}, "ids outside the vocabulary"),
        ({"lang_ids": [-1]}, "ids outside the vocabulary"),
        ({"layer_norm_epsilon": 1e-6}, "different settings"),
    ],
)
def test_the_runtime_is_not_started_on_what_could_crash_it(theirs, changes, cause):
    edit_json(theirs / "config.json", **changes)
    assert causes(theirs) == [cause]
    with pytest.raises(CannotRun):
        as_port(theirs).decoder()


def test_a_folder_without_its_config_is_not_run_and_is_mended_by_converting(theirs, tmp_path):
    (theirs / "config.json").unlink()
    assert causes(theirs) == ["missing decoding settings"]
    with pytest.raises(CannotRun, match="lang_ids"):
        as_port(theirs).native()
    written(theirs, tmp_path / "mended")
    assert not causes(tmp_path / "mended")


def test_an_early_conversion(theirs, tmp_path):
    """Revision 2 had only one GELU, a vocabulary in lines, and no alignment heads."""
    runtime = as_port(theirs).decoder(1)
    features, opening, text = runtime.features(NOISE), runtime.opening(Prompt("en")), [5, 6, 7]
    exact = runtime.forced(runtime.encode(features), opening, text)
    with_scalar(theirs, "decoder/activation", "b", 1)
    data = (theirs / "model.bin").read_bytes()
    (theirs / "model.bin").write_bytes(data.replace(b"WhisperSpec\0\x03", b"WhisperSpec\0\x02", 1))
    tokens = json.loads((theirs / "vocabulary.json").read_text())
    (theirs / "vocabulary.txt").write_text("".join(f"{token}\n" for token in tokens), encoding="utf-8")
    (theirs / "vocabulary.json").unlink()
    edit_json(theirs / "config.json", alignment_heads=None)
    assert not causes(theirs)
    runtime = as_port(theirs).decoder(1)
    assert 1e-5 < share_of_spread(exact, runtime.forced(runtime.encode(features), opening, text)) < runtime.leeway
    written(theirs, tmp_path / "back", to="transformers")


def test_bad_input(source, theirs, tmp_path):
    assert "int8" in refusal("convert", source, tmp_path / "out", "--to", "ctranslate2", "--quantize", "int4")
    edit_json(theirs / "config.json", lang_ids="en")
    assert "lang_ids" in refusal("verify", source, theirs)
    edit_json(theirs / "config.json", lang_ids=[])
    (theirs / "vocabulary.json").write_text('["a"]')
    assert "lists 1 tokens" in refusal("verify", source, theirs)
    (theirs / "model.bin").write_bytes((theirs / "model.bin").read_bytes()[: 10**6])
    assert "cut off" in refusal("convert", theirs, tmp_path / "out", "--to", "transformers")
    assert not (tmp_path / "out").exists()


def test_faster_whisper_transcribes_our_int8(tuned_whisper, shared, tmp_path):
    written(tuned_whisper, tmp_path / "port", "--quantize", "int8")
    audio = str(shared / "speech/librispeech-1995-1837-0001.wav")
    segments, _ = faster_whisper.WhisperModel(str(tmp_path / "port")).transcribe(
        audio, beam_size=1, without_timestamps=True
    )
    text = next(segments).text.strip()
    assert len(text.split()) > 3 and text in " ".join(cli("transcribe", tmp_path / "port", audio).stdout.split())
