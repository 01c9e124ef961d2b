"""Helpers that several test files use."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from typer.testing import CliRunner

from portamento.cli.app import app

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"
FRAMEWORKS = (
    "torch",
    "torchaudio",
    "transformers",
    "diffusers",
    "jax",
    "flax",
    "paddle",
    "onnx",
    "onnxruntime",
    "coremltools",
)


def cli(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def cli_json(*arguments, status=0):
    return json.loads(cli(*arguments, "--json", status=status).stdout)


def refusal(*arguments):
    """The message of a command that must end with exit status 2, and give a next step."""
    message = cli(*arguments, status=2).stderr
    assert message.startswith("error: ") and len(message.splitlines()) > 1, message
    return message


def without(packages, *arguments):
    """Run the command line in a process where these packages can't be imported."""
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({tuple(packages)!r})); from portamento.cli import main; main()"
    )
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def bits(values):
    """Shape, dtype and bytes of an array or a torch tensor: equal only if the two are the same to the bit."""
    if isinstance(values, torch.Tensor):
        flat = values.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
        data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return tuple(values.shape), str(values.dtype).removeprefix("torch."), data
    values = np.asarray(values)
    return values.shape, values.dtype.name, values.tobytes()


def all_bits(tensors):
    return {name: bits(values) for name, values in tensors.items()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def close(found, expected, tolerance=1e-4):
    found = found.detach().numpy() if isinstance(found, torch.Tensor) else np.asarray(found)
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0, equal_nan=False)
