"""A setting is followed, named or refused: held to transformers itself, and to fairseq's stored logits."""

import copy
import json
import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers
from conversion.folders import LABELS, fates, wav2vec2
from safetensors.numpy import load_file
from support import close, edit_json, refusal

import portamento
from portamento.families.wav2vec2.keys import classify
from portamento.formats.reading import open_checkpoint
from portamento.model import LoadOptions
from portamento.sources.source import take_from
from portamento.speech.ctc import greedy_text

PHONEMES = ["<pad>", "<s>", "</s>", "<unk>", "|", "a", "t", "ʃ", "tʃ"]
TOKENIZERS = {
    "added tokens": {"added": ["<laugh>", "[noise]"], "model_max_length": 77},
    "no spaces": {"replace_word_delimiter_char": ""},
    "tidied": {"clean_up_tokenization_spaces": True, "do_lower_case": True},
    "phonemes": {"labels": PHONEMES, "kind": "Wav2Vec2PhonemeCTCTokenizer", "do_phonemize": False},
    "phonemes in words": {
        "labels": PHONEMES,
        "kind": "Wav2Vec2PhonemeCTCTokenizer",
        "do_phonemize": False,
        "word_delimiter_token": "|",
    },
}


def model_of(path):
    source = take_from(open_checkpoint(path), LoadOptions())
    return source.read(source.family(LoadOptions()), LoadOptions())


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return wav2vec2(tmp_path_factory.mktemp("clean"))


@pytest.mark.parametrize("name", TOKENIZERS)
def test_text_is_the_tokenizers_own_in_the_source_and_after_each_port(tmp_path, name):
    source = wav2vec2(tmp_path / "source", **TOKENIZERS[name])
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ports = [portamento.convert(source, tmp_path / to, to, verify=False).output for to in ("torchaudio", "coreml")]
    back = portamento.convert(ports[0], tmp_path / "back", "transformers", verify=False).output
    ours = [model_of(path).vocabulary for path in (source, *ports)]
    theirs = transformers.AutoTokenizer.from_pretrained(back)
    random = np.random.default_rng(0)
    for _ in range(50):
        words = [random.choice([0, *range(5, len(tokenizer))], 3).tolist() for _ in range(4)]
        labels = np.array([label for word in words for label in (4, *word, 5 if word[-1] == 0 else word[-1])][1:])
        wanted = tokenizer.decode(labels)
        assert {greedy_text(labels, vocabulary) for vocabulary in ours} | {theirs.decode(labels)} == {wanted}


def test_an_added_token_does_not_change_the_case_that_text_is_spelled_in(tmp_path):
    vocabulary = model_of(wav2vec2(tmp_path, added=["<laugh>"])).vocabulary
    assert vocabulary.encode("ab <laugh>") == [5, 6, 4, len(LABELS)]
    assert vocabulary.text([1, 5, 3, len(LABELS), 2]) == "A<laugh>"


def test_transformers_gets_its_tokenizer_and_its_configs_back_whole(tmp_path):
    source = wav2vec2(tmp_path / "source", added=["<laugh>"], model_max_length=77)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<past the head>"]})
    tokenizer.save_pretrained(source)
    edit_json(source / "config.json", temperature_of_mine=2, classifier_proj_size=7)
    edit_json(source / "preprocessor_config.json", preemphasis=0.97, padding_value=0.5)
    result = portamento.convert(source, tmp_path / "port", "transformers", verify=False)
    ported = transformers.AutoProcessor.from_pretrained(result.output)
    assert ported.tokenizer.added_tokens_decoder == tokenizer.added_tokens_decoder
    assert ported.tokenizer("A <laugh> B") == tokenizer("A <laugh> B") and ported.tokenizer.model_max_length == 77
    for name in ("config.json", "preprocessor_config.json"):
        stated, written = (json.loads((folder / name).read_text()) for folder in (source, result.output))
        assert {key for key in stated if written.get(key) != stated[key]} <= {"transformers_version"}


def test_what_a_target_has_no_place_for_and_what_is_unknown_are_named(clean, tmp_path):
    assert "know" not in " ".join(portamento.open(clean).notes)
    source = shutil.copytree(clean, tmp_path / "source")
    edit_json(source / "config.json", logit_scale=2)
    edit_json(source / "preprocessor_config.json", preemphasis=0.97)
    edit_json(source / "tokenizer_config.json", strip_accents=True)
    result = portamento.convert(source, tmp_path / "port", "torchaudio", verify=False)
    for key in ("logit_scale", "preemphasis", "strip_accents"):
        assert key in " ".join(portamento.open(source).notes) and key in " ".join(result.notes)
    found = fates(result, "setting")
    assert found["config.json:logit_scale"] == found["preprocessor_config.json:return_attention_mask"] == "dropped"
    assert "return_attention_mask" in " ".join(result.notes) and found["config.json:hidden_act"] == "changed"

    assert "know" not in " ".join(portamento.open(result.output).notes)
    edit_json(result.output / "torchaudio.json", append_star=True)
    assert "append_star" in " ".join(portamento.open(result.output).notes)


