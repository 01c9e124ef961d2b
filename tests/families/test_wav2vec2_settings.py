"""A changed file is a fault exactly if transformers' own users would get something else from it."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from families.opening import fault_between, opened, surroundings
from tiny import LAYER_NORM, torchaudio_file, transformers_model

import portamento
from portamento.families.wav2vec2.settings import settings_beside
from portamento.model import LoadOptions

LABELS = ["<pad>", "<s>", "</s>", "<unk>", *"|ETAONIHSRDLUMWCFGYPBVK'XJQZ"]
AUDIO, TOKENIZER, OLD_TOKENS = "preprocessor_config.json", "tokenizer_config.json", "special_tokens_map.json"
GONE = ...


def edit(folder, file, **changes):
    path = folder / file
    settings = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not GONE}))


def save(folder, labels=LABELS, masked=True, **settings):
    transformers_model(**{"vocab_size": len(labels)} | settings).save_pretrained(folder)
    edit(folder, "vocab.json", **{token: index for index, token in enumerate(labels)})
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masked).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        "layer": save(tmp_path_factory.mktemp("layer"), **LAYER_NORM),
        "group": save(tmp_path_factory.mktemp("group")),
        "letters": save(tmp_path_factory.mktemp("letters"), [token for token in LABELS if token not in "'|"]),
    }


def experience(folder):
    """The real frames of a padded batch, every label decoded both ways, and an encoded text. None if it raises."""
    clip = np.random.default_rng(0).normal(0.1, 0.2, 4000).astype(np.float32)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(folder).eval()
    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        batch = extractor([clip, clip[:2000]], sampling_rate=16_000, padding=True, return_tensors="pt")
        with torch.no_grad():
            scores = model(**batch).logits[:, :6].tolist()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        ids = [5, 0, *range(model.config.vocab_size), 4, 27, 4, 5]
        texts = [tokenizer.decode(ids, skip_special_tokens=skip) for skip in (False, True)]
        return scores, texts, tokenizer.convert_tokens_to_ids(["E", "é"])
    except (ValueError, KeyError, TypeError):
        return None


CHANGES = [
    ("layer", AUDIO, {"return_attention_mask": False}, "input"),
    ("layer", AUDIO, {"return_attention_mask": GONE}, "input"),
    ("layer", AUDIO, {"padding_side": "left"}, "input"),
    ("layer", AUDIO, {"padding_value": 1.0}, None),
    ("group", AUDIO, {"padding_value": 1.0}, "input"),
    ("layer", AUDIO, {"feature_size": 80}, "input"),
    ("layer", AUDIO, {"feature_extractor_type": "WhisperFeatureExtractor"}, "input"),
    ("layer", AUDIO, {"do_normalize": None}, "input"),
    ("layer", AUDIO, {"sampling_rate": 8000}, "input"),
    ("layer", AUDIO, dict.fromkeys(("do_normalize", "padding_side", "padding_value", "feature_size"), GONE), None),
    ("layer", AUDIO, {"feature_extractor_type": GONE, "comment": "hello"}, None),
    ("layer", "processor_config.json", {"feature_extractor": {"return_attention_mask": True}}, None),
    ("layer", "processor_config.json", {"audio_processor": {"do_normalize": True}}, "input"),
    ("layer", TOKENIZER, {"do_lower_case": True}, "vocabulary"),
    ("layer", TOKENIZER, {"pad_token": "<s>"}, "vocabulary"),
    ("layer", TOKENIZER, {"word_delimiter_token": "Z"}, "vocabulary"),
    ("layer", TOKENIZER, {"replace_word_delimiter_char": ""}, "vocabulary"),
    ("letters", TOKENIZER, {"replace_word_delimiter_char": ""}, None),
    ("layer", TOKENIZER, {"clean_up_tokenization_spaces": True}, "vocabulary"),
    ("letters", TOKENIZER, {"clean_up_tokenization_spaces": True}, None),
    ("layer", TOKENIZER, {"unk_token": "<s>"}, "vocabulary"),
    ("layer", TOKENIZER, {"eos_token": "E"}, "vocabulary"),
    ("layer", TOKENIZER, {"bos_token": "</s>", "eos_token": "<s>"}, None),
    ("layer", TOKENIZER, {"additional_special_tokens": ["Q"]}, "vocabulary"),
    ("layer", TOKENIZER, {"target_lang": "eng"}, "vocabulary"),
    ("layer", TOKENIZER, {"tokenizer_class": "Wav2Vec2PhonemeCTCTokenizer", "do_phonemize": False}, "vocabulary"),
    ("layer", TOKENIZER, {"tokenizer_class": GONE, "unk_token": GONE, "model_max_length": 99}, None),
    ("layer", OLD_TOKENS, {"pad_token": "<s>"}, None),  # not read beside an added_tokens_decoder
    ("layer", "vocab.json", {"<s>": 3, "<unk>": 1}, "vocabulary"),
]


@pytest.mark.parametrize(("kind", "file", "changes", "layer"), CHANGES, ids=lambda value: str(value)[:40])
def test_a_change_is_a_fault_if_transformers_shows_it(folders, tmp_path, kind, file, changes, layer):
    port = shutil.copytree(folders[kind], tmp_path / "port")
    edit(port, file, **changes)
    assert (experience(port) == experience(folders[kind])) == (layer is None)
    fault = fault_between(folders[kind], port)
    assert (fault and fault.layer) == layer


def test_the_old_token_file_wins_where_transformers_reads_it(folders, tmp_path):
    port = shutil.copytree(folders["layer"], tmp_path / "port")
    edit(port, TOKENIZER, added_tokens_decoder=GONE)
    assert fault_between(folders["layer"], port) is None
    edit(port, OLD_TOKENS, pad_token={"content": "<s>"})
    assert transformers.AutoTokenizer.from_pretrained(port).pad_token == "<s>"
    assert fault_between(folders["layer"], port).cause == "wrong blank"


def test_tokens_that_transformers_appends_need_not_be_written_down(tmp_path):
    labels = [token for token in LABELS if token not in ("<s>", "</s>")]
    reference = save(tmp_path / "reference", labels, vocab_size=len(LABELS))
    port = shutil.copytree(reference, tmp_path / "port")
    edit(port, TOKENIZER, added_tokens_decoder=GONE)
    (port / "added_tokens.json").unlink(missing_ok=True)
    assert experience(port) == experience(reference) and fault_between(reference, port) is None
    edit(port, "added_tokens.json", **{"<s>": 31, "</s>": 30})
    assert experience(port) != experience(reference) and fault_between(reference, port).layer == "vocabulary"


def test_a_model_without_such_files_is_presumed_to_need_its_mask(tmp_path):
    bare = torchaudio_file(tmp_path / "bare.pt")
    unmasked = save(tmp_path / "unmasked", masked=False, **LAYER_NORM)
    assert "return_attention_mask" in surroundings(bare, unmasked).input.fault.evidence[0]
    assert surroundings(unmasked, bare).input.fault is None


def test_a_frame_classifiers_label_names(tmp_path):
    for name, names in (("reference", ["speech", "music"]), ("port", ["music", "speech"])):
        model = transformers_model("Wav2Vec2ForAudioFrameClassification", id2label=dict(enumerate(names)))
        model.save_pretrained(tmp_path / name)
    assert 'id2label[0] is "speech"' in fault_between(tmp_path / "reference", tmp_path / "port").evidence[0]


def test_a_language_model_is_compared_or_named(folders, tmp_path):
    for name, alpha in (("reference", 0.5), ("port", 0.9)):
        (shutil.copytree(folders["layer"], tmp_path / name) / "language_model").mkdir()
        edit(tmp_path / name, "language_model/attrs.json", alpha=alpha)
    assert fault_between(tmp_path / "reference", tmp_path / "port").layer == "decoding"
    assert "language_model" in surroundings(tmp_path / "reference", folders["layer"]).decoding.notes[0]


def test_a_config_that_would_round_the_weights_is_noted(folders, tmp_path):
    port = shutil.copytree(folders["layer"], tmp_path / "port")
    edit(port, "config.json", dtype="bfloat16")
    assert transformers.Wav2Vec2ForCTC.from_pretrained(port).dtype == torch.bfloat16
    assert "bfloat16" in opened(port).notes[0] and not opened(folders["layer"]).notes


@pytest.mark.parametrize("target", ["transformers", "flax", "onnx"])
def test_convert_carries_them_over(folders, tmp_path, target):
    source = shutil.copytree(folders["group"], tmp_path / "source")
    edit(source, AUDIO, padding_side="left", padding_value=0.5)
    edit(source, TOKENIZER, replace_word_delimiter_char="_", clean_up_tokenization_spaces=True, unk_token="Z")
    edit(source, TOKENIZER, bos_token=None, additional_special_tokens=["Q"])
    port = portamento.convert(source, tmp_path / "port", target, verify=False).output
    assert settings_beside(port, LoadOptions()) == opened(source).settings()
    if target == "transformers":
        assert experience(port) == experience(source)
