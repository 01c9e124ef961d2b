"""Which of the port's layers stands for which of the reference's, on values that are made by hand."""

from types import SimpleNamespace

import numpy as np
import pytest

from portamento import PortamentoError
from portamento.model.runner import Layer
from portamento.tensors import Held
from portamento.verification.pairing import pair_layers

A, B, C, WRONG = np.random.default_rng(0).standard_normal((4, 1, 6, 5)).astype(np.float32)


def side(layers):
    """`layers` has each one's class and output, in the order that they run."""
    known = {name: Layer(kind, leaf=True) for name, (kind, _) in layers.items()}
    runner = SimpleNamespace(layers=known, layer=known.__getitem__)
    return runner, {name: Held(values) for name, (_, values) in layers.items()}


def paired(reference, port, given=None):
    pairs = pair_layers(*side(reference), {}, *side(port), given or {})
    return {pair.reference: (pair.port, pair.by, pair.firm) for pair in pairs}


REFERENCE = {"conv": ("Conv1d", A), "norm": ("LayerNorm", B), "out": ("Linear", C)}


def test_a_namesake_is_a_firm_pair_even_where_it_is_wrong():
    assert paired(REFERENCE, REFERENCE | {"norm": ("LayerNorm", WRONG)})["norm"] == ("norm", "name", True)


def test_other_names_pair_by_value_in_any_layout_and_the_wrong_one_by_its_place():
    port = {"x": ("Conv", A.transpose(0, 2, 1)), "y": ("LayerNorm", WRONG), "z": ("Dense", C)}
    assert paired(REFERENCE, port) == {
        "conv": ("x", "value", False),
        "norm": ("y", "order", False),
        "out": ("z", "value", False),
    }


def test_an_index_is_no_name_where_the_two_count_other_things():
    reference = {"0": ("Linear", A), "1": ("Dropout", A), "2": ("Linear", B)}
    pairs = paired(reference, {"0": ("Linear", A), "1": ("Linear", B)})
    assert pairs["2"] == ("1", "value", False) and "1" not in pairs


def test_a_layer_that_also_does_the_next_ones_work_pairs_with_that_one():
    pairs = paired(REFERENCE, {"conv": ("Conv1d", B), "out": ("Linear", C)})
    assert pairs["norm"][0] == "conv" and "conv" not in pairs


def test_the_users_pairs_come_first_and_a_misspelt_one_is_refused():
    pairs = paired(REFERENCE, REFERENCE, {"conv": "out", "norm": None})
    assert pairs["conv"] == ("out", "user", True) and "norm" not in pairs
    with pytest.raises(PortamentoError, match="Did you mean norm"):
        paired(REFERENCE, REFERENCE, {"nrom": "norm"})