@pytest.mark.parametrize("kind", ["Wav2Vec2ForCTC", "HubertForCTC", "WavLMForCTC"])
def test_no_key_of_the_library_is_unknown_and_those_called_inert_are(tmp_path, kind):
    model = tiny.saved_transformers(tmp_path, kind, num_hidden_layers=1)
    stated = model_of(tmp_path).stated
    assert [one.key for one in stated if one.use == "unknown"] == []
    changed = {
        one.key: not one.value if isinstance(one.value, bool) else one.value * 2
        for one in stated
        if one.use == "inert" and isinstance(one.value, (int, float))
    }
    # The first three are refused when they are on, and the library checks the last against conv_dim.
    for key in ("add_adapter", "conv_pos_batch_norm", "use_weighted_layer_sum", "num_feat_extract_layers"):
        changed.pop(key, None)
    other = type(model)(type(model.config).from_dict(model.config.to_dict() | changed)).eval()
    other.load_state_dict(model.state_dict())
    audio = torch.randn(1, 2000)
    assert len(changed) > 15 and torch.equal(other(audio).logits, model.eval()(audio).logits)
    assert classify("", {"hidden_act": "relu"}, (), ("transformers config",))[0].use == "unknown"


def test_causal_attention_goes_only_to_transformers(clean, tmp_path):
    source = shutil.copytree(clean, tmp_path / "source")
    edit_json(source / "config.json", is_causal=True)
    for target in ("flax", "torchaudio", "onnx", "coreml"):
        assert "is_causal" in refusal("convert", source, tmp_path / "port", "--to", target, "--no-verify")
    port = portamento.convert(source, tmp_path / "port", "transformers", verify=False).output
    assert transformers.AutoConfig.from_pretrained(port).is_causal


@pytest.fixture
def fairseq(shared, tmp_path):
    """Saves the fine-tuned checkpoint again, with these settings of its model, its network and its task."""
    checkpoint = open_checkpoint(shared / "fairseq/wav2vec2_ctc")

    def save(model=(), network=(), task=()):
        settings = copy.deepcopy(checkpoint.settings)
        settings["cfg"]["model"].update(model)
        settings["cfg"]["model"]["w2v_args"]["model"].update(network)
        settings["cfg"]["task"].update(task)
        weights = {name.removeprefix("model."): torch.tensor(tensor.read()) for name, tensor in checkpoint.items()}
        torch.save(settings | {"model": weights}, tmp_path / "fairseq.pt")
        return tmp_path / "fairseq.pt"

    return save


@pytest.mark.parametrize("mode", ["add", "set"])
def test_fairseqs_blank_weight_is_in_the_port(shared, fairseq, tmp_path, mode):
    answers = load_file(shared / "fairseq/wav2vec2_ctc/expected.safetensors")
    audio = torch.tensor(answers["audio"]).reshape(1, -1)
    audio = torch.nn.functional.layer_norm(audio, audio.shape)
    wanted = answers["logits"].reshape(-1, 32).copy()
    wanted[:, 0] = wanted[:, 0] - 1.5 if mode == "add" else -1.5
    source = fairseq({"blank_weight": -1.5, "blank_mode": mode})
    result = portamento.convert(source, tmp_path / "port", "transformers", verify=False)
    close(transformers.Wav2Vec2ForCTC.from_pretrained(result.output)(audio).logits[0], wanted)
    close(portamento.load_model(source)(audio, None)[0][0], wanted)
    assert any("blank_weight" in entry.reason for entry in result.ledger)
    plain = portamento.load_model(source, settings={"blank_weight": 0})
    close(plain(audio, None)[0][0], answers["logits"].reshape(-1, 32))


@pytest.mark.parametrize(("key", "value"), [("crop_seq_to_multiple", 4), ("quantize_input", True)])
def test_what_fairseq_does_and_no_port_can_is_refused(fairseq, tmp_path, key, value):
    assert key in refusal("convert", fairseq(network={key: value}), tmp_path / "port", "--to", "flax", "--no-verify")


def test_a_forks_settings_are_named_and_fairseqs_own_are_known(shared, fairseq):
    for name in ("wav2vec2_ctc", "hubert"):
        assert "know" not in " ".join(portamento.open(shared / "fairseq" / name).notes)
    said = " ".join(portamento.open(fairseq({"_name": "my_ctc"}, {"window": 8}, {"preemphasis": 0.97})).notes)
    assert all(key in said for key in ("cfg.model._name", "w2v_args.model.window", "cfg.task.preemphasis"))


def test_fairseqs_phonemes_are_written_apart(fairseq):
    assert model_of(fairseq(task={"labels": ["phn"]})).vocabulary.text([5, 6]) == "E T"
    assert model_of(fairseq()).vocabulary.text([5, 6]) == "ET"
