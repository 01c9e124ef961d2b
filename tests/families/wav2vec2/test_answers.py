"""Against what torchaudio, fairseq and transformers 4 computed."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchaudio
import transformers
from safetensors.numpy import load_file
from support import all_bits, close

import portamento
from portamento.speech.features import normalize

CASES = {
    **{name: f"torchaudio/{name}/model.pt" for name in ("mms", "base", "wavlm")},
    **{name: f"fairseq/{name}/checkpoint_best.pt" for name in ("wav2vec2_ctc", "hubert")},
    **{name: f"flax/{name}" for name in ("flax", "pytorch")},
}
TARGETS = ("transformers", "torchaudio", "flax")


def run_in_own_library(folder, target, audio):
    if target == "flax":
        return portamento.load_model(folder)(audio)
    if target == "torchaudio":
        stored = json.loads((folder / "torchaudio.json").read_text())
        model = getattr(torchaudio.models, stored["factory"])(**stored["arguments"])
        model.load_state_dict(torch.load(folder / "model.pt"))
    else:
        kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
        model, report = kind.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
    return model.eval()(torch.from_numpy(audio))[0]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES)
def test_each_case_gives_its_expected_tensors_in_each_target(shared, tmp_path, short_speech, case, target):
    source, port = shared / CASES[case], tmp_path / "port"
    result = portamento.convert(source, port, target, audio=short_speech)
    assert result.passed and result.levels.outputs == "passed"
    assert result.reference.stand_in == ("fairseq" in CASES[case])
    expected = load_file(source.parent / "expected.safetensors")
    if "lengths" not in expected:
        audio = normalize(expected["audio"], 1e-5) if case == "wav2vec2_ctc" else expected["audio"]
        close(
            run_in_own_library(port, target, audio).squeeze(), expected.get("logits", expected.get("hidden")).squeeze()
        )
        return
    assert result.reference.name.startswith("torchaudio 2.")
    for item, length in enumerate(expected["lengths"]):
        audio = expected["audio"][item : item + 1, :length]
        close(run_in_own_library(port, target, audio).squeeze(), expected[f"{item}.output"].squeeze())
    portamento.trace(port, tmp_path / "trace", {"audio": audio})
    traced = load_file(tmp_path / "trace")
    for ending, name in (("feature_extractor", "features"), ("r.layers.0", "layer.0"), ("r.layers.1", "layer.1")):
        (found,) = (values for key, values in traced.items() if key.endswith(ending) and "/" not in key)
        found = found.swapaxes(1, 2) if (target, name) == ("transformers", "features") else found
        close(found.squeeze(), expected[f"{item}.{name}"].squeeze())


@pytest.mark.parametrize("case", CASES)
def test_round_trips_return_the_same_bits(shared, tmp_path, case):
    for first, second in itertools.permutations(TARGETS, 2):
        start, there, back = (tmp_path / f"{first}-{second}-{step}" for step in range(3))
        portamento.convert(shared / CASES[case], start, first, verify=False)
        portamento.convert(start, there, second, verify=False)
        portamento.convert(there, back, first, verify=False)
        before, after = all_bits(portamento.open(start)), all_bits(portamento.open(back))
        if second == "torchaudio":  # which has no mask embedding
            before, after = ({k: v for k, v in side.items() if "masked_spec" not in k} for side in (before, after))
        assert before == after
        if first == "torchaudio" and case in ("mms", "base", "wavlm"):
            source = all_bits(torch.load(shared / CASES[case]))
            for old, new in (("weight_g", "original0"), ("weight_v", "original1")):
                source = {name.replace(old, f"parametrizations.weight.{new}"): data for name, data in source.items()}
            assert after == source


def test_flax_weights_are_those_that_transformers_4_saved(shared, tmp_path):
    portamento.convert(shared / "flax/pytorch", tmp_path / "port", "flax", verify=False)
    assert all_bits(portamento.open(tmp_path / "port")) == all_bits(portamento.open(shared / "flax/flax"))


@pytest.mark.parametrize("case", ["mms", "base", "wavlm"])
def test_the_stand_in_computes_what_torchaudio_does(shared, monkeypatch, case):
    monkeypatch.setitem(sys.modules, "torchaudio", None)
    model = portamento.load_model(shared / CASES[case])
    assert type(model).__module__.startswith("portamento")
    expected = load_file(shared / "torchaudio" / case / "expected.safetensors")
    close(
        model(torch.from_numpy(expected["audio"][:1, : expected["lengths"][0]]))[0].squeeze(),
        expected["0.output"].squeeze(),
    )


def test_transformers_4_loads_our_flax_file(shared, tmp_path):
    older = Path(sys.prefix, "transformers4")
    assert older.is_dir(), "`make test` installs it"
    portamento.convert(shared / CASES["mms"], tmp_path / "port", "flax", verify=False)
    expected = load_file(shared / "torchaudio/mms/expected.safetensors")
    np.save(tmp_path / "audio.npy", expected["audio"][:1, : expected["lengths"][0]])
    code = (
        "import jax, numpy as np; from transformers import FlaxWav2Vec2ForCTC as M;"
        "m, params = M.from_pretrained('port', _do_init=False); assert not m._missing_keys;"
        "np.save('logits.npy', jax.jit(lambda x: m(x, params=params).logits)(np.load('audio.npy')))"
    )
    environment = os.environ | {"PYTHONPATH": str(older), "USE_TORCH": "0", "USE_FLAX": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    close(np.load(tmp_path / "logits.npy").squeeze(), expected["0.output"].squeeze())
