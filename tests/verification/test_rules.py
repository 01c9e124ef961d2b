"""The rules of a verdict, each with a wrong port that breaks it and a right one that only looks as if it did."""

import copy
import math

import numpy as np
import pytest
import soundfile
import tiny
import torch
from support import cli, cli_json, refusal
from torch import nn

import portamento
from testbed.weights import shaken

X = torch.randn(2, 20, 8, generator=torch.Generator().manual_seed(0))
ONE = X[:1]


class Net(nn.Module):
    """Two layers, and whatever `body` does with them."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.body = nn.Linear(8, 8), nn.Linear(8, 8), body
        shaken(self)

    def forward(self, x, *more):
        return self.body(self, x, *more)


def plain(net, x):
    return net.last(net.first(x).tanh())


def verify(reference, port, inputs=(X,), **options):
    return portamento.verify(Net(reference), Net(port), inputs, **options)


def fault(verdict):
    assert verdict.passed is False
    return verdict.first_divergence.layer, verdict.first_divergence.cause


# Every output counts, and outputs pair by name, else by position.


def with_extras(change):
    def body(net, x):
        y = plain(net, x)
        return change(y, y[:, -1], y[:, 0], [y.shape[1]] * len(y))

    return body


AS_THEY_ARE = with_extras(lambda *outputs: outputs)


@pytest.mark.parametrize(
    ("change", "layer", "cause"),
    [
        (lambda y, h, c, n: (y, h, n), "output/2", "missing output"),
        (lambda y, h, c, n: (y, h, c), "output/3", "missing output"),
        (lambda y, h, c, n: (y, c, h, n), "output/1", "outputs exchanged"),
        (lambda y, h, c, n: (y, h, c, [*n[:-1], 3]), "output/3.1", "unknown"),
        (lambda y, h, c, n: {"y": y, "h": h, "c": c, "frames": torch.tensor(n) / 2}, "output/3.0", "constant scale"),
    ],
)
def test_an_output_that_is_missing_exchanged_or_a_wrong_number(change, layer, cause):
    assert fault(verify(AS_THEY_ARE, with_extras(change))) == (layer, cause)


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda y, h, c, n: (torch.tensor(n, dtype=torch.int32), h, c, y), "another order"),
        (lambda y, h, c, n: (y.mT, h, c, n), "another layout"),
    ],
)
def test_an_order_or_a_layout_that_no_caller_can_miss_passes_with_a_note(change, note):
    verdict = verify(AS_THEY_ARE, with_extras(change))
    assert verdict.passed and note in " ".join(verdict.notes)


def test_names_decide_where_both_have_them():
    named = with_extras(lambda y, h, c, n: {"h": h, "c": c})
    assert verify(named, with_extras(lambda y, h, c, n: {"c": c, "h": h}))
    assert fault(verify(named, with_extras(lambda y, h, c, n: {"c": h, "h": c}))) == ("output/h", "outputs exchanged")


def test_the_pairs_can_leave_an_output_out():
    verdict = verify(AS_THEY_ARE, with_extras(lambda y, h, c, n: (y, h, c)), pairs={"output/3": None})
    assert verdict.passed and verdict.coverage.outputs_left_out == ["output/3"]


def test_a_complex_output_equals_its_real_pairs_and_not_its_conjugate():
    def spectrum(net, x):
        return torch.fft.rfft(plain(net, x))

    assert verify(spectrum, lambda net, x: torch.view_as_real(spectrum(net, x)))
    assert not verify(spectrum, lambda net, x: spectrum(net, x).conj())


# A difference that heals is no fault.


def test_a_gain_folded_into_a_neighbour_heals_and_half_of_that_does_not():
    reference, port = (Net(lambda net, x: net.last(net.first(x).relu())) for _ in range(2))
    gain = torch.linspace(0.5, 2, 8)
    port.first.weight.data *= gain[:, None]
    port.first.bias.data *= gain
    assert fault(portamento.verify(reference, port, (X,)))[0] == "first"
    port.last.weight.data /= gain
    verdict = portamento.verify(reference, port, (X,))
    assert verdict.passed and "first" in verdict.unpaired.reference


def test_the_culprit_is_the_first_difference_that_never_heals():
    reference = shaken(nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))))
    port = copy.deepcopy(reference)
    port[0].weight.data, port[0].bias.data = port[0].weight.flip(0), port[0].bias.flip(0)
    port[1].weight.data = port[1].weight.flip(1)
    port[2].bias.data.zero_()
    assert fault(portamento.verify(reference, port, (X,))) == ("2", "lost bias (left zero)")


def test_a_later_value_that_does_not_depend_on_a_layer_heals_nothing():
    def unused_first(net, x):
        net.first(x)
        return net.last(x)

    reference, port = Net(unused_first), Net(unused_first)
    port.first.bias.data.zero_()
    assert fault(portamento.verify(reference, port, (X,)))[0] == "first"


# Nothing widens its own tolerance.


@pytest.mark.parametrize("value", [-1e4, -1e9, -math.inf])
def test_a_masked_score_hides_nothing_beside_it(value):
    def masked(offset, column=3):
        return lambda net, x: (plain(net, x) + offset).index_fill(2, torch.tensor([column]), value)

    assert verify(masked(0), masked(0))
    assert not verify(masked(0), masked(1e-4))
    assert not verify(masked(0), masked(0, column=4))


def test_drawn_noise_is_not_rounding_noise():
    def noisy(level):
        return lambda net, x: net.last(net.first(x) + level * torch.randn_like(x))

    assert verify(noisy(0.1), lambda net, x: net.last(net.first(x) + 0.1 * torch.randn(x.shape)))
    assert not verify(noisy(0.1), noisy(0.1001))


def sinusoids(dtype, base=10_000.0):
    angles = torch.arange(3000, dtype=dtype)[:, None] * base ** -(torch.arange(4, dtype=dtype) / 4)
    return torch.cat([angles.sin(), angles.cos()], dim=1).float()


@pytest.mark.parametrize(("base", "right"), [(10_000.0, True), (10_010.0, False)])
def test_a_stored_table_that_was_made_in_float64(base, right):
    models = [Net(lambda net, x: net.last(net.first(x) + net.table[: x.shape[1]])) for _ in range(2)]
    models[0].register_buffer("table", sinusoids(torch.float32))
    models[1].register_buffer("table", sinusoids(torch.float64, base))
    assert portamento.verify(*models, (ONE.repeat(1, 75, 1),)).passed is right


# The probe looks for trouble.


def centred(axes):
    return lambda net, x: net.last(net.first(x - x.mean(axes, keepdim=True)))


def logarithm(floor):
    return lambda net, x: net.last(net.first(x.abs().clamp(min=floor).log()))


def remembering(net, x):
    y = plain(net, x) + getattr(net, "carried", 0)
    net.carried = y.mean()
    return y


def wrapping(net, x):
    return plain(net, x)[:, torch.arange(x.shape[1]) % 1500]


@pytest.mark.parametrize(
    ("variation", "reference", "port", "cause"),
    [
        ("batch", centred(1), centred((0, 1)), "items of a batch mix"),
        ("level", logarithm(1e-12), logarithm(1e-10), "log floor (its epsilon)"),
        ("level", plain, lambda net, x: plain(net, x * (x.abs() < 6)), "unknown"),
        ("repeat", plain, remembering, "state kept between calls"),
        ("length", lambda net, x: plain(net, x).cumsum(1), lambda net, x: wrapping(net, x).cumsum(1), "unknown"),
    ],
)
def test_a_fault_that_only_a_variation_shows(variation, reference, port, cause):
    verdict = verify(reference, port, (ONE,))
    assert fault(verdict)[1] == cause
    others = [other for other in ("length", "batch", "level", "state", "repeat") if other != variation]
    assert f"--vary {','.join(others)}" in verdict.first_divergence.fix
    assert verify(reference, port, (ONE,), vary=others)


def test_a_state_that_is_ignored():
    inputs = ONE, torch.zeros(1, 8)
    verdict = verify(lambda net, x, h: plain(net, x + h[:, None]), lambda net, x, h: plain(net, x), inputs)
    assert fault(verdict) == ("first", "state ignored")


def test_a_loop_for_a_batch_of_one():
    def loop(net, x):
        return torch.stack([plain(net, frame) for frame in x[0]])[None]

    assert "--vary length" in verify(plain, loop, (ONE,)).first_divergence.fix
    verdict = verify(plain, loop, (ONE,), vary="length")
    assert verdict.passed and verdict.coverage.variations == ["length"]
    assert verdict.coverage.shortest_input < 20 and verdict.coverage.longest_input > 2048
    assert {one.variation for one in verdict.coverage.skipped} == {"batch", "level", "state", "repeat"}


def test_a_variation_that_the_reference_cannot_run_is_listed():
    def scaled(net, x):
        return plain(net, x / x.std())

    verdict = verify(scaled, scaled)
    assert verdict.passed and "silence" in [one.case for one in verdict.coverage.skipped]


@pytest.mark.parametrize("vary", [None, "none"])
def test_silent_inputs_get_a_signal(vary):
    assert not verify(plain, lambda net, x: plain(net, -x), (torch.zeros(1, 20, 8),), vary=vary)
    assert verify(plain, plain, (torch.zeros(1, 20, 8),), vary=vary)


def test_a_silent_recording_gets_speech_beside_it(tmp_path):
    tiny.saved_transformers(tmp_path / "model")
    soundfile.write(tmp_path / "silent.wav", np.zeros(8000), 16_000)
    verdict = portamento.verify(tmp_path / "model", tmp_path / "model", audio=tmp_path / "silent.wav", vary="none")
    assert len(verdict.cases) == 2 and "silent" in verdict.cases[1]


@pytest.mark.parametrize("takes_a_mask", [True, False])
def test_a_live_port_of_a_checkpoint_gets_lengths_in_its_own_terms(tmp_path, short_speech, takes_a_mask):
    model = tiny.saved_transformers(tmp_path / "model", **tiny.LAYER_NORM)
    port = model if takes_a_mask else nn.Sequential(model).eval()
    verdict = portamento.verify(tmp_path / "model", port, audio=short_speech, vary="batch")
    assert verdict.passed and ("padded batch" in verdict.cases) == takes_a_mask
    assert "a batch of different items" in verdict.cases


def test_a_padded_batch_is_compared_on_its_real_frames_whatever_is_varied():
    def kept(net, x, lengths):
        return plain(net, x)

    def zeroed(net, x, lengths):
        return plain(net, x) * (torch.arange(x.shape[1]) < lengths[:, None])[..., None]

    for vary in (None, "none"):
        assert verify(kept, zeroed, (X, torch.tensor([20, 12])), vary=vary)


# Weights that no input reaches.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("change", ["zeroed", "shifted", "cut", "scaled and zeroed"])
def test_rows_of_an_embedding_that_were_not_loaded(change, dtype):
    reference = shaken(nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 4)))
    port = copy.deepcopy(reference)
    table = port[0].weight.data
    if change == "shifted":
        table[12:] = table[12:].roll(1, 0)
    elif change == "cut":
        port[0] = nn.Embedding.from_pretrained(table[:30]).eval()
    else:
        table[12:] = 0
    if change == "scaled and zeroed":
        table *= 3
        port[1].weight.data /= 3
    verdict = portamento.verify(reference, port.to(dtype), (torch.arange(12)[None],))
    assert fault(verdict) == ("0", "different weights")
    # No weight of the reference's rounds to one that was scaled first.
    stays_rounded = change == "scaled and zeroed" and dtype == torch.float16
    assert verdict.levels.outputs == ("not_run" if stays_rounded else "passed")


def test_a_layer_that_never_ran_is_listed_and_has_to_be_the_same():
    reference, port = (Net(lambda net, x: net.last(x)) for _ in range(2))
    assert portamento.verify(reference, port, (X,)).coverage.weights_unreached == ["first.weight", "first.bias"]
    port.first.weight.data += 1
    assert fault(portamento.verify(reference, port, (X,))) == ("first", "different weights")
    assert portamento.verify(reference, port, (X,), pairs={"first": None})


# Rounding is not an excuse.


def test_the_cost_is_measured_on_every_output():
    def with_a_small_difference(net, x):
        y = plain(net, x)
        return y, (y + 400) - 400

    verdict = portamento.verify(Net(with_a_small_difference), Net(with_a_small_difference).bfloat16(), (X,))
    assert fault(verdict) == ("output/1", "cost over budget") and verdict.cost.output == "output/1"


def test_a_float16_port_that_is_lost_on_silence():
    verdict = portamento.verify(Net(logarithm(1e-10)), Net(logarithm(1e-10)).half(), (X,))
    assert fault(verdict)[1] == "float16 underflow"
    assert portamento.verify(Net(logarithm(1e-4)), Net(logarithm(1e-4)).half(), (X,))


def test_a_rounded_reference_is_matched_by_the_model_that_it_came_from():
    assert portamento.verify(Net(plain).half(), Net(plain), (X,)).levels.outputs == "passed"
    assert not portamento.verify(Net(plain).half(), Net(lambda net, x: plain(net, x) + 1e-4), (X,))


# Trouble of ours says nothing about the port.


def test_running_out_of_memory_is_no_verdict():
    def hungry(net, x):
        return plain(net, x) + torch.empty(2**60 if x.shape[1] > 20 else 1, dtype=torch.uint8)[0] * 0

    with pytest.raises(portamento.PortamentoError, match="out of memory"):
        verify(plain, hungry)


# The flags.


def test_require_and_vary_on_the_command_line(tmp_path):
    trace = portamento.trace(Net(plain), tmp_path / "trace", (X,)).output
    cli("verify", trace, trace, "--require", "outputs", "--require", "Weights")
    verdict = cli_json("verify", trace, trace, "--require", "task", "--vary", "Batch, level", status=1)
    assert verdict["passed"] is False and verdict["levels"]["task"] == "not_run"
    assert verdict["coverage"]["variations"] == ["batch", "level"]
    assert cli_json("verify", trace, trace, "--vary", "none")["cases"] == ["inputs"]
    assert "Did you mean length" in refusal("verify", trace, trace, "--vary", "lenght")
    assert "weights, outputs, task" in refusal("verify", trace, trace, "--require", "all")


def test_convert_writes_nothing_if_a_required_level_was_not_run(tmp_path):
    torch.save(Net(plain).state_dict(), tmp_path / "net.pt")
    cli("convert", tmp_path / "net.pt", tmp_path / "a.npz", "--to", "npz", "--require", "weights")
    cli("convert", tmp_path / "net.pt", tmp_path / "b.npz", "--to", "npz", "--require", "outputs", status=1)
    assert not (tmp_path / "b.npz").exists()


# What a runtime's own arithmetic does is no fault, and is no cover for one.


def exported(body, path, inputs):
    torch.onnx.export(Net(body), inputs, path, dynamo=False)
    return path


def unlikely_speech(shift):
    return lambda net, x: (plain(net, x) + shift).sigmoid()


def sine_source(shift):
    return lambda net, x: torch.sin(math.tau * ((plain(net, x) + shift).sigmoid() / 20).cumsum(1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("body", "shift"), [(unlikely_speech, -8), (sine_source, 0)])
def test_onnxruntimes_sigmoid_and_sums(body, shift, tmp_path):
    inputs = (X[:1].repeat(1, 200, 1),)
    assert portamento.verify(Net(body(shift)), exported(body(shift), tmp_path / "right.onnx", inputs), inputs)
    wrong = exported(body(shift + 1e-4), tmp_path / "wrong.onnx", inputs)
    assert not portamento.verify(Net(body(shift)), wrong, inputs)


def test_pcm_may_be_a_step_off_only_as_often_as_rounding_explains():
    def pcm(scale, error=0.0):
        return lambda net, x: (plain(net, x).tanh().double() * (1 + error) * scale).short()

    inputs = (torch.randn(1, 2000, 8, generator=torch.Generator().manual_seed(1)),)
    assert verify(pcm(32767), pcm(32767, 3e-7), inputs, vary="none").layers[-1].error == 1
    assert verify(pcm(32767), pcm(32767, 3e-7), inputs, vary="none")
    assert not verify(pcm(32767), pcm(32766), inputs, vary="none")


def test_a_list_of_segments_with_one_too_many():
    def segments(net, x):
        return list(plain(net, x).split(8, 1))

    verdict = verify(segments, lambda net, x: [*segments(net, x), x])
    assert verdict.passed is False and "the port's list has" in verdict.first_divergence.evidence[0]
    assert "Only the port returns output/1." in verify(plain, lambda net, x: (plain(net, x), x)).notes


def test_a_batch_axis_that_is_lost_only_at_one_item_is_noted():
    assert any("another layout" in note for note in verify(plain, lambda net, x: plain(net, x).squeeze()).notes)


@pytest.mark.parametrize("control", [torch.tensor(1.0), torch.ones(2), torch.tensor([2])])
def test_a_control_that_is_ignored(control):
    def scaled(net, x, speed):
        return plain(net, x * speed.reshape(-1, 1, 1))

    assert verify(scaled, scaled, (X, control))
    assert "ignored" in fault(verify(scaled, lambda net, x, speed: scaled(net, x, control.max()), (X, control)))[1]


def test_a_control_that_is_right_only_at_one():
    inputs = (X, torch.ones(1))
    assert not verify(lambda net, x, speed: plain(net, x) / speed, lambda net, x, speed: plain(net, x) * speed, inputs)


def test_a_mask_with_an_axis_of_one_that_is_ignored():
    def masked(net, x, mask):
        return (plain(net, x) * mask.transpose(1, 2)).sum(1)

    inputs = (X, torch.ones(2, 1, 20))
    assert verify(masked, masked, inputs) and not verify(masked, lambda net, x, mask: plain(net, x).sum(1), inputs)


def test_items_that_mix_although_the_given_ones_are_of_one_level():
    def by_peak(axes):
        return lambda net, x: plain(net, x / (x.abs().amax(axes, keepdim=True) + 1e-8))

    assert not verify(by_peak((1, 2)), by_peak((0, 1, 2)), (X.clamp(-1, 1),), vary="batch")
