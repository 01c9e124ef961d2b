"""A merged model computes what PEFT's unmerged one does."""

import json
import shutil
import string

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import cli, cli_json, close, edit_json, refusal, without
from transformers.pytorch_utils import Conv1D

import portamento
from portamento.model import LoadOptions
from portamento.sources.adapter_files import find_adapter
from portamento.sources.artifacts import open_artifact
from portamento.verification.weights.by_account import check_account
from testbed.whisper_adapters import as_if_trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

Whisper = transformers.WhisperForConditionalGeneration
_RANDOM = torch.Generator().manual_seed(0)
HEARD = {
    "input_features": torch.randn(1, 80, 3000, generator=_RANDOM),
    "decoder_input_ids": torch.tensor([[50258, 50259, 7, 900]]),
}
AUDIO = {"input_values": torch.randn(1, 4000, generator=_RANDOM)}
TOKENS = {"input_ids": torch.tensor([[1, 5, 9, 3]])}


def trained(base, folder, config=None, **stated):
    torch.manual_seed(0)
    model = peft.get_peft_model(base, config or peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | stated))
    as_if_trained(model, 0.05).save_pretrained(folder)
    return model


@torch.no_grad()
def logits(model, inputs):
    return model(**inputs).logits.numpy()


def merged(base, adapter, output, to="transformers", **options):
    return portamento.convert(base, output, to, adapter=adapter, verify=False, **options)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("stated", "tied"),
    [
        ({"target_modules": ["q_proj", "fc1"], "use_dora": True, "rank_pattern": {"fc1": 2}}, True),
        ({"target_modules": ["v_proj"], "use_rslora": True, "bias": "all", "lora_bias": True}, True),
        ({"target_modules": ["proj_out"]}, False),
        ({"target_modules": ["embed_tokens"], "use_dora": True}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["fc2"], "modules_to_save": ["proj_out", "layer_norm"]}, False),
        ({"target_modules": ["fc2"], "modules_to_save": ["embed_tokens"]}, False),
        ({"target_modules": ["fc2"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["fc2"], "trainable_token_indices": [900, 7]}, True),
    ],
)
def test_whisper_and_its_tied_output_layer(narrow_whisper, tmp_path, stated, tied):
    model = trained(Whisper.from_pretrained(narrow_whisper), tmp_path / "adapter", **stated)
    wanted = logits(model, HEARD)
    port = merged(narrow_whisper, tmp_path / "adapter", tmp_path / "port").output
    assert config_of(port).get("tie_word_embeddings", True) == tied
    close(logits(Whisper.from_pretrained(port), HEARD), wanted, 2e-4)

    # The same from all that a trainer saves.
    (tmp_path / "state").mkdir()
    torch.save(model.state_dict(), tmp_path / "state/last.pt")
    options = {"adapter": tmp_path / "adapter", "config": narrow_whisper / "config.json"}
    close(logits(portamento.load_model(tmp_path / "state/last.pt", **options), HEARD), wanted, 2e-4)


