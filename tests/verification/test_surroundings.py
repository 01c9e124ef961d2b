"""The comparison of settings, apart from any family."""

import pytest

from portamento.model import FrontEnd, Setting
from portamento.verification.surroundings import check_surroundings

NEITHER = (None, None)


def compared(part, reference, port, presumed=(False, False)):
    sides = [{"key": Setting(part, value, guess)} for value, guess in zip((reference, port), presumed, strict=True)]
    found = check_surroundings(*sides, NEITHER)
    return found.input if part == "input" else found.decoding


def test_nothing_compared_is_not_a_pass():
    for front_ends in (NEITHER, (FrontEnd(), None)):
        found = check_surroundings({}, {}, front_ends)
        assert (found.input.status, found.decoding.status) == ("not_run", "not_run")
    assert compared("input", 1, 1, presumed=(True, True)).status == "not_run"


@pytest.mark.parametrize("part", ["input", "vocabulary", "decoding"])
def test_a_difference_fails_in_its_own_part(part):
    assert compared(part, "left", "left").status == "passed"
    fault = compared(part, "left", "right").fault
    assert fault.layer == part and fault.fix
    assert fault.evidence == ('key is "left" in the reference and "right" in the port.',)


def test_a_port_fails_on_the_references_presumption_but_not_on_its_own():
    assert compared("input", True, False, presumed=(True, False)).status == "failed"
    spared = compared("input", True, False, presumed=(False, True))
    assert spared.status == "not_run" and "key is true in the reference" in spared.notes[0]


def test_a_setting_of_one_model_alone_is_named_in_a_note():
    found = check_surroundings({"num_beams": Setting("decoding", 4)}, {"side": Setting("input", 1, True)}, NEITHER)
    assert found.decoding.status == "not_run" and "num_beams" in found.decoding.notes[0]
    assert not found.input.notes


def test_values_are_equal_as_a_trace_stores_them():
    assert compared("decoding", {1: (2, 3), "nan": float("nan")}, {"1": [2.0, 3], "nan": float("nan")}).fault is None


def test_a_table_is_shown_by_the_entries_that_differ():
    ids = list(range(100))
    assert compared("decoding", ids, ids[:-1]).fault.evidence == (
        "key[99] is 99 in the reference and absent in the port.",
    )
    assert compared("decoding", ids, ids[::-1]).fault.evidence[-1] == "And 95 more differences."


@pytest.mark.parametrize(
    ("port", "cause"),
    [
        (FrontEnd(normalize=False), "input normalisation"),
        (FrontEnd(8000, normalize=True), "another front end"),
        (FrontEnd(normalize=True, fbank={"num_mel_bins": 80}), "another front end"),
    ],
)
def test_front_ends(port, cause):
    fault = check_surroundings({}, {}, (FrontEnd(normalize=True), port)).input.fault
    assert (fault.layer, fault.cause) == ("input", cause)


def test_a_librarys_fixed_epsilon_is_only_a_note():
    found = check_surroundings({}, {}, (FrontEnd(normalize=True), FrontEnd(normalize=True, normalize_eps=1e-5))).input
    assert found.status == "passed" and "epsilons" in found.notes[0]
