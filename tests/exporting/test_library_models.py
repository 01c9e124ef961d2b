"""A transformers model needs no inputs, and its files go along."""

import json
import shutil

import huggingface_hub
import library_folders as folders
import numpy as np
import onnxruntime
import peft
import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import cli, cli_json, edit_json, refusal, without

import portamento
from portamento.conversion.gather import gather, open_sources
from portamento.conversion.planning import Request
from portamento.exporting.stored import stored_source
from portamento.formats.reading import open_checkpoint
from portamento.model import Case, LoadOptions
from portamento.model.task import Answers
from portamento.sources.artifacts import open_artifact
from portamento.speech.audio import PROBE_FILE, bundled_clip
from portamento.speech.framing import measure_framing
from portamento.speech.listen import Listener
from portamento.targets.runtimes import RUNTIMES
from portamento.tasks import CLASSES
from portamento.verification.probe import Probe

SPEECH = bundled_clip(16_000).samples
FRENCH = ("--set", "language=fra")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("library")


@pytest.fixture(scope="module")
def mms(home):
    return folders.mms(home / "mms")


@pytest.fixture(scope="module")
def french(mms, home):
    """Of one length, which is more than the bundled clip's."""
    flags = ("--option", "fixed_length=70001", "--vary", "none", *FRENCH)
    return home / "fra", cli_json("convert", mms, home / "fra", "--to", "onnx", *flags)


@pytest.fixture(scope="module")
def classifier(home):
    source = folders.classifier(home / "classifier")
    for name in ("README.md", "LICENSE", "training_args.bin"):
        (source / name).write_text(name)
    return source, home / "classes", portamento.convert(source, home / "classes", "onnx", vary="batch")


def said(model, *flags, audio=PROBE_FILE):
    return cli_json("transcribe", model, audio, *flags)["results"][0]["text"]


def said_by_transformers(folder, language):
    model = transformers.Wav2Vec2ForCTC.from_pretrained(folder)
    model.load_adapter(language)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    tokens = folders.LANGUAGES[language]
    with torch.no_grad():
        labels = model(**processor(SPEECH, sampling_rate=16_000, return_tensors="pt")).logits[0].argmax(-1)
    letters = [tokens[label] for label in labels.unique_consecutive()]
    return " ".join("".join(one for one in letters if not one.startswith("<")).replace("|", " ").split())


def cases_of(folder, **given):
    probe = Probe(vary=(), **given)
    return probe.cases(open_artifact(folder, LoadOptions()).load()), probe.notes


def test_a_classifier_is_exported_with_its_head_and_its_files(classifier):
    source, output, result = classifier
    assert result.passed and result.levels.task == "passed" and result.export.outputs == ["logits"]
    inputs = transformers.AutoFeatureExtractor.from_pretrained(output)(SPEECH[:9001], sampling_rate=8000)
    inputs = dict(inputs.convert_to_tensors("np"))
    with torch.no_grad():
        wanted = portamento.load_model(source)(torch.from_numpy(inputs["input_values"])).logits
    (found,) = onnxruntime.InferenceSession(output / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert json.loads((output / "config.json").read_text())["id2label"]["2"] == "up"
    fates = {part.name: part.action for part in result.parts if part.kind == "file"}
    assert set(fates) == {path.name for path in source.iterdir()} and fates["training_args.bin"] == "dropped"
    assert all(fates[name] == "kept" and (output / name).is_file() for name in ("README.md", "LICENSE"))
    assert {name for entry in result.ledger for name in entry.sources} == set(load_file(source / "model.safetensors"))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {}, None),
        ("preprocessor_config.json", {"do_normalize": False}, "another front end"),
        ("config.json", {"id2label": {"0": "no", "1": "yes", "2": "up"}}, "another vocabulary"),
    ],
)
def test_the_files_of_an_export_are_compared(classifier, tmp_path, file, change, cause):
    source, output, _ = classifier
    edit_json(shutil.copytree(output, tmp_path / "port") / file, **change)
    fault = portamento.verify(source, tmp_path / "port", vary="none").first_divergence
    assert (fault and fault.cause) == cause


def test_speech_is_read_at_the_processors_rate_and_padded_as_it_pads(classifier, mms, tmp_path):
    soundfile.write(tmp_path / "clip.wav", SPEECH[:24_000], 16_000)
    cases, notes = cases_of(classifier[0], audio=[tmp_path / "clip.wav"])
    assert cases[0].inputs["input_values"].shape == (1, 12_000) and not notes
    english = open_artifact(mms, LoadOptions(settings={"language": "eng"})).load()
    padded = Probe().cases(english)[-1]
    short = padded.inputs["input_values"][1, padded.inputs["attention_mask"][1] == 1]
    assert len(padded.items) == 2 and short.size < padded.length and abs(short.std() - 1) < 1e-3


