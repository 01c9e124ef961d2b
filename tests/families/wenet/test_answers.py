"""Against what WeNet itself computed, in three eras."""

import numpy as np
import paddle
import pytest
import torch
from safetensors.numpy import load_file
from support import all_bits, close

import portamento

CASES = ("aishell_2021", "u2pp", "bpu")
INPUTS = ("feats", "feats_lengths", "targets", "target_lengths")


@pytest.fixture(
    scope="module", params=[(case, target) for case in CASES for target in ("source", "wenet", "paddle")], ids=str
)
def ported(request, shared, tmp_path_factory):
    case, target = request.param
    folder = shared / "wenet" / case
    expected = load_file(folder / "expected.safetensors")
    if target != "source":
        result = portamento.convert(folder, tmp_path_factory.mktemp(case) / target, target, gradients=True)
        assert set(vars(result.levels).values()) == {"passed"} and len(result.gradients) > 100
        folder = result.output
    return folder, target, expected


def test_layers_losses_and_gradients(ported, tmp_path):
    folder, target, expected = ported
    portamento.trace(folder, tmp_path / "trace", {name: expected[name] for name in INPUTS}, gradients=True)
    found, valid = load_file(tmp_path / "trace"), expected["encoder_mask"][:, 0]
    layers = {
        "embed_out": "encoder.embed",
        "encoder_out": "output/encoder_out",
        "ctc_log_probs": "output/ctc_log_probs",
    }
    for name, layer in (layers | {f"encoder_layer.{n}": f"encoder.encoders.{n}" for n in (0, 1)}).items():
        close(found[layer][valid], expected[name][valid])
    close(found["encoder.global_cmvn"][:1, :8], expected["cmvn_out"])
    steps = np.arange(expected["ys_in"].shape[1]) <= expected["target_lengths"][:, None]
    for name in {"decoder_logits", "r_decoder_logits"} & set(expected):
        close(found[f"output/{name}"][steps], expected[name][steps])
    for name in ("loss", "loss_ctc", "loss_att"):
        close(found[f"loss/{name}"], expected[name].reshape(()))
    for name in (name for name in expected if name.startswith("grad.")):
        turned = target == "paddle" and any(part in name for part in (".linear_", ".w_", "ctc_lo"))
        gradient = found[name.replace("grad.", "gradient/")]
        close(gradient.T if turned else gradient, expected[name])


def test_streaming_outputs_and_caches(ported):
    folder, target, expected = ported
    if "stream.out" not in expected:
        pytest.skip("this model is not causal")
    model, tensor = portamento.load_model(folder), paddle.to_tensor if target == "paddle" else torch.tensor
    stride, feats, caches, outputs = 4 * model.config.stride, expected["stream.feats"], (None, None), []
    with torch.no_grad():
        for n in range(10):
            window = tensor(feats[:, n * stride : feats.shape[1] - (9 - n) * stride])
            hidden, *caches = model.encoder.forward_chunk(window, 4 * n, 12, *caches)
            outputs.append(hidden.numpy())
        whole = model.encoder(tensor(feats), tensor([feats.shape[1]]), 4, 3)[0].numpy()
        assert np.isfinite(model.encoder.forward_chunk(window, 10**6, 12, *caches)[0].numpy()).all()
    close(np.concatenate(outputs, 1), expected["stream.out"])
    close(whole, expected["stream.masked_full_out"])
    close(caches[0].numpy(), expected["stream.att_cache"])
    close(caches[1].numpy(), expected["stream.cnn_cache"])


@pytest.mark.parametrize("case", CASES)
def test_a_round_trip_returns_the_same_bits(shared, tmp_path, case):
    there = portamento.convert(shared / "wenet" / case, tmp_path / "paddle", "paddle", verify=False)
    portamento.convert(tmp_path / "paddle", tmp_path / "wenet", "wenet", verify=False)
    dropped = {entry.sources[0] for entry in there.ledger if entry.action == "dropped"}
    assert all(any(part in name for part in ("concat_linear", ".pe", "num_batches")) for name in dropped)
    before, after = (
        all_bits(torch.load(folder / "final.pt")) for folder in (shared / "wenet" / case, tmp_path / "wenet")
    )
    assert {n: v for n, v in before.items() if n not in dropped} == {n: v for n, v in after.items() if n not in dropped}