def test_added_tokens_bring_their_tokenizer_and_their_rows(narrow_whisper, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(narrow_whisper)
    tokenizer.add_tokens(["<laugh>"])
    base = Whisper.from_pretrained(narrow_whisper)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = trained(base, tmp_path / "adapter", target_modules=["q_proj"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    result = merged(narrow_whisper, tmp_path / "adapter", tmp_path / "port")
    close(logits(Whisper.from_pretrained(result.output), HEARD), logits(model, HEARD), 2e-4)
    assert transformers.AutoTokenizer.from_pretrained(result.output).convert_tokens_to_ids("<laugh>") == 51865
    fates = {part.name: part.action for part in result.parts}
    assert fates["tokenizer.json"] == "dropped" != fates["adapter:tokenizer.json"]


def test_a_half_precision_base_is_widened(narrow_whisper, tmp_path):
    shutil.copytree(narrow_whisper, tmp_path / "base")
    Whisper.from_pretrained(narrow_whisper, dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    base = Whisper.from_pretrained(tmp_path / "base", dtype=torch.float32)
    model = trained(base, tmp_path / "adapter", target_modules=["q_proj"])
    result = merged(tmp_path / "base", tmp_path / "adapter", tmp_path / "port")
    close(logits(Whisper.from_pretrained(result.output, dtype="auto"), HEARD), logits(model, HEARD), 2e-4)
    assert any("float32" in note for note in result.notes)


def test_adalora_with_pruned_ranks(narrow_whisper, tmp_path):
    config = peft.AdaLoraConfig(init_r=4, target_r=2, lora_alpha=6, target_modules=["fc1"], total_step=9)
    model = trained(Whisper.from_pretrained(narrow_whisper), tmp_path / "adapter", config)
    kept = {
        name: [True, False, True, True] for name, _ in model.base_model.model.named_parameters() if "lora_E" in name
    }
    model.peft_config["default"].rank_pattern = kept
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(Whisper.from_pretrained(narrow_whisper), tmp_path / "adapter")
    found = portamento.load_model(narrow_whisper, adapter=tmp_path / "adapter")
    close(logits(found, HEARD), logits(loaded, HEARD), 2e-4)
    assert np.abs(logits(found, HEARD) - logits(Whisper.from_pretrained(narrow_whisper), HEARD)).max() > 1e-3


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    """A base, its adapter, and what PEFT merged them into."""
    folder = tmp_path_factory.mktemp("ctc")
    tiny.saved_transformers(folder / "base")
    labels = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    (folder / "base/vocab.json").write_text(json.dumps({label: index for index, label in enumerate(labels)}))
    base = transformers.Wav2Vec2ForCTC.from_pretrained(folder / "base")
    stated = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["lm_head"], "use_dora": True}
    model = trained(base, folder / "adapter", **stated)
    torch.save(model.state_dict(), folder / "state.pt")
    shutil.copytree(folder / "base", folder / "peft")
    model.merge_and_unload().save_pretrained(folder / "peft")
    return folder


def test_verify_merges_into_the_reference_alone(ctc):
    flags = ("--adapter", ctc / "adapter", "--vary", "none")
    assert "Merged the adapter" in str(cli_json("verify", ctc / "base", ctc / "peft", *flags)["notes"])
    cli("verify", ctc / "base", ctc / "base", *flags, status=1)


def test_a_graph_is_written_merged_and_takes_no_adapter(ctc, tmp_path):
    result = merged(ctc / "base", ctc / "adapter", tmp_path / "onnx", "onnx")
    assert portamento.verify(ctc / "peft", result.output, vary="none").passed
    assert sum("DoRA merged (rank 4, scale 1.5)" in entry.reason for entry in result.ledger) >= 2
    assert "can't be merged" in refusal("transcribe", result.output, "a.wav", "--adapter", ctc / "adapter")


def test_merging_needs_no_framework(ctc, tmp_path):
    arguments = ("convert", ctc / "base", tmp_path / "out", "--to", "safetensors", "--adapter", ctc / "adapter")
    assert without(["torch", "peft", "transformers"], *arguments).returncode == 0
    found = load_file(tmp_path / "out")
    for name, wanted in load_file(ctc / "peft/model.safetensors").items():
        close(found[name], wanted.numpy(), 1e-6)


def test_a_head_that_the_base_lacks(ctc, tmp_path):
    transformers.Wav2Vec2Model.from_pretrained(ctc / "base").save_pretrained(tmp_path / "bare")
    shutil.copytree(ctc / "adapter", tmp_path / "adapter")
    shutil.copy(ctc / "base/vocab.json", tmp_path / "adapter")
    result = merged(tmp_path / "bare", tmp_path / "adapter", tmp_path / "port")
    kind = transformers.AutoModelForCTC
    close(logits(kind.from_pretrained(result.output), AUDIO), logits(kind.from_pretrained(ctc / "peft"), AUDIO))
    assert (result.output / "vocab.json").is_file()
    assert any("was trained on" in note and "bare" in note for note in result.notes)


def test_a_whole_state_dict_needs_its_alpha(ctc, tmp_path):
    shutil.copy(ctc / "state.pt", tmp_path)
    shutil.copy(ctc / "base/config.json", tmp_path)
    assert "--adapter" in refusal("convert", tmp_path / "state.pt", tmp_path / "port", "--to", "transformers")
    shutil.copy(ctc / "adapter/adapter_config.json", tmp_path)
    kind = transformers.Wav2Vec2ForCTC
    close(logits(portamento.load_model(tmp_path), AUDIO), logits(kind.from_pretrained(ctc / "peft"), AUDIO))
    moved = portamento.convert(tmp_path / "state.pt", tmp_path / "moved", "safetensors").output
    assert set(load_file(moved)) == set(torch.load(ctc / "state.pt"))


def test_an_adapter_given_as_the_model_names_its_base(ctc, tmp_path):
    torch.save({"epochs": 3}, ctc / "adapter/training_args.bin")
    for command in (
        ("convert", ctc / "adapter", tmp_path / "out", "--to", "onnx"),
        ("transcribe", ctc / "adapter", "a"),
    ):
        assert f"{ctc / 'base'} --adapter" in refusal(*command)


def test_an_adapter_beside_its_base(ctc, tmp_path):
    for name in ("base", "adapter"):
        shutil.copytree(ctc / name, tmp_path / "both", dirs_exist_ok=True)
    assert f"--adapter {tmp_path / 'both'}" in refusal("convert", tmp_path / "both", tmp_path / "x", "--to", "onnx")
    kind = transformers.Wav2Vec2ForCTC
    found = portamento.load_model(tmp_path / "both", adapter=tmp_path / "both")
    close(logits(found, AUDIO), logits(kind.from_pretrained(ctc / "peft"), AUDIO))


def test_a_library_class_with_transposed_layers(tmp_path):
    """Its c_proj is square, and PEFT saves fan_in_fan_out as it was for lm_head."""
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    base = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "base")
    model = trained(base, tmp_path / "adapter", target_modules=["attn.c_proj", "lm_head"], use_dora=True)
    port = merged(tmp_path / "base", tmp_path / "adapter", tmp_path / "port").output
    close(logits(transformers.GPT2LMHeadModel.from_pretrained(port), TOKENS), logits(model, TOKENS), 1e-5)


def test_ties_that_a_config_cannot_part_are_refused(tmp_path):
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    base = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "base")
    trained(base, tmp_path / "adapter", target_modules=["lm_head"])
    with pytest.raises(portamento.PortamentoError, match="has as one weight"):
        merged(tmp_path / "base", tmp_path / "adapter", tmp_path / "port")


class Mixed(torch.nn.Module):
    """One of each layer that PEFT adapts."""

    def __init__(self, width=6, depth=2):
        super().__init__()
        nn = torch.nn
        self.table = nn.Embedding(11, width)
        self.conv = nn.Conv1d(width, width, 3, padding=1)
        self.plane = nn.Conv2d(1, 3, (3, 1), padding=(1, 0))
        self.stack = nn.ModuleDict()
        self.stack["layers"] = nn.ModuleList(
            nn.ModuleDict({"up": nn.Linear(width, 9), "down": Conv1D(width, 9)}) for _ in range(depth)
        )
        self.attention = nn.MultiheadAttention(width, 1, batch_first=True)

    def forward(self, tokens):
        hidden = self.conv(self.table(tokens).mT).mT
        hidden = self.plane(hidden[:, None]).sum(1)
        for layer in self.stack["layers"]:
            hidden = hidden + layer["down"](layer["up"](hidden).tanh())
        return self.attention(hidden, hidden, hidden)[0]


_KEYS = st.sampled_from(["up", "down", "conv", "own", r"layers\.1\..*", "^stack.layers.0.up", r"\d.(up|down)", "table"])


@settings(max_examples=30, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    targets=st.lists(st.sampled_from(["table", "conv", "plane", "down", "attention"]), unique=True),
    ranks=st.dictionaries(_KEYS, st.integers(1, 5), max_size=3),
    alphas=st.dictionaries(_KEYS, st.integers(1, 9), max_size=3),
    dora=st.booleans(),
    stabilised=st.booleans(),
    choice=st.sampled_from(["listed", "pattern", "one layer", "excluded"]),
    width=st.integers(2, 7),
)
def test_any_mix_of_layers_and_patterns(tmp_path_factory, targets, ranks, alphas, dora, stabilised, choice, width):
    folder = tmp_path_factory.mktemp("mix")
    torch.manual_seed(width)
    base = Mixed(width)
    save_file(base.state_dict(), folder / "base.safetensors")
    if dora or "down" in targets:  # PEFT refuses the first of these with attention, and we the second
        targets = [name for name in targets if name != "attention"]
    targets = ["up", *targets]
    stated = {
        "listed": {},
        "pattern": {"target_modules": rf"(.*\.)?({'|'.join(targets)})"},
        "one layer": {"layers_to_transform": 1},
        "excluded": {"exclude_modules": r".*0\.up"},
    }[choice]
    # PEFT saves the keys sorted, and the first that matches counts.
    patterns = {"rank_pattern": dict(sorted(ranks.items())), "alpha_pattern": dict(sorted(alphas.items()))}
    stated = {"target_modules": targets, "use_dora": dora, "use_rslora": stabilised} | patterns | stated
    model = trained(base, folder / "adapter", **stated)
    output = merged(folder / "base.safetensors", folder / "adapter", folder / "out", "safetensors").output
    plain = Mixed(width).eval()
    plain.load_state_dict(load_file(output))
    tokens = torch.arange(11)[None]
    close(plain(tokens), model(tokens).detach().numpy(), 2e-5)


def test_a_class_and_a_live_module(tmp_path):
    torch.manual_seed(0)
    base = Mixed().eval()
    save_file(base.state_dict(), tmp_path / "base.safetensors")
    twin = Mixed()
    twin.load_state_dict(base.state_dict())
    model = trained(twin, tmp_path / "adapter", target_modules=["up", "conv"])
    torch.save(model.state_dict(), tmp_path / "state.pt")
    tokens = torch.arange(11)[None]
    wanted, before = model(tokens).detach().numpy(), base(tokens).detach().numpy()
    for weights in ("base.safetensors", "state.pt"):
        found = portamento.load_model(f"{__name__}:Mixed", weights=tmp_path / weights, adapter=tmp_path / "adapter")
        close(found(tokens), wanted, 1e-5)
    assert portamento.verify(
        base, model.merge_and_unload(), (tokens,), adapter=tmp_path / "adapter", vary="none"
    ).passed
    close(base(tokens), before, 0)


def _tensors(change):
    def edit(folder):
        path = folder / "adapter/adapter_model.safetensors"
        save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)

    return edit


