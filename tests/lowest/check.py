"""With the core alone, at its lowest versions: run a port, and whatever else calls one of those libraries."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import portamento
from portamento.model import FrontEnd, Vocabulary
from portamento.speech.align import spell
from portamento.speech.audio import bundled_clip
from portamento.speech.error_rates import errors
from portamento.speech.fbank import fbank_blocks

STORED = Path(__file__).resolve().parents[1] / "stored" / "1"
COMMANDS = ("inspect", "convert", "diff", "verify", "trace", "match", "transcribe", "align", "evaluate", "lint")


def run(*arguments, status=0):
    done = subprocess.run([sys.executable, "-m", "portamento", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, (arguments, done.stdout, done.stderr)
    assert "This is a bug" not in done.stderr, done.stderr
    return done.stdout


assert "site-packages" in portamento.__file__, "this is to check the wheel, and not the checkout"
for command in COMMANDS:
    assert f"portamento {command}" in run(command, "--help")

with tempfile.TemporaryDirectory() as temporary:
    out = Path(temporary)
    assert run("convert", STORED / "transformers", out / "flax", "--to", "flax").startswith("PASSED on weights only")
    assert json.loads(run("inspect", out / "flax", "--json"))["family"] == "wav2vec2"
    assert "Component" in run("inspect", STORED / "source.pt")
    run("convert", STORED / "source.pt", out / "half.npz", "--to", "npz", "--dtype", "float16")
    assert "DIFFERENT" in run("diff", STORED / "source.pt", out / "half.npz", status=1)
    run("match", STORED / "source.pt", out / "half.npz", "-o", out / "recipe.yaml")
    run("convert", STORED / "source.pt", out / "again.pt", "--to", "torch", "--recipe", out / "recipe.yaml")
    run("verify", STORED / "trace.safetensors", STORED / "trace.safetensors", "--report", out / "report.html")
    assert "data:image/png" in (out / "report.html").read_text("utf-8")
    run("align", "model", "talk.wav", "--format", "none", status=2)

speech = bundled_clip(16_000).samples
assert abs(len(bundled_clip(8000).samples) - len(speech) / 2) <= 1
kaldi = FrontEnd(fbank={"num_mel_bins": 80, "frame_length": 25, "frame_shift": 10})
assert next(fbank_blocks(kaldi, [speech[:16_000]])).shape == (98, 80)
assert errors(["a", "b"], ["a", "c"]) == 1
assert spell("мир", Vocabulary(("<blank>", "m", "i", "r"), 0, None)).labels == [1, 2, 3]
print("The core works at its lowest versions.")
