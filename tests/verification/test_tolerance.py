"""What rounding may explain, and what it may not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from portamento.tensors.size import Size, gap
from portamento.verification.tolerance import Tolerance, unmasked

VALUES = np.random.default_rng(0).standard_normal(1000).astype(np.float32)
NOISE = Size(peak=1e-4, rms=2e-5)


def allows(reference, port, noise=NOISE, output=False):
    reference, port = unmasked(reference, port)
    return Tolerance.of(reference, noise, output).allows(gap(reference, port))


def with_one_moved(by):
    moved = VALUES.copy()
    moved[500] += by
    return moved


def test_the_largest_error_and_the_mean_one_each_have_ten_times_their_noise():
    assert allows(VALUES, with_one_moved(9e-4)) and not allows(VALUES, with_one_moved(11e-4))
    assert allows(VALUES, VALUES + 1.9e-4) and not allows(VALUES, VALUES + 2.1e-4)


@given(st.integers(-20, 20))
def test_with_no_noise_the_last_bits_may_differ_at_any_scale(power):
    values = VALUES * np.float32(2.0**power)
    assert allows(values, np.nextafter(values, np.float32(np.inf)), Size())
    assert not allows(values, values * np.float32(1.0001), Size())


def test_a_noisy_reference_widens_a_layers_tolerance_and_not_an_outputs():
    loud = Size(peak=1.0, rms=0.3)
    assert allows(VALUES, VALUES * 1.05, loud) and not allows(VALUES, VALUES * 1.05, loud, output=True)


def test_integers_are_equal_whatever_the_noise():
    labels = np.arange(10**9, 10**9 + 5)
    assert allows(labels, labels.copy()) and not allows(labels, labels + 1, Size(5.0, 5.0))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_never_rounding(bad):
    assert not allows(VALUES, with_one_moved(bad), Size(1e9, 1e9))


@pytest.mark.parametrize("mask", [-1e9, -np.inf])
def test_a_mask_has_to_match_and_hides_no_error_beside_it(mask):
    scores = np.where(np.arange(1000) < 100, mask, VALUES).astype(np.float32)
    assert allows(scores, scores.copy())
    assert not allows(scores, scores + np.float32(0.01))
    assert not allows(scores, VALUES)