def _stated(**changes):
    return lambda folder: edit_json(folder / "adapter/adapter_config.json", **changes)


def _base(**sizes):
    return lambda folder: save_file(Mixed(**sizes).state_dict(), folder / "base.safetensors")


def _cut(folder):
    path = folder / "adapter/adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (_base(width=8), "for another base: it changes a weight of shape"),
        (_base(depth=1), "stack.layers.1.up, which this model lacks"),
        (_base(depth=3), "targets stack.layers.2.up"),
        (_cut, "cut off"),
        (lambda folder: (folder / "adapter/adapter_config.json").unlink(), "has no adapter_config.json"),
        (lambda folder: (folder / "adapter/adapter_model.safetensors").unlink(), "has no adapter_model"),
        (_stated(peft_type="IA3"), "IA3"),
        (_stated(init_lora_weights="pissa_niter_4"), "pissa"),
        (_stated(layer_replication=[[0, 2]]), "layer_replication"),
        (_stated(use_something_new=True), "use_something_new"),
        (_stated(lora_alpha=None), "has no lora_alpha"),
        (_stated(r=8), "rank 8"),
        (_stated(use_dora=True), "lacks stack.layers.0.up.lora_magnitude_vector"),
        (_stated(target_modules=["down"]), "doesn't target"),
        (_stated(modules_to_save=["conv"]), "among its modules_to_save"),
        (_stated(alpha_pattern={"(": 1}), "not a regular expression"),
        (_stated(alpha_pattern={"(.*.*)*(.*.*)*x": 1}), "takes over"),
        (_tensors(lambda all: all | {"base_model.model.extra.weight": torch.ones(2)}), "extra.weight"),
        (_tensors(lambda all: {name: one * torch.nan for name, one in all.items()}), "NaN"),
        (_tensors(lambda all: {name: one for name, one in all.items() if "lora_B" not in name}), "lacks"),
    ],
)
def test_what_cannot_be_merged_is_refused(tmp_path, monkeypatch, spoil, cause):
    if cause == "takes over":
        monkeypatch.setattr("portamento.recipes.peft.patterns._MOST_SECONDS", 0.5)
    _base()(tmp_path)
    trained(Mixed(), tmp_path / "adapter", target_modules=["up"])
    spoil(tmp_path)
    flags = ("--to", "safetensors", "--adapter", tmp_path / "adapter")
    assert cause in " ".join(refusal("convert", tmp_path / "base.safetensors", tmp_path / "out", *flags).split())
    assert not (tmp_path / "out").exists()