def test_a_model_with_no_processor_is_fed_speech_and_that_is_said(tmp_path):
    sizes = {"upsample_initial_channel": 8, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
    folders.saved(tmp_path, "SpeechT5HifiGan", model_in_dim=12, **sizes)
    cases, notes = cases_of(tmp_path)
    mels = cases[0].inputs["spectrogram"][0]
    assert mels.shape[1] == 12 and np.corrcoef(mels[1:, 3], mels[:-1, 3])[0, 1] > 0.7
    assert "no feature extractor of its own" in notes[0]


def test_code_that_a_processor_names_is_never_run(classifier, tmp_path):
    folder = shutil.copytree(classifier[0], tmp_path / "source")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    change = {"feature_extractor_type": "Own", "auto_map": {"AutoFeatureExtractor": "own.Own"}}
    edit_json(folder / "preprocessor_config.json", **change)
    assert "processor can't be used" in cases_of(folder)[1][0] and not (tmp_path / "ran").exists()


def test_a_voice_reads_a_sentence_that_it_can_spell_or_the_text(classifier, tmp_path):
    folder = folders.voice(tmp_path / "voice")
    inputs = cases_of(folder)[0][0].inputs
    assert list(inputs) == ["input_ids", "attention_mask", "speaker_id"] and len(np.unique(inputs["input_ids"])) > 8
    ids = cases_of(folder, texts=["где база"])[0][0].inputs["input_ids"]
    assert ids[0].tolist() == transformers.AutoTokenizer.from_pretrained(folder)("где база")["input_ids"]
    assert "--text" in refusal("verify", folder, folder, "--text", "hello")
    assert "1 --text for 0 --audio" in refusal("verify", classifier[0], classifier[0], "--text", "hello")


@pytest.mark.parametrize("language", ["fra", "rus"])
def test_a_language_gets_its_adapter_its_head_and_its_labels(mms, language):
    assert said(mms, "--set", f"language={language}") == said_by_transformers(mms, language)


def test_an_export_of_one_language_and_one_length_gives_the_same_text(mms, french, tmp_path):
    output, result = french
    assert result["passed"] and result["levels"]["task"] == "passed"
    assert said(output) == said_by_transformers(mms, "fra")
    assert transformers.AutoTokenizer.from_pretrained(output).convert_ids_to_tokens(5) == "é"
    fates = {part["name"]: part["action"] for part in result["parts"]}
    assert (fates["adapter.fra.safetensors"], fates["adapter.rus.bin"]) == ("changed", "dropped")
    frameworkless = without(("torch", "transformers"), "transcribe", output, PROBE_FILE)
    assert said_by_transformers(mms, "fra") in frameworkless.stdout
    cli("verify", mms, output, *FRENCH, "--vary", "none", "--require", "task")
    assert "for fra alone" in refusal("transcribe", output, PROBE_FILE, "--set", "language=rus")

    soundfile.write(tmp_path / "long.wav", np.tile(SPEECH, 3), 16_000)
    model = open_artifact(output, LoadOptions()).listening()
    frames = sum(len(part["log_probs"]) for part in Listener(model).frames(tmp_path / "long.wav"))
    assert frames == ((3 * SPEECH.size - 40) // 20 + 1 - 20) // 16 + 1


def test_a_language_that_is_missing_or_does_not_fit_is_refused(mms, tmp_path):
    command = ("convert", shutil.copytree(mms, tmp_path / "mms"), tmp_path / "port", "--to", "onnx")
    assert all(word in refusal(*command) for word in ("--set language=CODE", "eng, fra", "rus"))
    assert "Did you mean fra" in refusal(*command, "--set", "language=frr")
    adapter = tmp_path / "mms/adapter.fra.safetensors"
    save_file({name: one for name, one in load_file(adapter).items() if "norm" not in name}, adapter)
    assert "lacks wav2vec2.encoder.layers.0.adapter_layer.norm" in refusal(*command, *FRENCH)
    assert not (tmp_path / "port").exists()


def test_a_model_of_the_hub_fetches_one_adapter_at_its_own_commit(mms, tmp_path, monkeypatch):
    snapshot = tmp_path / "models--owner--mms/snapshots/abc123"
    shutil.copytree(mms, snapshot, ignore=shutil.ignore_patterns("adapter.*"))
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        return shutil.copy(mms / name, snapshot)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert "eng, fra" in refusal("transcribe", snapshot, PROBE_FILE)
    assert said(snapshot, *FRENCH) == said(mms, *FRENCH)
    assert asked == [("owner/mms", "adapter.fra.safetensors", "abc123")]


def test_a_peft_adapter_is_merged_after_the_languages(mms, tmp_path):
    model = transformers.Wav2Vec2ForCTC.from_pretrained(mms)
    model.load_adapter("fra")
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    flags = {"adapter": tmp_path / "lora", "settings": {"language": "fra"}, "options": {"fixed_length": 4001}}
    result = portamento.convert(mms, tmp_path / "port", "onnx", verify=False, **flags)
    inputs = {"input_values": SPEECH[None, 8000:12_001], "attention_mask": np.ones((1, 4001), np.int32)}
    (found,) = onnxruntime.InferenceSession(tmp_path / "port/model.onnx").run(None, inputs)
    with torch.no_grad():
        np.testing.assert_allclose(found, tuned(torch.from_numpy(inputs["input_values"])).logits, atol=1e-3)
    fates = {part.name: part.action for part in result.parts}
    assert fates["adapter.fra.safetensors"] == fates["adapter:adapter_model.safetensors"] == "changed"
    assert (fates["vocab.json"], fates["tokenizer_config.json"]) == ("kept", "changed")


def test_word_pieces_are_joined_as_their_own_processor_joins_them(tmp_path):
    folder = folders.parakeet(tmp_path / "parakeet")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    labels = portamento.load_model(folder).generate(**processor(SPEECH, sampling_rate=16_000, return_tensors="pt"))
    assert said(folder) == " ".join(processor.batch_decode(labels, skip_special_tokens=True)[0].split()) != ""
    assert open_artifact(folder, LoadOptions()).load().vocabulary.text([3, 6, 7, 4, 4]) == "theéss"

    (folder / "README.md").write_text("Créé ici")
    (folder / "spiece.model").write_bytes(b"\xff\x00")
    program = tmp_path / "port.mlpackage"
    result = portamento.convert(folder, program, "coreml", dtype="float32", options={"fixed_length": 450}, verify=False)
    assert said(program) == said(folder) and open_checkpoint(program).metadata["README.md"] == "Créé ici"
    assert [part.name for part in result.parts if part.kind == "file" and part.action == "dropped"] == ["spiece.model"]


def test_only_a_ctc_model_gives_text(classifier):
    for model in classifier[:2]:
        assert "no CTC model" in refusal("transcribe", model, PROBE_FILE)


def test_a_live_module_has_the_processor_of_its_folder(classifier, tmp_path):
    model = transformers.AutoModelForAudioClassification.from_pretrained(classifier[0])
    result = portamento.convert(model, tmp_path / "port", "onnx", vary="none", options={"fixed_length": 4001})
    assert result.passed and result.levels.task == "passed" and list(result.export.inputs) == ["input_values"]
    assert json.loads((tmp_path / "port/preprocessor_config.json").read_text())["sampling_rate"] == 8000


def test_the_graph_of_an_encoder_and_decoder_is_said_to_be_one_call(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "vocab_size": 12}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_num_hidden_layers": 1, f"{part}_num_attention_heads": 2}
    folders.saved(tmp_path, "MoonshineForConditionalGeneration", **sizes)
    gathered = gather(open_sources([tmp_path], None, LoadOptions(), "onnx"), LoadOptions(), average=False)
    request = Request({}, None, None, None, None, None, None, True)
    source = stored_source(gathered, [], RUNTIMES["onnx"], LoadOptions(), Probe(), request)
    assert any("`generate` is not in it" in note for note in source.notes)
    assert list(cases_of(tmp_path)[0][0].inputs) == ["input_values", "decoder_input_ids"]


def test_a_classifier_fails_on_another_top_label_but_not_on_a_tie():
    wanted, found = np.array([[2.0, 1.0, 0.0]]), np.array([[1.0, 2.0, 0.0]])
    judged = [CLASSES.judge("logits", [Answers(Case("a", {}), wanted, found, tie)], None, None) for tie in (0.1, 1.5)]
    assert [one.outcome.status for one in judged] == ["failed", "passed"]
    assert CLASSES.cost([wanted], [found], None).measure == "labels"


def test_the_frames_of_any_stride_are_found():
    random = np.random.default_rng(0)
    for hop in (10, 160, 320, 640, 960, 1280):
        least = int(random.integers(-hop, 3 * hop))
        found = measure_framing(lambda samples, least=least, hop=hop: (samples - least) // hop + 1, 16_000, True)
        assert (found.hop_samples, found.least_samples) == (hop, least)
