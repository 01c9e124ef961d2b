"""A half-precision checkpoint of every layout, with its rounding taken out, is its source again."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from families.opening import opened
from safetensors.torch import load_file, save_file
from tiny import LAYER_NORM, saved_transformers, small_dcae

import portamento
from portamento.families.weight_norms import with_norms_folded
from portamento.tensors import Held, ops
from portamento.tensors.dtypes import DTYPES
from portamento.tensors.tensor import leeway
from portamento.verification.originals import find_originals, rounds_to
from testbed.weights import shaken

RANDOM = np.random.default_rng(0)
AUDIO = {"audio": RANDOM.standard_normal((1, 2000), np.float32)}
FEATS = {"feats": RANDOM.standard_normal((1, 40, 80), np.float32)}
LAYOUTS = ("transformers", "torchaudio", "flax", "fairseq", "wenet", "paddle", "encodec", "diffusers")


def encodec():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_filters": 2, "upsampling_ratios": [4, 2], "codebook_size": 4, "num_lstm_layers": 1}
    return shaken(transformers.EncodecModel(transformers.EncodecConfig(**sizes, target_bandwidths=[12.0])))


@pytest.fixture(scope="module", params=LAYOUTS)
def pair(request, shared, tmp_path_factory):
    """A source, its float32 port, and inputs. torchaudio packs WavLM's projections, and Flax and Paddle transpose."""
    layout, folder = request.param, tmp_path_factory.mktemp("pair")
    source, inputs = folder / "source", AUDIO
    if layout in ("encodec", "diffusers"):
        (encodec() if layout == "encodec" else small_dcae()).save_pretrained(source)
        return opened(source), opened(source), opened(source).load().examples[-1 if layout == "diffusers" else 1]
    if layout == "fairseq":
        source = min((shared / "fairseq").rglob("*.pt"))
        return opened(source), opened(source), inputs
    if layout in ("wenet", "paddle"):
        source, inputs = shared / "wenet" / "u2pp", FEATS
    else:
        saved_transformers(source, "WavLMForCTC", **LAYER_NORM)
    port = portamento.convert(source, folder / "port", layout, verify=False).output
    return opened(source), opened(port), inputs


def edited(artifact, tensors):
    model = artifact.model
    checkpoint = replace(model.checkpoint, tensors=model.checkpoint.tensors | tensors)
    return artifact.family.artifact(replace(model, checkpoint=checkpoint, edited=True))


def in_dtype(artifact, dtype):
    return edited(artifact, {name: ops.cast(t, DTYPES[dtype], name) for name, t in artifact.weights().items()})


def wrong_names(account):
    return [one.name for one in account.expected if not rounds_to(one.wanted.read(), one.stored, leeway(one.wanted))]


def outputs(artifact, inputs):
    loaded = artifact.load()
    return [v for v in loaded.runner.run(loaded.check_inputs(inputs)).values() if v.dtype.kind == "f"]


def gap(reference, port):
    return max(np.abs(a - b).max() / np.abs(a).max() for a, b in zip(reference, port, strict=True))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_rounding_comes_out(pair, dtype):
    source, port, inputs = pair
    assert port.rounding() is None
    half = in_dtype(port, dtype)
    rounding, account = half.rounding(), half.account(source.canonical())
    assert rounding.scheme == dtype
    assert (rounding.in_float16 is not None) == (dtype == "float16" and port.model.layout != "flax")
    assert not account.faults and not wrong_names(account)
    assert {name for one in account.expected for name in one.sources} == set(source.canonical().tensors)
    wanted = {one.name: one.wanted for one in account.expected}
    restored = rounding.without({name: wanted[name] for name in rounding.tensors})
    assert restored.rounding() is None
    exact = outputs(port, inputs)
    assert gap(exact, outputs(restored, inputs)) < 1e-5 < gap(exact, outputs(half, inputs))


def test_originals_are_found_by_value_in_a_reference_with_folded_norms(pair):
    _, port, _ = pair
    rounding = in_dtype(port, "float16").rounding()
    nameless = {str(n): tensor for n, tensor in enumerate(with_norms_folded(port.weights()).values())}
    assert not find_originals(rounding.tensors, nameless).lost


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_each_used_tensor_is_held_to_the_source(pair, dtype):
    source, port, _ = pair
    used = {name for entry in port.family.canonical(port.model).ledger if entry.targets for name in entry.sources}
    names = [name for name in port.weights() if name in used and "mask" not in name]
    norms = [name for name in names if name.endswith(("_g", "original0", "in_proj_weight"))]
    for name in {*names[::17], *norms[:3]}:
        values = port.weights()[name].read().copy()
        values.flat[-1] += 0.01 * max(np.abs(values).max(), 1)
        assert wrong_names(in_dtype(edited(port, {name: Held(values)}), dtype).account(source.canonical())), name


def test_missing_and_extra_tensors_are_faults(tmp_path):
    for name, layers in (("deep", 2), ("shallow", 1)):
        saved_transformers(tmp_path / name, num_hidden_layers=layers)
    deep, shallow = opened(tmp_path / "deep"), opened(tmp_path / "shallow")
    for port, reference in ((deep, shallow), (shallow, deep)):
        assert port.account(reference.canonical()).faults[0].layer == "encoder.layers.1.attention.q_proj"
    assert deep.account(replace(deep.canonical(), family="another")) is None


def test_a_library_folder_may_spell_its_weight_norms_either_way(tmp_path):
    for name in ("new", "old"):
        encodec().save_pretrained(tmp_path / name)
    file, spelled = tmp_path / "old/model.safetensors", {}
    for name, tensor in load_file(file).items():
        for new, old in (("original0", "weight_g"), ("original1", "weight_v")):
            name = name.replace(f"parametrizations.weight.{new}", old)
        spelled[name] = tensor
    save_file(spelled, file)
    account = opened(tmp_path / "old").account(opened(tmp_path / "new").canonical())
    assert not account.faults and not wrong_names(account)
    save_file(dict(list(spelled.items())[1:]), file)
    assert opened(tmp_path / "old").account(opened(tmp_path / "new").canonical()).faults


def test_float8_weights_are_rounding_too(tmp_path):
    small_dcae().save_pretrained(tmp_path)
    source = opened(tmp_path)
    port = in_dtype(source, "float8_e4m3fn")
    assert port.rounding().scheme == "float8_e4m3fn" and not wrong_names(port.account(source.canonical()))
