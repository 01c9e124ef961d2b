"""A mistake in a graph builder fails at the weights level, where there is no framework to run the source in."""

import json
import subprocess
import sys
from functools import cache

import pytest
from families import builder_faults
from tiny import saved_transformers

from testbed.conformer import experiment, u2pp

HIDDEN = ("torch", "torchaudio", "transformers", "paddle", "jax", "flax")
PLANTED = [(export, fault) for export, (*_, faults) in builder_faults.EXPORTS.items() for fault in faults]


@pytest.fixture(scope="module")
def converted(tmp_path_factory, short_speech):
    folder = tmp_path_factory.mktemp("planted")
    saved_transformers(folder / "wavlm", "WavLMForCTC")
    settings = u2pp(16, 2, 8, 32, 2, cnn_module_norm="batch_norm", cnn_module_kernel=15)
    experiment(folder / "wenet", settings, ["<blank>", *"ABCDEF", "<sos/eos>"])

    @cache
    def levels(export):
        hide = f"import runpy, sys; sys.modules.update(dict.fromkeys({HIDDEN!r}))"
        code = f"{hide}; runpy.run_path({builder_faults.__file__!r}, run_name='__main__')"
        done = subprocess.run(
            [sys.executable, "-c", code, folder, export, short_speech], capture_output=True, text=True
        )
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    return levels


@pytest.mark.parametrize(("export", "fault"), PLANTED)
def test_only_a_right_builder_passes_with_torch_absent(converted, export, fault):
    assert isinstance(converted(export), dict), converted(export)
    found = converted(export)[fault]
    right = fault.startswith("none")
    assert found["weights"] == ("passed" if right else "failed"), found["fault"]
    assert found["outputs"] == "not_run"
    assert found["written"] == right
