"""Small NeMo archives, packed with tarfile and torch, and NeMo's own answers for the shared ones."""

import io
import json
import string
import tarfile
from dataclasses import dataclass

import sentencepiece
import soundfile
import torch
import yaml
from safetensors.numpy import load_file

from portamento.families.parakeet.nemo_config import read_config
from portamento.families.parakeet.sections import Section
from portamento.families.parakeet.tokenizer import Tokenizer
from portamento.families.parakeet.torch_net import Parakeet
from portamento.speech.audio import PROBE_TEXT

HEADS = [("ctc", "ctc"), ("tdt", "transducer"), ("hybrid_rnnt", "transducer"), ("hybrid_rnnt", "ctc")]
SENTENCES = [PROBE_TEXT.lower(), "a quick brown fox jumps over the lazy dog", " ".join(string.ascii_lowercase)]


@dataclass
class Answers:
    arrays: dict
    texts: dict
    clips: list

    @classmethod
    def of(cls, folder):
        arrays = load_file(folder / "expected.safetensors")
        clips = [audio[:length] for audio, length in zip(arrays["audio"], arrays["lengths"], strict=True)]
        return cls(arrays, json.loads((folder / "expected.json").read_text()), clips)

    def features(self, item):
        return self.arrays["features"][item, : self.arrays["features_lengths"][item]]

    def recordings(self, folder):
        paths = [folder / f"{item}.wav" for item in range(len(self.clips))]
        for path, clip in zip(paths, self.clips, strict=True):
            soundfile.write(path, clip, 16_000, "FLOAT")
        return paths


@dataclass
class Archive:
    config: dict
    weights: dict
    files: dict

    @classmethod
    def of(cls, path):
        with tarfile.open(path) as tar:
            files = {one.name.removeprefix("./"): tar.extractfile(one).read() for one in tar if one.isfile()}
        weights = torch.load(io.BytesIO(files.pop("model_weights.ckpt")))
        return cls(yaml.safe_load(files.pop("model_config.yaml")), weights, files)

    def set(self, key, value):
        *sections, last = key.split(".")
        place = self.config
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = value
        return self

    def save(self, path, mode="w", zipped=True):
        weights = io.BytesIO()
        torch.save(self.weights, weights, _use_new_zipfile_serialization=zipped)
        config = yaml.safe_dump(self.config).encode()
        with tarfile.open(path, mode) as tar:
            for name, data in (
                self.files | {"model_config.yaml": config, "model_weights.ckpt": weights.getvalue()}
            ).items():
                member = tarfile.TarInfo(name if name.startswith(("/", "..")) else f"./{name}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
        return path


def trained_tokenizer(algorithm="bpe", size=40, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=model,
        model_type=algorithm,
        vocab_size=size,
        hard_vocab_limit=False,
        minloglevel=2,
        **{"bos_id": -1, "eos_id": -1} | options,
    )
    return model.getvalue()


def random_archive(heads=("ctc",), durations=(), tokenizer=None, **encoder):
    """With only the keys that have no default."""
    tokenizer = tokenizer or trained_tokenizer()
    sizes = {"feat_in": 80, "n_layers": 1, "d_model": 16, "subsampling": "dw_striding", "subsampling_factor": 8}
    config = {
        "preprocessor": {"features": 80, "window_size": 0.025},
        "encoder": sizes | {"subsampling_conv_channels": 4, "conv_kernel_size": 5} | encoder,
        "tokenizer": {"type": "bpe", "model_path": "nemo:abc_tokenizer.model"},
        "decoder": {},
    }
    if "transducer" in heads:
        config["decoder"] = {"prednet": {"pred_hidden": 12, "pred_rnn_layers": 2}}
        config["joint"] = {"jointnet": {"joint_hidden": 12, "activation": "relu"}, "num_extra_outputs": len(durations)}
        config["decoding"] = {"durations": list(durations), "greedy": {"max_symbols": 3}}
        config |= {"aux_ctc": {"decoder": {}}} if "ctc" in heads else {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        weights = Parakeet(read_config(Section("", config), Tokenizer.parse(tokenizer, "")).config).state_dict()
        for name, tensor in weights.items():
            if tensor.ndim > 1:
                tensor.normal_(std=tensor[0].numel() ** -0.5)
            elif tensor.ndim:
                tensor.add_(0.3 * torch.rand_like(tensor))
            if name.endswith("embed.weight"):
                tensor.mul_(6)[-1] = 0
    renamed = {"joint_net.2": "joint_net.1"} if "transducer" in heads else {"ctc_decoder": "decoder"}
    ((old, new),) = renamed.items()
    weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    return Archive(config, weights, {"abc_tokenizer.model": tokenizer})
