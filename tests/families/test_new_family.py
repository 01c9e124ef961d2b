"""The family that CONTRIBUTING.md walks through needs one line in the registry, and nothing else."""

import pytest
import torch

import portamento
from examples import tagger_family
from portamento.families import FAMILIES


@pytest.fixture
def trained(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "tagger", tagger_family.TaggerFamily())
    torch.manual_seed(0)
    torch.save(tagger_family.InTraining(tagger_family.Config(16, 16, 5)).state_dict(), tmp_path / "tagger.pt")
    return tmp_path / "tagger.pt"


def test_it_is_recognised_ported_and_verified(trained, tmp_path):
    result = portamento.convert(trained, tmp_path / "port", "tagkit", require=["weights", "outputs"])
    assert result.passed, str(result)
    assert portamento.open(result.output)["scores.kernel"].shape == (16, 5)


def test_a_recipe_that_forgets_a_transpose_is_caught(trained, tmp_path, monkeypatch):
    monkeypatch.delitem(tagger_family.RULES["tagkit"][0], "transpose")
    fault = portamento.convert(trained, tmp_path / "port", "tagkit").first_divergence
    assert (fault.layer, fault.cause) == ("net.0", "transposed weight")
