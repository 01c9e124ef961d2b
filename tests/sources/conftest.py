import pytest
from own_models import project


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The trained model of a user's project, which is the current folder."""
    monkeypatch.chdir(tmp_path)
    return project(tmp_path)
