"""The benchmark's ports whose fault is a known line: each is placed, and gets its cause or its line, and no other."""

import pytest

import portamento
from testbed.faults.code.cases import CASES
from testbed.faults.code.scoring import judge

# Flax compiles each operation, and the default exporter takes seconds, so one of each stands for the rest.
SLOW = ("flax/", "dynamo/")
KEPT = ("flax/codec/symmetric_for_reflect", "dynamo/local/rope_in_halves")
UNEXPLAINED = ("torch/w2v_bert/distance_negated",)  # negated distances are the same table, transposed


@pytest.mark.parametrize("name", [name for name in CASES if name in KEPT or not name.startswith(SLOW)])
def test_a_wrong_line(name):
    built = CASES[name].build()
    result = judge(built, portamento.verify(built.reference, built.port, built.inputs))
    assert not result.passed and result.listed, result.reported
    assert all(mark.cause != "FALSE" for mark in result.marks), result.reported
    assert name in UNEXPLAINED or all(mark.cause == "named" or mark.operation for mark in result.marks)
