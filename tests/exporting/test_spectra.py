"""Complex numbers and Fourier transforms, rewritten as real operators, against torch's own."""

import itertools
import math
import random

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import portamento
from portamento.backends.torch.export.spectra import RealOperators

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class OnlyReal(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert not any(torch.is_tensor(value) and value.is_complex() for value in tree_leaves(result)), function
        return result


def as_real(value):
    return torch.view_as_real(value.resolve_conj()) if torch.is_tensor(value) and value.is_complex() else value


def check(function, *inputs, tolerance=1e-10):
    expected = tree_map(as_real, function(*inputs))
    with OnlyReal(), RealOperators():
        found = tree_map(as_real, function(*inputs))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def framing(rng):
    n_fft = rng.randint(8, 40)
    width = rng.choice([n_fft, rng.randint(6, n_fft)])
    return {
        "n_fft": n_fft,
        "hop_length": rng.choice([rng.randint(1, width // 2), None if width == n_fft else 2]),
        "win_length": width,
        "window": rng.choice([None, noise(width).abs() + 0.1]),
        "center": rng.random() < 0.6,
        "normalized": rng.random() < 0.5,
    }


def test_stft_with_any_settings():
    for seed in range(80):
        rng = random.Random(seed)
        settings = framing(rng) | {"pad_mode": rng.choice(["reflect", "constant", "replicate", "circular"])}
        shape = (*rng.choice([(), (1,), (3,)]), rng.randint(40, 90))
        if rng.random() < 0.2:
            check(lambda a, b, s=settings: torch.stft(a + 1j * b, **s), noise(*shape), noise(*shape, seed=1))
        else:
            settings |= {"onesided": rng.choice([None, True, False]), "return_complex": rng.random() < 0.7}
            check(lambda signal, s=settings: torch.stft(signal, **s), noise(*shape))


def test_istft_with_any_settings_of_a_spectrum_that_no_signal_has():
    for seed in range(80):
        rng = random.Random(seed)
        settings = framing(rng)
        n_fft = settings["n_fft"]
        bins = rng.choice([n_fft, n_fft // 2 + 1])
        settings["return_complex"] = bins == n_fft and rng.random() < 0.5
        if settings["win_length"] < n_fft:  # torch refuses samples that no window covers
            settings |= {"center": True, "length": rng.choice([None, 4])}
        else:
            settings["length"] = rng.choice([None, rng.randint(5, 200)])
        parts = noise(*rng.choice([(), (2,)]), bins, rng.randint(5, 9), 2)
        check(lambda parts, s=settings: torch.istft(torch.view_as_complex(parts), **s), parts)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_transforms_of_any_size_along_any_axis(name):
    def signal(parts):
        return parts[..., 0] if name == "rfft" else torch.view_as_complex(parts)

    parts = noise(3, 6, 7, 2)
    for n, dim, norm in itertools.product([None, 4, 9, 1031, 1100], [1, -1], [None, "ortho", "forward"]):
        check(lambda parts, rest=(n, dim, norm): getattr(torch.fft, name)(signal(parts), *rest), parts)
    for suffix, s in itertools.product("2n", [None, (4, 9), (-1, 8)]):
        check(lambda parts, suffix=suffix, s=s: getattr(torch.fft, name + suffix)(signal(parts), s), parts)


def edited_in_place(z, x):
    z = z.clone()
    z[:, :2] *= z[:, 2:4]
    z[0] = 0
    z[1, 1] = 2 - 1j
    z[2].mul_(x[2])
    z /= 3
    z += x
    z.real[:, 3] = 5
    z.imag = z.imag * 2
    return z.unsqueeze_(0)


def filled(z, x):
    out = torch.zeros(3, 6, dtype=z.dtype)
    out[:, 1:5] = z
    return out, torch.ones_like(z), z.new_zeros(2), torch.zeros_like(z, dtype=x.dtype), torch.eye(2, dtype=z.dtype)


def leaves_its_arguments(z, x):
    x = x.clone()
    torch.complex(x, x).mul_(2)
    return x


EXPRESSIONS = {
    "sums": lambda z, x: (z + x, x - z, 1 - z, z + 2j, x + 1j, -z, torch.add(z, z, alpha=2), z.sum(1), z.mean()),
    "products": lambda z, x: (z * z.conj(), x * z, 1j * x, z * (2 - 1j), z**2, z**0.3, z.square(), z.sqrt()),
    "quotients": lambda z, x: (z / x, x / z, 1 / z, z / z.flip(0), z / 2j, z.reciprocal(), z.sgn()),
    "polar": lambda z, x: (abs(z), z.angle(), torch.polar(x.abs(), x), z.exp(), z.log(), torch.hypot(x, z.real)),
    "layout": lambda z, x: (z.T, z.mH, z[None, ..., ::2], z[:, [0, 2]], z.reshape(-1), z.unfold(1, 2, 1), z.roll(1)),
    "parts": lambda z, x: (*z.chunk(2, 1), *z, z.real, torch.imag(z), x.view_as(z), torch.complex(x[:1], x)),
    "joins": lambda z, x: (torch.cat([z, x], dim=1), torch.stack((z, z)), F.pad(z, (1, 2)), F.pad(z, (1, 0), value=2)),
    "choices": lambda z, x: (torch.where(x > 0, z, x), z.where(x > 0, 0), z.masked_fill(x > 0, 1j)),
    "matrices": lambda z, x: (z @ z.mH, torch.einsum("ab,cb,ab->ac", z, z, z), F.linear(z, z, z[:, 0])),
    "convolution": lambda z, x: F.conv1d(z[None], z[None, :, :2], z[0, :1], padding=1),
    "norms": lambda z, x: (z.norm(dim=1), torch.linalg.norm(z, dim=0), torch.linalg.vector_norm(z, 1)),
    "casts": lambda z, x: (x.to(z.dtype), x.type_as(z), z.to("cpu"), x * torch.tensor([1j], dtype=torch.complex128)),
    "queries": lambda z, x: (z.shape, z.size(1), len(z), z.ndim, torch.is_complex(z), torch.is_tensor(z)),
    "in place": edited_in_place,
    "factories": filled,
    "copies": leaves_its_arguments,
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_complex_arithmetic(name):
    check(lambda a, b, x: EXPRESSIONS[name](torch.complex(a, b), x), *noise(3, 3, 4))


def test_atan2_on_the_axes_and_with_signed_zeros():
    values = torch.tensor([0.0, -0.0, 1.0, -1.0, 1e-30, -1e-30, 3e20, -0.3])
    rise, run = torch.cartesian_prod(values, values).T
    check(torch.atan2, rise, run, tolerance=3e-7)


def test_the_phase_of_a_negative_mean_is_plus_pi():
    signal = -noise(64).abs().float()
    with RealOperators():
        phase = torch.stft(signal, 16, return_complex=True).angle()
    torch.testing.assert_close(phase[0], torch.full_like(phase[0], math.pi))


def test_a_call_with_no_rule_is_made_on_true_complex_values():
    real, imag = noise(2, 3, 3)
    with RealOperators():
        found = torch.view_as_real(torch.linalg.inv(torch.complex(real, imag)).tanh_() * 2)
    torch.testing.assert_close(found, torch.view_as_real(torch.linalg.inv(torch.complex(real, imag)).tanh() * 2))


class Transform(nn.Module):
    def forward(self, signal):
        with RealOperators():
            return torch.view_as_real(torch.fft.rfft(signal))


def test_a_transform_may_have_a_free_size():
    program = torch.export.export(Transform(), (noise(300),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for samples in (77, 70_002):
        signal = noise(samples)
        torch.testing.assert_close(program.module()(signal), as_real(torch.fft.rfft(signal)))


class Enhancer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = nn.Conv1d(33, 33, 3, padding=1)
        self.filter = nn.Parameter(torch.randn(33, 1, dtype=torch.complex64))

    def forward(self, audio, echo):
        window = torch.hann_window(48)
        spectrum = torch.stft(audio, 64, 16, 48, window, return_complex=True) * self.filter - echo
        cleaned = torch.polar(spectrum.abs() * self.mask(spectrum.abs()).sigmoid(), spectrum.angle())
        return torch.istft(cleaned, 64, 16, 48, window, length=audio.shape[-1]), cleaned


def test_an_enhancer_goes_to_onnx_with_a_free_length_and_complex_values_as_pairs(tmp_path):
    torch.manual_seed(0)
    model = Enhancer().eval()
    echo = torch.randn(33, 1, dtype=torch.complex64)
    inputs = {"audio": noise(1, 400).float().numpy(), "echo": echo.numpy()}
    result = portamento.convert(model, tmp_path / "out", "onnx", inputs=inputs)
    assert result.passed, result
    assert model.filter.is_complex() and "filter" in model.state_dict()
    session = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx")
    for audio in (noise(1, 777, seed=1).float(), torch.zeros(1, 100)):
        with torch.no_grad():
            expected = tree_map(as_real, model(audio, echo))
        feed = {"audio": audio.numpy(), "echo": as_real(echo).numpy()}
        for found, wanted in zip(session.run(None, feed), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-5)