def test_attention_after_a_transposed_layer_is_refused(tmp_path):
    _base()(tmp_path)
    trained(Mixed(), tmp_path / "adapter", target_modules=["down", "attention"])
    with pytest.raises(portamento.PortamentoError, match="transposed"):
        merged(tmp_path / "base.safetensors", tmp_path / "adapter", tmp_path / "out", "safetensors")


def test_a_conv_in_groups_is_refused(tmp_path):
    base = torch.nn.ModuleDict({"conv": torch.nn.Conv1d(4, 8, 3, groups=2)})
    save_file(base.state_dict(), tmp_path / "base.safetensors")
    trained(base, tmp_path / "adapter", target_modules=["conv"])
    with pytest.raises(portamento.PortamentoError, match="in groups"):
        merged(tmp_path / "base.safetensors", tmp_path / "adapter", tmp_path / "out", "safetensors")


def test_a_runtimes_own_file_takes_no_adapter(narrow_whisper, tmp_path):
    trained(Whisper.from_pretrained(narrow_whisper), tmp_path / "adapter", target_modules=["q_proj"])
    port = portamento.convert(narrow_whisper, tmp_path / "model.bin", "whisper-cpp", verify=False).output
    assert "can't be merged" in refusal("transcribe", port, "a.wav", "--adapter", tmp_path / "adapter")


