"""Step models, run chunk by chunk and held to their offline twins or to each other."""

import json

import numpy as np
import pytest
import soundfile
import stream_models as models
import torch
from stream_models import FEATURES, STATE, WIDTH, export, seeded, signal, step_inputs
from support import cli

import portamento
from portamento import PortamentoError
from portamento.speech.audio import bundled_clip

OFFLINE = seeded(models.Offline)
X = signal(1, 48, FEATURES)
OUTPUTS = ["y", *STATE.values()]
BY_POSITION = {"first": "1", "second": "2", "h": "3"}


def verify(reference, port, inputs=(X,), state=STATE, vary="none", **options):
    return portamento.verify(reference, port, inputs, state=state, vary=vary, **options)


def graph(path, fault="", chunk=4, free=None, model=None):
    return export(
        model or models.Step(OFFLINE, fault), path / f"step {fault}{chunk}.onnx", step_inputs(chunk), OUTPUTS, free
    )


def told(verdict):
    return " ".join(verdict.notes)


def blamed(verdict):
    assert verdict.passed is False
    return verdict.first_divergence.layer, verdict.first_divergence.cause


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    return export(OFFLINE, tmp_path_factory.mktemp("offline") / "offline.onnx", {"x": X}, ["y"], {"x": [0, 1]})


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    return graph(tmp_path_factory.mktemp("step"))


def test_a_step_is_held_to_its_offline_twin_layer_by_layer(offline, step, tmp_path):
    np.savez(tmp_path / "x.npz", x=X)
    flags = [word for pair in STATE.items() for word in ("--state", "=".join(pair))]
    verdict = json.loads(cli("verify", offline, step, "--inputs", tmp_path / "x.npz", *flags, "--json").stdout)
    assert verdict["passed"]
    assert {"project", "conv1", "conv2", "gru", "head", "output/y"} <= {row["name"] for row in verdict["layers"]}
    stream = verdict["coverage"]["stream"]
    assert (stream["axis"], stream["chunk"], stream["delay"], stream["not_compared"]) == (1, 4, 0, [])
    assert stream["chunks"] > 100
    assert {"length", "level"} <= set(verdict["coverage"]["variations"])


@pytest.mark.parametrize(
    ("fault", "cache", "cause"),
    [
        ("first zeros", "first", "dropped cache"),
        ("h ignored", "h", "dropped cache"),
        ("second stale", "second", "stale cache"),
        ("h stale", "h", "stale cache"),
        ("exchanged", "first", "exchanged caches"),
        ("first shifted", "first", "cache position"),
        ("second from the wrong end", "second", "cache position"),
        ("h halved", "h", "wrong values in a cache"),
    ],
)
def test_a_faulty_cache_is_named(offline, tmp_path, fault, cache, cause):
    verdict = verify(offline, graph(tmp_path, fault))
    assert blamed(verdict) == (f"chunk 1/{cache}", cause)
    assert len(verdict.divergences) == 1
    assert fault != "exchanged" or "first and second" in verdict.first_divergence.fix


def test_a_fault_that_no_experiment_proves_gets_its_chunk_and_layer_and_no_cause(tmp_path):
    verdict = verify(seeded(models.Detector), detector(tmp_path, "c halved"), (signal(1, 768),), {"state": "stateN"})
    assert blamed(verdict) == ("chunk 1/lstm", "unknown")


@pytest.mark.parametrize("live", [False, True])
def test_a_wrong_weight_gets_its_usual_cause(tmp_path, live):
    wrong = models.Step(OFFLINE)
    wrong.conv2.weight.data = wrong.conv2.weight.data.flip(2)
    port, state = (wrong, BY_POSITION) if live else (graph(tmp_path, model=wrong), STATE)
    layer, cause = blamed(verify(OFFLINE, port, step_inputs(), state))
    assert layer == "chunk 0/conv2"
    assert "flip" in cause


