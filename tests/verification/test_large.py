"""What is done for large models, tried on small ones by lowering the limits: no verdict may change."""

import copy
import errno
import gc
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tiny
import torch
import transformers
from support import cli, refusal
from torch import nn

import portamento
from portamento.backends.torch.runner import TorchRunner
from portamento.errors import OutOfDisk, OutOfMemory
from portamento.speech.audio import bundled_clip
from portamento.verification.spool import Spool
from testbed.faults.catalogue import wrong_ports
from testbed.weights import shaken

FRAMES = 2000
X = torch.randn(1, FRAMES, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def small_limits(monkeypatch):
    limits = {
        "probe.extent.LARGE_BYTES": 2**19,
        "probe.arrays.LARGE_BYTES": 2**19,
        "probe.extent.EXCERPT_BYTES": 2**17,
        "estimates.COSTLY_BYTES": 0,
        "landmarks.LANDMARK_BYTES": 2**19,
        "sections.SECTION_BYTES": 2**19,
        "spool.MEMORY_BYTES": 2**17,
    }
    for name, limit in limits.items():
        monkeypatch.setattr(f"portamento.verification.{name}", limit)


def chain():
    torch.manual_seed(0)
    return shaken(nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(16, 16), nn.LayerNorm(16)))))


def changed(model, layer, change):
    port = copy.deepcopy(model)
    port[layer].register_forward_hook(lambda _, inputs, y: change(y))
    return port


def test_a_right_port_has_its_layers_compared_on_an_excerpt(small_limits):
    verdict = portamento.verify(chain(), chain(), (X,))
    assert verdict and len(verdict.layers) == 13
    assert verdict.cases[:2] == ["inputs, an excerpt", "inputs"]
    assert verdict.coverage.outputs_only == ["inputs", "longer"]
    assert verdict.coverage.variations == ["length", "batch", "level", "repeat"]


@pytest.mark.parametrize("vary", [None, "none"])
@pytest.mark.parametrize("layer", [0, 5, 11])
def test_a_fault_in_one_frame_and_channel_past_the_excerpt_is_located(small_limits, layer, vary):
    def one_value(y):
        y[:, 1700:1701, 3] += 1e-3
        return y

    found = portamento.verify(chain(), changed(chain(), layer, one_value), (X,), vary=vary).first_divergence
    assert (found.layer, found.case) == (str(layer), "inputs")


@pytest.mark.parametrize("layer", [0, 5])
def test_a_fault_in_one_frame_is_located_though_later_layers_damp_it(small_limits, layer):
    def one_value(y):
        y[:, 1700:1701, 3] += 1e-2
        return y

    reference = chain()
    reference[-1].weight.data *= 1e-4
    reference[-1].bias.data += 1
    port = changed(reference, layer, one_value)
    assert (reference(X) - port(X)).abs().max() < 2e-6
    found = portamento.verify(reference, port, (X,), vary="none").first_divergence
    assert (found.layer, found.case) == (str(layer), "inputs")


def test_a_port_that_raises_past_the_excerpt_is_located(small_limits):
    port = changed(chain(), 4, lambda y: y + torch.zeros(1000, 16)[: y.shape[1]])
    found = portamento.verify(chain(), port, (X,)).first_divergence
    assert (found.layer, found.case) == ("4", "inputs") and "the port raised" in found.evidence[0]


def test_a_port_for_one_length_is_not_failed_on_the_excerpt(small_limits):
    reference = changed(chain(), 4, lambda y: y - y.mean(1))
    port = changed(chain(), 4, lambda y: y - y.sum(1) / FRAMES)
    verdict = portamento.verify(reference, port, (X,), vary="none")
    assert verdict and verdict.cases == ["inputs"] and not verdict.coverage.outputs_only
    assert portamento.verify(reference, port, (X,)).first_divergence.cause == "holds only at one length"


def test_a_quiet_clip_is_not_held_to_a_loud_ones_noise(small_limits):
    reference = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)).eval()
    port = changed(reference, 0, lambda y: y + 2e-7 * (len(y) == 1))
    loud_and_quiet = torch.cat([X[:, :50] * 1e-3, X[:, :50]])
    assert portamento.verify(reference, port, (loud_and_quiet,), vary="none")
    found = portamento.verify(reference, port, (loud_and_quiet,), vary="batch").first_divergence
    assert (found.layer, found.case) == ("0", "another batch size")


@pytest.mark.parametrize("port", list(wrong_ports())[::6], ids=lambda port: f"{port.architecture}: {port.kind}")
def test_a_planted_fault_is_found_as_before(small_limits, port):
    assert portamento.verify(*port.build()).first_divergence.layer == port.layer


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    tiny.saved_transformers(root / "model", **tiny.LAYER_NORM)
    portamento.convert(root / "model", root / "graph", "onnx", verify=False)
    soundfile.write(root / "long.wav", np.resize(bundled_clip(16_000).samples, 45 * 16_000), 16_000)
    return root


