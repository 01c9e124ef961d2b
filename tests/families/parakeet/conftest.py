from functools import cache

import pytest

import portamento


@pytest.fixture(scope="session")
def nemo(shared):
    return lambda name: shared / "nemo" / name / "model.nemo"


@pytest.fixture(scope="session")
def ported(nemo, tmp_path_factory):
    """Not verified. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("parakeet")

    @cache
    def port(name, target, head=None):
        output = folder / f"{name}-{head}-{target}"
        portamento.convert(nemo(name), output, target, options={"head": head} if head else {}, verify=False)
        return output

    return port