@pytest.mark.parametrize("frames", [1, 50])
def test_an_input_is_made_up_to_ten_whole_chunks(offline, step, frames):
    verdict = verify(offline, step, (signal(1, frames, FEATURES),))
    assert verdict.passed
    assert verdict.coverage.stream.chunks == max(10, -(-frames // 4))
    assert f"extended from {frames}" in told(verdict)


def test_fixed_shapes_need_no_inputs(step, tmp_path):
    fixed = export(OFFLINE, tmp_path / "fixed.onnx", {"x": signal(1, 50, FEATURES)}, ["y"])
    verdict = verify(fixed, step, None)
    assert verdict.passed
    assert "the last 2 frames of the reference's y" in verdict.coverage.stream.not_compared[0]
    assert blamed(verify(fixed, graph(tmp_path, "h stale"), None)) == ("chunk 1/h", "stale cache")


def test_free_axes_get_a_chunk_and_a_batch(offline, tmp_path):
    port = graph(tmp_path, free={"x": [0, 1], "first": [0, 2], "second": [0], "h": [1]})
    verdict = verify(offline, port, vary="batch")
    assert verdict.passed
    assert verdict.coverage.variations == ["batch"]
    assert "chunks of 4, along axis 1 of x" in told(verdict)


def test_a_live_step_goes_by_names_or_positions():
    inputs = tuple(step_inputs(3).values())
    assert verify(OFFLINE, models.Step(OFFLINE), inputs, {"1": "1", "second": "2", "3": "3"}).coverage.stream.chunk == 3
    assert verify(OFFLINE, models.Step(OFFLINE), inputs, BY_POSITION, vary="repeat,state").passed
    wrong = verify(OFFLINE, models.Step(OFFLINE, "second from the wrong end"), step_inputs(), BY_POSITION)
    assert blamed(wrong) == ("chunk 1/second", "cache position")


def test_a_step_is_held_to_another_whose_states_have_other_names(step, tmp_path):
    inputs = dict(zip(("features", "a", "b", "hidden"), step_inputs().values(), strict=True))
    other = export(models.Step(OFFLINE), tmp_path / "other.onnx", inputs, ["scores", "o1", "o2", "o3"])
    for reference, given in ((other, inputs), (models.Step(OFFLINE), (inputs["features"],))):
        verdict = verify(reference, step, given)
        assert verdict.passed
        assert {"state/first", "state/second", "state/h"} <= {row.port_name for row in verdict.layers}
    assert blamed(verify(other, graph(tmp_path, "exchanged"), None)) == ("chunk 1/first", "exchanged caches")
    assert verify(other, graph(tmp_path, chunk=6), None).passed


def test_a_reference_step_may_have_much_shorter_chunks(tmp_path):
    assert verify(graph(tmp_path, chunk=1), graph(tmp_path, chunk=8))


class Counting(torch.nn.Module):
    """Its cache is the wrong way round, and its count of chunks is rightly never read."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = torch.nn.Conv1d(FEATURES, 5, 3)

    def forward(self, x, cache=None, count=None):
        if cache is None:
            return self.conv(torch.nn.functional.pad(x, (2, 0)))
        frames = torch.cat([cache, x], 2)
        return self.conv(frames), frames[..., -2:].flip(2) * self.gain, count + 1


@pytest.mark.parametrize("gain", [1.0, 0.5])
def test_a_count_that_nothing_reads_is_not_blamed(tmp_path, gain):
    model = Counting().eval()
    model.gain = gain
    inputs = {"x": signal(1, FEATURES, 4), "cache": torch.zeros(1, FEATURES, 2), "count": torch.zeros(1)}
    port = export(model, tmp_path / "step.onnx", inputs, ["y", "cache_o", "count_o"])
    state = {"cache": "cache_o", "count": "count_o"}
    assert blamed(verify(model, port, (signal(1, FEATURES, 48),), state))[0] == "chunk 1/cache"


def late(path, where, fault=""):
    held = torch.zeros(1, 6, FEATURES if where == "input" else 5)
    model = models.Late(OFFLINE, where, fault)
    return export(model, path / f"late {fault}.onnx", step_inputs() | {"held": held}, [*OUTPUTS, "held_out"])


@pytest.mark.parametrize("where", ["input", "output"])
def test_a_constant_delay_is_reported_and_excuses_nothing(offline, tmp_path, where):
    state = STATE | {"held": "held_out"}
    verdict = verify(offline, late(tmp_path, where), state=state)
    assert verdict.passed
    assert verdict.coverage.stream.delay == 6
    assert "constant delay of 6 frames" in told(verdict)
    layer, cause = blamed(verify(offline, late(tmp_path, where, "h stale"), state=state))
    assert (layer.partition("/")[2], cause) == ("h", "stale cache")


def centred(path, model):
    inputs = {"x": signal(1, FEATURES, 4), "first": torch.zeros(1, FEATURES, 2), "second": torch.zeros(1, WIDTH, 2)}
    return export(model, path / "centred.onnx", inputs, OUTPUTS[:3])


def test_layers_that_look_ahead_have_their_own_delays_and_a_proven_warm_up(tmp_path):
    reference, inputs = seeded(models.Centred), (signal(1, FEATURES, 60),)
    state = {"first": "first_out", "second": "second_out"}
    port = centred(tmp_path, models.CentredStep(reference))
    verdict = verify(reference, port, inputs, state, vary="level")
    assert verdict.passed
    stream = verdict.coverage.stream
    assert (stream.delays["conv1"], stream.delays["conv2"], stream.delay) == (1, 2, 2)
    assert [words.split(" of ")[0] for words in stream.not_compared] == [
        "the first 2 frames",
        "the first frame",
        "the last 2 frames",
    ]
    # This differs only in the frame that the warm-up spoils.
    assert blamed(verify(seeded(models.Centred, "reflect"), port, inputs, state))[0] == "chunk 0/conv2"

    wrong = models.CentredStep(reference)
    wrong.conv2.weight.data = wrong.conv2.weight.data.flip(2)
    layer, cause = blamed(verify(reference, centred(tmp_path, wrong), inputs, state))
    assert layer.endswith("/conv2")
    assert "flip" in cause


def detector(path, fault=""):
    inputs = {"audio": signal(1, 96), "state": torch.zeros(2, 1, WIDTH), "sr": torch.tensor(16_000)}
    model = models.DetectorStep(seeded(models.Detector), fault)
    return export(model, path / f"vad {fault}.onnx", inputs, ["score", "stateN"], {"audio": [0], "state": [1]})


@pytest.mark.parametrize("context", [0, 32])
def test_a_detector_hears_audio_in_windows_that_overlap(tmp_path, context):
    soundfile.write(tmp_path / "talk.wav", bundled_clip(16_000).samples[8000:10_000], 16_000)
    reference = seeded(models.Detector, context)
    verdict = verify(reference, detector(tmp_path), None, {"state": "stateN"}, audio=tmp_path / "talk.wav")
    assert verdict.passed
    assert (verdict.coverage.stream.chunk, verdict.coverage.stream.hop) == (96, 64)
    assert not verdict.coverage.stream.not_compared


@pytest.mark.parametrize(("fault", "cause"), [("exchanged", "exchanged caches"), ("c stale", "stale cache")])
def test_a_part_of_a_stacked_cache_is_named(tmp_path, fault, cause):
    verdict = verify(seeded(models.Detector), detector(tmp_path, fault), (signal(1, 1280),), {"state": "stateN"})
    assert blamed(verdict) == ("chunk 1/state", cause)
    assert "state[1]" in verdict.first_divergence.fix


def test_beside_another_step_a_cache_is_wrong_before_any_layer_is(tmp_path):
    verdict = verify(detector(tmp_path), detector(tmp_path, "c halved"), None, {"state": "stateN"})
    assert blamed(verdict) == ("chunk 0/state", "unknown")


def test_a_cache_that_grows_starts_empty_and_a_long_stream_finds_where_it_ends(tmp_path):
    reference, given = seeded(models.Attention), {"x": X, "speaker": signal(1, WIDTH)}
    inputs = given | {"x": X[:, :4], "past": torch.zeros(1, 4, WIDTH)}

    def run(fault, vary="none"):
        port = export(models.AttentionStep(reference, fault), tmp_path / "a.onnx", inputs, ["y", "kept"], {"past": [1]})
        return verify(reference, port, given, {"past": "kept"}, vary)

    assert run("").passed
    assert blamed(run("stale")) == ("chunk 1/past", "stale cache")
    assert blamed(run("short", "length"))[0].startswith("chunk 26/")


def test_a_step_with_no_time_axis_and_a_reference_that_returns_its_state(tmp_path):
    reference = seeded(models.Recurrent)
    live = models.FrameStep(reference)
    port = export(live, tmp_path / "frame.onnx", {"x": X[:, 0], "h": torch.zeros(1, 1, WIDTH)}, ["y", "h_out"])
    for model, output in ((port, "h_out"), (live, "1")):
        verdict = verify(reference, model, state={"h": output})
        assert verdict.passed
        assert verdict.coverage.stream.chunk == 1
        assert "output/1" in [row.name for row in verdict.layers]


@pytest.mark.filterwarnings("ignore")
def test_a_waveform_step_with_nested_states_and_a_folded_norm(tmp_path):
    reference, memory = seeded(models.Enhancer), (torch.zeros(1, 1, WIDTH), torch.zeros(1, 1, WIDTH))
    inputs = {"audio": signal(1, 64), "tail": torch.zeros(1, 16), "memory": memory, "overlap": torch.zeros(1, 16)}
    assert verify(reference, models.EnhancerStep(reference), inputs, {"tail": "1", "memory": "2", "overlap": "3"})

    state = {name: f"{name}_out" for name in ("tail", "h", "c", "overlap")}
    names = {"input_names": ["audio", *state], "output_names": ["clean", *state.values()]}
    stale = models.EnhancerStep(reference, "stale")
    torch.onnx.export(stale, tuple(inputs.values()), tmp_path / "stale.onnx", dynamo=False, **names)
    verdict = verify(reference, tmp_path / "stale.onnx", (signal(1, 640),), state)
    assert blamed(verdict) == ("chunk 1/tail", "stale cache")


def test_a_half_step_has_its_rounding_taken_out_and_its_cost_measured():
    verdict = verify(OFFLINE, models.Step(OFFLINE).half(), step_inputs(), BY_POSITION)
    assert verdict.levels.outputs == "passed"
    assert 0 < verdict.cost.fraction < 0.01


def test_a_trace_stands_in_for_the_offline_model(tmp_path):
    portamento.trace(OFFLINE, tmp_path / "trace.safetensors", (X,), vary="none")
    verdict = verify(tmp_path / "trace.safetensors", late(tmp_path, "output"), None, STATE | {"held": "held_out"})
    assert verdict.passed
    assert verdict.coverage.stream.delay == 6


@pytest.mark.parametrize(
    ("state", "inputs", "words"),
    [
        (STATE | {"frist": "first_out"}, (X,), "no input frist.*x, first, second, h.*Did you mean first"),
        (STATE | {"h": "hn"}, (X,), "no output hn.*y, first_out, second_out, h_out"),
        ({"h_out": "h"}, (X,), "The input comes first"),
        ({"h": "h_out"}, (X,), "nothing is fed into the port's input first, second"),
        ({"first": "first_out", "second": "second_out"}, step_inputs(), "--state h=h_out"),
        (STATE | {"h": "second_out", "second": "h_out"}, (X,), "can't be fed back into second.*exchanged"),
        (STATE | {"h": "second_out"}, (X,), "one output back into two inputs"),
        (STATE, (signal(2, 48, FEATURES),), "can't be cut into the port's chunks"),
        (None, (X,), "--state first=first_out --state second=second_out --state h=h_out"),
    ],
)
def test_bad_states_are_refused_with_the_names_that_exist(offline, step, state, inputs, words):
    with pytest.raises(PortamentoError, match=f"(?s){words}"):
        verify(offline, step, inputs, state)


def test_two_steps_without_the_flag_get_a_note(step):
    verdict = verify(models.Step(OFFLINE), step, step_inputs(), None)
    assert verdict.passed
    assert "--state h=h_out" in told(verdict)
    with pytest.raises(PortamentoError, match="--state first=OUTPUT"):
        verify(OFFLINE, models.Step(OFFLINE), state=None)