@pytest.fixture(scope="module")
def all_linear(narrow_whisper, tmp_path_factory):
    """An adapter, and the same with a scale that is 3% off."""
    folder = tmp_path_factory.mktemp("all-linear")
    trained(Whisper.from_pretrained(narrow_whisper), folder / "right", target_modules="all-linear", r=16)
    shutil.copytree(folder / "right", folder / "wrong")
    edit_json(folder / "wrong/adapter_config.json", lora_alpha=6.18)
    return folder


def weights_status(base, adapter, port):
    reference = open_artifact(base, LoadOptions(), adapter=find_adapter(adapter))
    return check_account(reference, open_artifact(port, LoadOptions())).outcome.status


@pytest.mark.parametrize(
    ("merged_in", "to", "dtype"),
    [
        (torch.float32, "transformers", "float16"),
        (torch.bfloat16, "transformers", "bfloat16"),
        (torch.float32, "ctranslate2", "float16"),
        (torch.float32, "onnx", "float16"),
    ],
)
def test_pefts_merge_in_half_precision_is_the_same_model(narrow_whisper, all_linear, tmp_path, merged_in, to, dtype):
    base = Whisper.from_pretrained(narrow_whisper, dtype=merged_in)
    shutil.copytree(narrow_whisper, tmp_path / "peft")
    peft.PeftModel.from_pretrained(base, all_linear / "right").merge_and_unload().save_pretrained(tmp_path / "peft")
    port = portamento.convert(tmp_path / "peft", tmp_path / "port", to, dtype=dtype, verify=False).output
    assert weights_status(narrow_whisper, all_linear / "right", port) == "passed"
    assert weights_status(narrow_whisper, all_linear / "wrong", port) == "failed"


def test_a_second_adapter_is_not_left_out_in_silence(ctc, tmp_path):
    twice = ("--adapter", ctc / "adapter") * 2
    assert "2 times" in refusal("convert", ctc / "base", tmp_path / "port", "--to", "transformers", *twice)


@pytest.mark.parametrize("saved_as", ["BertForPreTraining", "BertModel"])
def test_a_classifier_on_a_pretrained_base(tmp_path, saved_as):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    getattr(transformers, saved_as)(transformers.BertConfig(vocab_size=20, **sizes)).save_pretrained(tmp_path / "base")
    base = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    model = trained(base, tmp_path / "adapter", task_type="SEQ_CLS")
    port = merged(tmp_path / "base", tmp_path / "adapter", tmp_path / "port").output
    assert config_of(port)["architectures"] == ["BertForSequenceClassification"]
    close(logits(type(base).from_pretrained(port), TOKENS), logits(model, TOKENS))


def test_a_users_second_head_leaves_the_first_in_place(ctc, tmp_path):
    class WithAccents(transformers.Wav2Vec2ForCTC):
        pass

    base = WithAccents.from_pretrained(ctc / "base")
    base.accents = torch.nn.Linear(base.config.hidden_size, 3)
    trained(base, tmp_path / "adapter", target_modules=["q_proj"], modules_to_save=["accents"])
    port = merged(ctc / "base", tmp_path / "adapter", tmp_path / "port.safetensors", "safetensors").output
    assert {"lm_head.weight", "accents.weight"} <= set(load_file(port))