def test_a_long_recording_is_covered_by_windows(small_limits, exported):
    verdict = portamento.verify(exported / "model", exported / "graph", audio=exported / "long.wav", vary="none")
    windows = ["long.wav, 0 to 30 s", "long.wav, 30 to 45 s"]
    assert verdict and verdict.coverage.windowed == ["long.wav"]
    assert verdict.coverage.outputs_only == windows == verdict.cases[1:]


def test_a_trace_holds_whole_layers(small_limits, tmp_path):
    portamento.trace(chain(), tmp_path / "trace", (X,), vary="none")
    assert portamento.open(tmp_path / "trace")["5"].shape == X.shape
    assert not portamento.verify(tmp_path / "trace", chain()).coverage.outputs_only


def test_two_models_that_dont_fit_together_take_turns(exported, short_speech, monkeypatch):
    def verify():
        return portamento.verify(exported / "model", exported / "graph", audio=short_speech, vary="length")

    together, unloads, unload = verify(), [], TorchRunner.unload
    monkeypatch.setattr("portamento.model.residency.TOGETHER_BYTES", 1000)
    monkeypatch.setattr(gc, "collect", lambda: 0)
    monkeypatch.setattr(TorchRunner, "unload", lambda runner: unloads.append(unload(runner)))
    assert verify().layers == together.layers and len(unloads) >= len(together.cases)


def test_values_leave_the_disk_when_they_are_no_longer_used(small_limits, tmp_path, monkeypatch):
    def on_disk():
        return sum(path.stat().st_size for path in tmp_path.rglob("[0-9]*"))

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with Spool() as spool:
        kept = spool.keep(np.ones(2**18))
        assert on_disk() == kept.nbytes
        del kept
        assert on_disk() == 0


def test_float64_takes_one_large_weight_at_a_time():
    model, seen = shaken(nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 600))), set()
    model[1].register_forward_hook(lambda layer, inputs, y: seen.add((layer.weight.dtype, y.dtype)))
    assert portamento.verify(model, copy.deepcopy(model), (torch.randn(1, 4, 600),), vary="none")
    assert seen == {(torch.float32, torch.float32), (torch.float32, torch.float64)}


# Trouble of ours says nothing about the port.


@pytest.mark.parametrize("side", [0, 1])
def test_running_out_of_memory_is_no_verdict(side):
    models = [chain(), chain()]
    models[side] = changed(chain(), 3, lambda y: y + torch.ones(2**50)[0])
    with pytest.raises(OutOfMemory, match="ran out of memory"):
        portamento.verify(*models, (X[:, :20],))


def test_a_full_temporary_disk_is_named(small_limits, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OutOfDisk) as raised:
            portamento.verify(chain(), chain(), (X,))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert str(tmp_path) in str(raised.value) and "TMPDIR" in str(raised.value)


