"""What the commands print, and the flags that they share."""

import json

import numpy as np
import soundfile
import tiny
import torch
from support import cli, cli_json, refusal, without

from portamento.speech.audio import bundled_clip


def words(result):
    return " ".join(result.stdout.split())


def test_a_tensor_that_float16_rounds_to_nothing_is_named(tmp_path):
    state = {"norm.eps": torch.tensor(1e-12), "least": torch.tensor([0, 6e-8]), "zeros": torch.zeros(3)}
    torch.save(state, tmp_path / "model.pt")
    said = {
        dtype: words(cli("convert", tmp_path / "model.pt", tmp_path / f"{dtype}.pt", "--to", "torch", "--dtype", dtype))
        for dtype in ("float16", "bfloat16")
    }
    assert "now all zero: norm.eps. " in said["float16"]
    assert torch.load(tmp_path / "float16.pt")["least"].any()
    assert "all zero" not in said["bfloat16"]


def test_a_summary_of_what_was_left_out_covers_nothing_that_was_kept(tmp_path):
    names = [f"encoder.{n}.{layer}.{part}" for n in range(3) for layer in ("used", "spare") for part in ("w", "b")]
    torch.save(dict.fromkeys([*names, "head.fb", "aux.fb", "aux.w"], torch.ones(2)), tmp_path / "model.pt")
    rules = [{"drop": pattern, "reason": "unused"} for pattern in ("encoder.{n}.spare.*", "aux.*")]
    (tmp_path / "recipe.yaml").write_text(json.dumps({"version": 1, "unmatched": "keep", "rules": rules}))
    flags = ("--to", "torch", "--dtype", "float16", "--recipe", tmp_path / "recipe.yaml")
    said = words(cli("convert", tmp_path / "model.pt", tmp_path / "out.pt", *flags))
    assert "8 left out, unused: encoder.*.spare.*, aux.* " in said
    assert "Signal constants were not cast: head.fb. " in said


def test_a_manifest_gives_eight_clips_from_all_of_it(tmp_path):
    for number in range(10):
        soundfile.write(tmp_path / f"{number}.wav", bundled_clip(16_000).samples[4000 : 6000 + number], 16_000)
    (tmp_path / "list.csv").write_text("".join(f"{number}.wav,a\n" for number in range(10)))
    model, flags = tiny.torchaudio_file(tmp_path / "model.pt"), ("--manifest", tmp_path / "list.csv")
    cases = cli_json("trace", model, "-o", tmp_path / "trace", *flags, "--set", "heads=2")["cases"]
    assert cases[:9] == [*(f"{number}.wav" for number in (0, 1, 2, 3, 5, 6, 7, 8)), "padded batch"]


def test_no_output_replaces_the_inputs(tmp_path):
    model, inputs = tiny.torchaudio_file(tmp_path / "model.pt"), tmp_path / "inputs.npz"
    np.savez(inputs, audio=bundled_clip(16_000).samples[None, :4000])
    assert "would replace" in refusal("trace", model, "-o", inputs, "--inputs", inputs, "--force")
    assert "would replace" in refusal("verify", model, model, "--inputs", inputs, "--report", inputs)


def test_any_script_can_be_printed_in_an_ascii_locale(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    np.savez(tmp_path / "model.npz", 音声=np.ones(2))
    assert "音声" in without((), "inspect", tmp_path / "model.npz").stdout
