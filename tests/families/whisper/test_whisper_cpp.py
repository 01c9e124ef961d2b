"""Whisper to and from whisper.cpp, and the conversions of its own tools that succeed and are wrong."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import soundfile
from ggml_files import converted, record, records_of
from safetensors.numpy import load_file, save_file
from support import FRAMEWORKS, all_bits, edit_json, refusal, without

import portamento
from portamento.families.whisper.layouts import LAYOUTS
from portamento.formats.reading import open_checkpoint
from portamento.model import CannotRun, LoadOptions
from testbed.whisper_models import narrow

LAYOUT = LAYOUTS["whisper-cpp"]
EMBEDDING = "model.decoder.embed_tokens.weight"


def read(path):
    return LAYOUT.read(open_checkpoint(path), LoadOptions())


def written(source, path, **options):
    portamento.convert(source, path, to="whisper-cpp", verify=False, **options)
    return path


def edited(source, folder, change=dict, **config):
    shutil.copytree(source, folder)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", **config)
    return folder


def with_added_tokens(source, folder, count):
    def longer(tensors):
        return tensors | {EMBEDDING: np.vstack([tensors[EMBEDDING], tensors[EMBEDDING][:count] / 2])}

    edited(source, folder, longer, vocab_size=51_865 + count)
    added = {f"[NOISE{n}]": 51_865 + n for n in range(count)}
    known = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    more = [known[-1] | {"id": token, "content": text} for text, token in added.items()]
    edit_json(folder / "tokenizer.json", added_tokens=known + more)
    edit_json(folder / "added_tokens.json", **added)
    return folder


def untied(source, folder):
    def with_its_own(tensors):
        return tensors | {"proj_out.weight": np.roll(tensors[EMBEDDING], 1, axis=1)}

    return edited(source, folder, with_its_own, tie_word_embeddings=False)


def faults(reference, port):
    verdict = portamento.verify(reference, port, vary="none")
    assert not verdict.passed
    return {fault.cause: " ".join(fault.evidence) for fault in verdict.divergences}


@pytest.fixture(scope="module")
def ours(narrow_whisper, tmp_path_factory):
    return written(narrow_whisper, tmp_path_factory.mktemp("whisper_cpp") / "ggml-narrow.bin")


@pytest.mark.parametrize(("scheme", "kind"), [(None, None), ("int8", "Q8_0"), ("int5", "Q5_0"), ("q4_0", "Q4_0")])
def test_the_file_is_that_of_whisper_cpps_tools_with_its_vectors_unrounded(narrow_whisper, tmp_path, scheme, kind):
    port = written(narrow_whisper, tmp_path / "ours.bin", quantize=scheme)
    data = port.read_bytes()
    assert all(one in data for one in records_of(narrow_whisper, kind, exact_vectors=True).values())
    found, wanted = (open_checkpoint(path).contents for path in (port, converted(narrow_whisper, tmp_path / "t", kind)))
    assert found.header == wanted.header and found.tensors.keys() == wanted.tensors.keys()
    assert found.tokens == wanted.tokens[:50_257]
    np.testing.assert_allclose(found.filters, wanted.filters, atol=1e-8)


def test_bfloat16_is_written_with_no_framework(narrow_whisper, tmp_path):
    def rounded(dtype):
        return lambda tensors: {name: one.astype(ml_dtypes.bfloat16).astype(dtype) for name, one in tensors.items()}

    half = edited(narrow_whisper, tmp_path / "half", rounded(ml_dtypes.bfloat16))
    arguments = ("convert", half, tmp_path / "m.bin", "--to", "whisper-cpp", "--quantize", "int5", "--no-verify")
    run = without((*FRAMEWORKS, "gguf", "pywhispercpp", "_pywhispercpp"), *arguments)
    assert run.returncode == 0, run.stderr
    widened = edited(narrow_whisper, tmp_path / "wide", rounded(np.float32))
    data = (tmp_path / "m.bin").read_bytes()
    assert all(one in data for one in records_of(widened, "Q5_0", exact_vectors=True).values())


def test_a_third_partys_quantised_file_passes_in_whisper_cpp_itself(narrow_whisper, tmp_path):
    """Its float32 vectors went through float16, and its matrices were rounded twice."""
    verdict = portamento.verify(narrow_whisper, converted(narrow_whisper, tmp_path / "m.bin", "Q8_0"), vary="none")
    assert verdict.passed and verdict.levels.task == "passed", verdict
    assert verdict.port.name.startswith("whisper.cpp 1.")


def test_a_file_alone_comes_back_to_transformers(narrow_whisper, tmp_path):
    import transformers

    source = converted(narrow_whisper, tmp_path / "m.bin")
    portamento.convert(source, tmp_path / "back", to="transformers", dtype="float16", verify=False)
    wanted = {name: one.astype(np.float16) for name, one in load_file(narrow_whisper / "model.safetensors").items()}
    assert all_bits(load_file(tmp_path / "back/model.safetensors")) == all_bits(wanted)
    original, back = (transformers.AutoTokenizer.from_pretrained(one) for one in (narrow_whisper, tmp_path / "back"))
    text = "<|zh|><|transcribe|> Ask not, 广州市"
    assert back.encode(text, add_special_tokens=False) == original.encode(text, add_special_tokens=False)


def test_one_added_token(narrow_whisper, tmp_path):
    source = with_added_tokens(narrow_whisper, tmp_path / "source", 1)
    assert "special ids" in refusal("convert", source, tmp_path / "m.bin", "--to", "whisper-cpp")
    port = converted(source, tmp_path / "m.bin")
    assert "[NOISE0]" in faults(source, port)["shifted special tokens"]
    assert LAYOUT.runtime(read(port), 1).ids.transcribe == 50_360
    assert any("probably added" in note for note in read(port).notes)
    recovered = LAYOUT.read(open_checkpoint(port), LoadOptions(vocab=source / "tokenizer.json"))
    assert recovered.config.ids.transcribe == 50_359


def test_two_added_tokens(narrow_whisper, tmp_path):
    source = with_added_tokens(narrow_whisper, tmp_path / "source", 2)
    assert "crashes" in faults(source, converted(source, tmp_path / "m.bin"))["added tokens"]


def test_an_untied_output_layer(narrow_whisper, tmp_path):
    source = untied(narrow_whisper, tmp_path / "source")
    assert "untied" in refusal("convert", source, tmp_path / "m.bin", "--to", "whisper-cpp")
    assert "untied output layer dropped" in faults(source, converted(source, tmp_path / "m.bin"))


def test_max_length(narrow_whisper, tmp_path):
    source = edited(narrow_whisper, tmp_path / "source", max_length=225)
    port = converted(source, tmp_path / "m.bin")
    assert "225" in faults(source, port)["max_length in place of the positions"]
    for number, mendable in enumerate((source, port)):
        assert LAYOUT.runtime(read(written(mendable, tmp_path / f"{number}.bin")), 1).most_tokens == 448


def test_the_float32_mode(narrow_whisper, tmp_path):
    port = converted(narrow_whisper, tmp_path / "m.bin", float32=True)
    assert list(faults(narrow_whisper, port)) == ["a float32 file"]
    assert "aborts" in refusal("convert", narrow_whisper, tmp_path / "o", "--to", "whisper-cpp", "--dtype", "float32")


def test_other_filters_are_a_defect(narrow_whisper, tmp_path):
    model = read(converted(narrow_whisper, tmp_path / "m.bin", filter_gain=1.01))
    assert [defect.cause for defect in LAYOUT.defects(model)] == ["other mel filters"]
    assert any("mel filters" in note for note in model.notes)


def changed(ours, path, old, new):
    data = ours.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new, 1))
    return path


def test_a_file_that_would_end_the_process_is_not_loaded(narrow_whisper, ours, tmp_path, shared):
    bias = open_checkpoint(ours)["decoder.ln.bias"].read()
    narrowed = (record("decoder.ln.bias", values) for values in (bias, bias.astype(np.float16)))
    files = {
        "added tokens": converted(with_added_tokens(narrow_whisper, tmp_path / "source", 2), tmp_path / "a"),
        "a float32 file": converted(narrow_whisper, tmp_path / "b", float32=True),
        "another tensor type": changed(ours, tmp_path / "c", *narrowed),
        "missing tokens": changed(ours, tmp_path / "d", b"\x01\0\0\0 \x01", b"\x01\0\0\0!\x01"),
    }
    for cause, path in files.items():
        assert cause in refusal("transcribe", path, shared / "speech/jfk.flac")


def test_a_header_that_disagrees_with_the_tensors_is_refused(ours, tmp_path):
    port = changed(ours, tmp_path / "m.bin", *(size.to_bytes(4, "little") for size in (51_865, 51_866)))
    assert "disagree" in refusal("convert", port, tmp_path / "out", "--to", "transformers")
    assert not (tmp_path / "out").exists()


def test_an_english_model_of_an_odd_width_with_two_decoder_layers(tmp_path):
    sizes = {"d_model": 24, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "decoder_layers": 2}
    source = narrow(tmp_path / "source", "english", **sizes)
    assert "multiple of 32" in refusal("convert", source, tmp_path / "m", "--to", "whisper-cpp", "--quantize", "int8")
    result = portamento.convert(source, tmp_path / "m", to="whisper-cpp", vary="none")
    assert result.passed and result.levels.task == "passed", result
    assert any("timestamps off" in note for note in result.notes)


def test_what_ggml_would_abort_on_is_not_passed_to_it(ours):
    runtime = LAYOUT.runtime(read(ours), 1)
    encoded = runtime.encode(runtime.features(np.zeros(160, np.float32)))
    for tokens in ([51_865], [0] * 449):
        with pytest.raises(CannotRun):
            runtime.steps(encoded)(tokens)
    assert runtime.transcribe(np.zeros(0, np.float32), None) == ""


def test_changed_tensors_are_not_mistaken_for_the_file(ours):
    checkpoint = open_checkpoint(ours)
    checkpoint.tensors["decoder.ln.bias"] = checkpoint["decoder.ln.weight"]
    with pytest.raises(portamento.PortamentoError, match="runs only a file"):
        LAYOUT.runtime(LAYOUT.read(checkpoint, LoadOptions()), 1)


def test_the_real_tiny_hears_speech_and_prints_nothing(tuned_whisper, tmp_path, shared, capfd):
    runtime = LAYOUT.runtime(read(written(tuned_whisper, tmp_path / "m.bin", quantize="int8")), 1)
    samples, _ = soundfile.read(shared / "speech/aishell-BAC009S0724W0121.wav", dtype="float32")
    assert "州市" in runtime.transcribe(samples, None)
    assert capfd.readouterr() == ("", "")