def test_a_job_that_plainly_wont_fit_is_refused_before_it_starts(exported, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("portamento.room.memory_bytes", lambda: 1000)
        assert "of memory" in refusal("verify", exported / "model", exported / "graph")
        assert "--no-verify" in refusal("convert", exported / "model", tmp_path / "out", "--to", "onnx")
        cli("convert", exported / "model", tmp_path / "out", "--to", "transformers", "--no-verify")
    full = shutil.disk_usage(Path())._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    assert str(tmp_path) in refusal("convert", exported / "model", tmp_path / "other", "--to", "transformers")


def test_a_layer_that_runs_only_past_the_excerpt_is_not_called_unreached(small_limits):
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.usual, self.late = chain(), chain()[0]

        def forward(self, x):
            y = self.usual(x)
            return self.late(y) if x.shape[1] >= FRAMES else y

    verdict = portamento.verify(Late().eval(), Late().eval(), (X,))
    assert verdict and verdict.coverage.outputs_only and not verdict.coverage.weights_unreached


def test_gradients_are_compared_on_all_that_was_given(small_limits):
    port = changed(chain(), 4, lambda y: torch.cat([y[:, :1700], y[:, 1700:].detach()], 1))
    assert portamento.verify(chain(), port, (X,), vary="none")
    assert not portamento.verify(chain(), port, (X,), vary="none", gradients=True)


def test_a_late_fault_is_not_hidden_by_a_label(small_limits):
    def one_frame(y):
        y[:, 1700:1701] += torch.arange(16) / 100
        return y

    reference = nn.Sequential(chain()).eval()
    reference.register_forward_hook(lambda _, inputs, y: y.mean(1).argmax(-1))
    verdict = portamento.verify(reference, copy.deepcopy(reference), (X,), vary="none")
    assert verdict and verdict.cases[0] == "inputs, an excerpt" and not verdict.coverage.outputs_only
    port = copy.deepcopy(reference)
    port[0][4].register_forward_hook(lambda _, inputs, y: one_frame(y))
    assert portamento.verify(reference, port, (X,), vary="none").first_divergence.layer == "0.4"


class Labels(nn.Module):
    def __init__(self, chunk=FRAMES * 2):
        super().__init__()
        self.body, self.chunk = chain(), chunk

    def forward(self, x, lengths=None):
        labels = torch.cat([self.body(part).argmax(-1) for part in x.split(self.chunk, 1)], 1)
        return labels if lengths is None else labels * (torch.arange(x.shape[1]) < lengths[:, None])


def off_in_one_frame(y, frame):
    y[:, frame : frame + 1, 3] += 1e-3
    return y


def test_a_late_chunk_is_compared_though_the_excerpt_ends_before_it(small_limits):
    reference, port = Labels(chunk=300).eval(), Labels(chunk=300).eval()
    assert portamento.verify(reference, port, (X,))
    port.body[4].register_forward_hook(lambda _, inputs, y: off_in_one_frame(y, 7) if y.shape[1] == 200 else y)
    assert portamento.verify(reference, port, (X,), vary="none").first_divergence.layer == "body.4#7"


def test_the_items_of_a_given_padded_batch_are_searched(small_limits):
    reference, port = Labels().eval(), Labels().eval()
    inputs = torch.cat([X, X.flip(1)]), torch.tensor([FRAMES, 1800])
    assert portamento.verify(reference, port, inputs, vary="batch")
    port.body[4].register_forward_hook(lambda _, inputs, y: off_in_one_frame(y, 1700))
    assert portamento.verify(reference, port, inputs, vary="batch").first_divergence.layer == "body.4"


def test_coverage_names_the_case_of_which_a_trace_has_only_outputs(tmp_path):
    portamento.trace(chain(), tmp_path / "trace.safetensors", inputs=(X[:, :100],))
    assert portamento.verify(tmp_path / "trace.safetensors", chain()).coverage.outputs_only == ["a much longer input"]


def test_a_noisier_port_passes_when_its_layers_are_searched(small_limits):
    class OnePass(nn.LayerNorm):
        def forward(self, x):
            mean = x.mean(-1, keepdim=True)
            return (x - mean) / ((x * x).mean(-1, keepdim=True) - mean * mean + self.eps).sqrt()

    class Pooled(nn.Sequential):
        def forward(self, x):
            return super().forward(x + 40).mean(1)

    reference, port = (Pooled(norm(16), chain()).eval() for norm in (nn.LayerNorm, OnePass))
    verdict = portamento.verify(reference, port, (X,), vary="none")
    assert verdict and any("float64" in note for note in verdict.notes) and not verdict.coverage.outputs_only


def test_without_length_no_variation_has_the_excerpts(small_limits):
    reference = changed(chain(), 4, lambda y: y - y.mean(1))
    port = changed(chain(), 4, lambda y: y - y.sum(1) / FRAMES)
    verdict = portamento.verify(reference, port, (X,), vary="level,repeat")
    assert verdict and verdict.coverage.variations == ["level", "repeat"]


def test_a_noisy_first_recording_excuses_no_fault_in_the_next(small_limits, tmp_path):
    reference = tiny.transformers_model()
    reference.save_pretrained(tmp_path / "model")
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(tmp_path / "model")
    hiss = np.random.default_rng(0).normal(0, 1e-4, 16_000)
    soundfile.write(tmp_path / "room.wav", 0.3 + hiss, 16_000, "FLOAT")
    soundfile.write(tmp_path / "speech.wav", bundled_clip(16_000).samples[:16_000], 16_000, "FLOAT")
    audio = [tmp_path / "room.wav", tmp_path / "speech.wav"]
    port = copy.deepcopy(reference)
    assert portamento.verify(tmp_path / "model", port, audio=audio, vary="none")
    port.wav2vec2.feature_projection.projection.register_forward_hook(lambda _, inputs, y: y * 1.0001)
    assert portamento.verify(tmp_path / "model", port, audio=audio, vary="none").first_divergence.case == "speech.wav"


@pytest.mark.parametrize(
    "error",
    [RuntimeError("could not create a primitive"), ImportError("x.so: failed to map segment from shared object")],
)
def test_other_words_for_running_out_of_memory(error):
    def fail(y):
        raise error

    with pytest.raises(OutOfMemory):
        portamento.verify(chain(), changed(chain(), 3, fail), (X[:, :20],))


def test_a_trace_names_the_temporary_folder_that_is_full(small_limits, tmp_path, monkeypatch):
    def no_room(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", no_room)
    with pytest.raises(OutOfDisk, match="the temporary folder"):
        portamento.trace(chain(), tmp_path / "trace.safetensors", inputs=(X,))
