"""The short-time Fourier transform as a convolution, and its inverse as a transposed one, for any length."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from portamento.backends.torch.export.spectra.constants import constant, roots_of_unity
from portamento.backends.torch.export.spectra.matrices import fit
from portamento.backends.torch.export.spectra.pairs import ComplexPair, one_for_zero, real_part


def stft(
    input: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if isinstance(window, ComplexPair) or align_to_window:
        return NotImplemented
    n_fft = int(n_fft)
    hop = int(hop_length or n_fft // 4)
    is_complex = isinstance(input, ComplexPair)
    bins = n_fft if is_complex or onesided is False else n_fft // 2 + 1
    dtype = real_part(input).dtype
    roots = roots_of_unity(bins, n_fft, n_fft) / (math.sqrt(n_fft) if normalized else 1)
    kernel = _kernel(roots, dtype) * _centred(window, win_length, n_fft, dtype)

    def analyse(signal: torch.Tensor) -> ComplexPair:
        samples = signal[None, None] if signal.ndim == 1 else signal[:, None]
        if center:
            samples = F.pad(samples, (n_fft // 2, n_fft // 2), pad_mode)
        both = F.conv1d(samples, kernel, stride=hop)
        spectrum = ComplexPair(both[:, :bins], both[:, bins:])
        return spectrum.map(lambda part: part[0]) if signal.ndim == 1 else spectrum

    if is_complex:
        of_real = analyse(input.real)
        of_imag = analyse(input.imag)
        spectrum = ComplexPair(of_real.real - of_imag.imag, of_real.imag + of_imag.real)
    else:
        spectrum = analyse(input)
    return torch.stack([spectrum.real, spectrum.imag], dim=-1) if return_complex is False else spectrum


def istft(
    input: ComplexPair,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    if isinstance(window, ComplexPair):
        return NotImplemented
    n_fft = int(n_fft)
    hop = int(hop_length or n_fft // 4)
    dtype = input.real.dtype
    window = _centred(window, win_length, n_fft, dtype)
    # For a real result torch reads only the lower half of the bins, however many it is given.
    weights = np.ones(n_fft) if return_complex else _mirror_weights(n_fft)
    weights /= math.sqrt(n_fft) if normalized else n_fft
    bins = len(weights)
    kernel = _kernel(weights[:, None] * roots_of_unity(bins, n_fft, n_fft), dtype) * window
    alone = input.real.ndim == 2
    spectrum = input.map(lambda part: part[None, :bins] if alone else part[:, :bins])

    def overlap(frames: torch.Tensor, shapes: torch.Tensor) -> torch.Tensor:
        samples = F.conv_transpose1d(frames, shapes, stride=hop)[:, 0]
        if not center:
            return samples
        return samples[:, n_fft // 2 : -(n_fft // 2) if length is None else None]

    envelope = overlap(torch.ones_like(spectrum.real[:1, :1]), (window * window)[None, None])

    def synthesise(real: torch.Tensor, imag: torch.Tensor) -> torch.Tensor:
        samples = overlap(torch.cat([real, imag], dim=1), kernel) / one_for_zero(envelope)
        if length is not None:
            samples = fit(samples, length)
        return samples[0] if alone else samples

    signal = synthesise(spectrum.real, spectrum.imag)
    return ComplexPair(signal, synthesise(spectrum.imag, -spectrum.real)) if return_complex else signal


def _mirror_weights(size: int) -> np.ndarray:
    """How many bins of the whole spectrum each bin of a real signal's half stands for."""
    bins = np.arange(size // 2 + 1)
    return np.where((bins == 0) | (2 * bins == size), 1.0, 2.0)


def _kernel(roots: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """(real bins and then imaginary bins, 1, samples)"""
    return constant(np.concatenate([roots.real, roots.imag])[:, None], dtype)


def _centred(window: torch.Tensor | None, win_length: int | None, n_fft: int, dtype: torch.dtype) -> torch.Tensor:
    width = int(win_length or n_fft)
    if window is None:
        window = constant(np.ones(width), dtype)
    if width == n_fft:
        return window
    before = (n_fft - width) // 2
    # Converters fold a concatenation of constants, and some don't fold padding.
    margins = [constant(np.zeros(count), window.dtype) for count in (before, n_fft - width - before)]
    return torch.cat([margins[0], window, margins[1]] if before else [window, margins[1]])
