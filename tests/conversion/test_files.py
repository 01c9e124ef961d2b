"""Each file of a source's folder is in the port, or is named as left out."""

import json
import os
import shutil

import pytest
import tiny
import torch
import transformers
from conversion.folders import LABELS, fates, put, wav2vec2
from parakeet_models import random_archive
from safetensors.torch import save_file
from support import cli, cli_json, edit_json, refusal

import portamento
from portamento.conversion.targets import destinations, is_one_file
from testbed.conformer import experiment, u2pp
from testbed.whisper_models import narrow

CARDS = ("README.md", "LICENSE")
STRAYS = (
    "notes.rtf",
    "old.ckpt",
    "training_args.bin",
    "4gram.arpa",
    ".git/HEAD",
    "__pycache__/a.pyc",
    "lora/adapter_config.json",
    "runs/first/events.out.1",
    *(f"clips/{index}.wav" for index in range(20)),
)
PORTS = [(family, name) for name, destination in destinations().items() for family in destination.exporters]
READ = {
    "wav2vec2": ("model.safetensors", "config.json", "preprocessor_config.json", "vocab.json", "tokenizer_config.json"),
    "wenet": ("final.pt", "train.yaml", "units.txt"),
    "whisper": ("model.safetensors", "config.json", "generation_config.json", "tokenizer.json"),
    "parakeet": ("model.safetensors", "config.json", "tokenizer.json"),
    "acestep": ("model.pt",),
    "library": ("config.json",),
    None: ("model.safetensors",),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return wav2vec2(tmp_path_factory.mktemp("clean"))


@pytest.fixture
def source(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "source")


@pytest.fixture(scope="module")
def sources(tmp_path_factory, clean):
    root = tmp_path_factory.mktemp("sources")
    shutil.copytree(clean, root / "wav2vec2")
    units = ["<blank>", "<unk>", *"abcde", "<sos/eos>"]
    experiment(root / "wenet", u2pp(width=32, layers=1, units=8, hidden=64, heads=2), units)
    narrow(root / "whisper")
    archive = random_archive().save(tmp_path_factory.mktemp("nemo") / "a.nemo")
    (portamento.convert(archive, root / "parakeet", "transformers", verify=False).output / "portamento.json").unlink()
    (root / "acestep").mkdir()
    tiny.ace_step_file(root / "acestep/model.pt")
    dcae = tiny.small_dcae()
    type(dcae).from_config(dcae.config, in_channels=3).save_pretrained(root / "diffusers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained(root / "transformers")
    for folder in list(root.iterdir()):
        put(folder, *CARDS, *STRAYS)
    return root


@pytest.mark.parametrize(("family", "target"), PORTS)
def test_each_port_accounts_for_every_file_of_its_folder(sources, tmp_path, short_speech, family, target):
    folder = sources / {"library": target, None: "wav2vec2"}.get(family, family)
    result = portamento.convert(folder, tmp_path / "port", target, verify=False, audio=short_speech)
    found, said = fates(result, "file"), " ".join(result.notes)
    assert len(found) == sum(part.kind == "file" for part in result.parts)
    for path in filter(os.path.isfile, folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        (entry,) = [one for one in found if one == name or (one.endswith("/") and name.startswith(one))]
        copy = result.output / name
        if found[entry] == "kept":
            assert copy.read_bytes() == path.read_bytes()
        if found[entry] == "dropped":
            assert entry in said and not copy.exists()
        if name in STRAYS:
            assert found[entry] == "dropped"
    assert all(found[name] != "dropped" for name in READ[family])
    assert {found[name] for name in CARDS} == {"dropped" if is_one_file(target) or target == "coreml" else "kept"}
    if not is_one_file(target):
        assert "notes.rtf" in (result.output / "portamento.json").read_text()


def test_the_terminal_and_the_json_say_it(source, tmp_path):
    put(source, "README.md", "pytorch_model.bin")
    arguments = ("--to", "flax", "--no-verify")
    shown = " ".join(cli("convert", source, tmp_path / "a", *arguments, "--layers").stdout.split())
    assert "copied: README.md" in shown and "in another format): pytorch_model.bin." in shown
    parts = cli_json("convert", source, tmp_path / "b", *arguments)["parts"]
    assert {"kind": "file", "name": "README.md", "action": "kept", "reason": ""} in parts


@pytest.mark.parametrize("target", ["transformers", "onnx"])
def test_a_language_model_goes_along_with_the_processor_that_loads_it(source, tmp_path, target):
    names = ("alphabet.json", "language_model/attrs.json", "language_model/5gram.bin", "language_model/unigrams.txt")
    put(source, *names, text="{}")
    edit_json(source / "preprocessor_config.json", processor_class="Wav2Vec2ProcessorWithLM")

    def port(name, **arguments):
        result = portamento.convert(source, tmp_path / name, target, verify=False, **arguments)
        assert "processor_class" not in json.loads((result.output / "preprocessor_config.json").read_text())
        settings = json.loads((result.output / "tokenizer_config.json").read_text())
        return settings["processor_class"], [(result.output / name).is_file() for name in names]

    assert port("whole") == ("Wav2Vec2ProcessorWithLM", [True] * 4)
    put(tmp_path, "labels.txt", text="\n".join(LABELS).lower())
    assert port("relabelled", vocab=tmp_path / "labels.txt") == ("Wav2Vec2Processor", [False] * 4)
    shutil.rmtree(source / "language_model")
    (source / "alphabet.json").unlink()
    assert port("never downloaded") == ("Wav2Vec2Processor", [False] * 4)


def test_nothing_is_taken_from_around_a_bare_checkpoint(tmp_path):
    downloads = tmp_path / "downloads"
    put(downloads, "README.md", "tax return.pdf", "model.yaml", "other.pt", "photos/a.jpg")
    put(downloads, "config.json", text="{}")
    bare = tiny.torchaudio_file(downloads / "model.pt", width=32)
    result = portamento.convert(bare, tmp_path / "port", "flax", verify=False)
    left_out = dict.fromkeys(("README.md", "model.yaml", "config.json"), "dropped")
    assert fates(result, "file") == {"model.pt": "changed"} | left_out
    assert not (result.output / "README.md").exists() and "tax" not in (result.output / "portamento.json").read_text()


def test_links_odd_names_and_a_crowd(source, tmp_path):
    blobs, snapshot = source.rename(tmp_path / "blobs"), tmp_path / "snapshot"
    put(blobs, "README.md")
    put(snapshot, *(f"{index}.wav" for index in range(1003)), os.fsdecode(b"caf\xe9.doc"))
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    put(tmp_path, "private")
    links = {"LICENSE": tmp_path / "private", "NOTICE": "nowhere", "up": tmp_path, "loop": "loop", "blobs": blobs}
    for name, place in links.items():
        (snapshot / name).symlink_to(place)
    os.mkfifo(snapshot / "COPYING")
    result = portamento.convert(snapshot, tmp_path / "port", "transformers", verify=False)
    found = fates(result, "file")
    assert found["README.md"] == "kept" and not (result.output / "README.md").is_symlink()
    assert {found[name] for name in ("LICENSE", "NOTICE", "COPYING", "7 more files")} == {"dropped"}
    assert not (result.output / "LICENSE").exists()


def test_a_preprocessor_that_the_library_overrides_is_left_out_only_if_it_differs(source, tmp_path):
    transformers.AutoProcessor.from_pretrained(source).save_pretrained(source)

    def fate(name):
        return fates(portamento.convert(source, tmp_path / name, "flax", verify=False), "file")[
            "preprocessor_config.json"
        ]

    assert fate("same") == "changed"
    edit_json(source / "preprocessor_config.json", do_normalize=False)
    assert fate("other") == "dropped"


def test_a_config_that_was_replaced_is_left_out(source, tmp_path):
    given = shutil.copyfile(source / "config.json", tmp_path / "mine.json")
    result = portamento.convert(source, tmp_path / "port", "flax", config=given, verify=False)
    assert fates(result, "file")["config.json"] == "dropped"


def test_another_runs_config_and_labels_are_not_taken_for_the_models(sources, tmp_path):
    folder = shutil.copytree(sources / "wenet", tmp_path / "exp")
    put(folder, "older.yaml", text=(folder / "train.yaml").read_text().replace("num_blocks: 1", "num_blocks: 2"))
    put(folder, "words.txt", text=(folder / "units.txt").read_text().replace("a ", "z "))
    found = fates(portamento.convert(folder / "final.pt", tmp_path / "port", "paddle", verify=False), "file")
    assert [found[name] for name in ("train.yaml", "units.txt")] == ["changed"] * 2
    assert [found[name] for name in ("older.yaml", "words.txt")] == ["dropped"] * 2


@pytest.mark.parametrize("family", ["wav2vec2", "transformers"])
def test_an_adapter_beside_its_base_is_refused_or_named(sources, tmp_path, family):
    folder = shutil.copytree(sources / family, tmp_path / "source")
    put(folder, "adapter_config.json", "adapter_model.safetensors", text="{}")
    assert "adapter_config.json" in refusal("convert", folder, tmp_path / "port", "--to", "transformers")
    assert "adapter_config.json" in refusal("verify", sources / family, folder)
    result = portamento.convert(folder / "model.safetensors", tmp_path / "port", "transformers", verify=False)
    assert fates(result, "file")["adapter_model.safetensors"] == "dropped" and not list(result.output.glob("adapter*"))
    assert any("is not applied" in note for note in result.notes)


def test_a_class_with_code_of_its_own_keeps_it(sources, tmp_path):
    folder = shutil.copytree(sources / "transformers", tmp_path / "source")
    put(folder, "modeling_mine.py", text="raise SystemExit")
    assert not (
        portamento.convert(folder, tmp_path / "a", "transformers", verify=False).output / "modeling_mine.py"
    ).exists()
    edit_json(folder / "config.json", auto_map={"AutoModel": "modeling_mine.Mine"})
    assert (
        portamento.convert(folder, tmp_path / "b", "transformers", verify=False).output / "modeling_mine.py"
    ).exists()


def test_each_sources_folder_is_accounted_for(tmp_path):
    for name in "ab":
        put(tmp_path / name, f"{name}.md")
        save_file({"w": torch.ones(2)}, tmp_path / name / "model.safetensors")
    result = portamento.convert([tmp_path / "a", tmp_path / "b"], tmp_path / "mean.npz", "npz", average=True)
    assert set(fates(result, "file")) == {"1:a.md", "1:model.safetensors", "2:b.md", "2:model.safetensors"}


def test_the_sources_card_does_not_replace_the_users(tmp_path):
    source, port = wav2vec2(tmp_path / "source"), tmp_path / "port"
    put(port, "README.md", text="mine")
    for version in ("first", "second"):
        put(source, *CARDS, text=version)
        result = portamento.convert(source, port, "transformers", verify=False, force=True)
        assert [(port / name).read_text() for name in CARDS] == ["mine", version]
        assert [fates(result, "file")[name] for name in CARDS] == ["dropped", "kept"]
    put(port, "LICENSE", text="edited")
    portamento.convert(source, port, "transformers", verify=False, force=True)
    assert (port / "LICENSE").read_text() == "edited"
