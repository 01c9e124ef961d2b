import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from praatio import textgrid
from support import cli, cli_json

import portamento
from portamento.model import Vocabulary
from portamento.speech.align import best_path, spell
from portamento.speech.ctc import log_softmax, runs


@given(seed=st.integers(0, 9999), frames=st.integers(1, 6), labels=st.lists(st.integers(1, 2), min_size=1, max_size=3))
def test_alignment_agrees_with_exhaustive_search(seed, frames, labels):
    scores = log_softmax(np.random.default_rng(seed).normal(0, 2, (frames, 3)))
    paths = [p for p in itertools.product(range(3), repeat=frames) if [r.token for r in runs(np.array(p), 0)] == labels]
    if not paths:
        with pytest.raises(portamento.PortamentoError, match="doesn't fit"):
            best_path(lambda: [scores], labels, 0)
        return
    places, _ = best_path(lambda: np.array_split(scores, 2), labels, 0)
    assert tuple(np.array([*labels, 0])[places]) == max(paths, key=lambda path: scores[range(frames), path].sum())


def test_a_band_follows_a_long_text():
    labels = np.random.default_rng(0).integers(1, 9, 400)
    spoken = np.stack([labels, labels, 0 * labels], 1).ravel()
    places, _ = best_path(lambda: [log_softmax(8 * np.eye(9)[spoken])], labels, 0, band=41)
    assert places.tolist() == [place for n in range(400) for place in (n, n, -1)]


def test_words_are_romanised_where_the_labels_lack_their_letters():
    letters = Vocabulary(("<blank>", *"abcdefghijklmnopqrstuvwxyz'"), 0, None)
    assert "".join(letters.tokens[label] for label in spell("Мир, café!", letters).labels) == "mircafe"


def test_word_times_agree_across_frameworks_and_formats(shared, real_960h, tmp_path):
    asked = (shared / "speech/1688-142285-0002.flac", "--text", text := "You don't mean that you thought me so silly?")
    words = cli_json("align", real_960h, *asked)["words"]
    assert [word["word"] for word in words] == text.split() and min(word["score"] for word in words) > 0.3
    times = np.array([(word["start"], word["end"]) for word in words])
    for target in ("flax", "onnx"):
        portamento.convert(real_960h, tmp_path / target, target, verify=False)
        found = cli_json("align", tmp_path / target, *asked)["words"]
        assert np.abs(times - [(word["start"], word["end"]) for word in found]).max() < 0.021
    ctm, srt, grid = (cli("align", tmp_path / "onnx", *asked, "--format", f).stdout for f in ("ctm", "srt", "textgrid"))
    assert [float(line.split()[2]) for line in ctm.splitlines()] == pytest.approx(times[:, 0], abs=0.021)
    assert srt.startswith("1\n00:00:0") and " --> " in srt
    (tmp_path / "words.TextGrid").write_text(grid)
    entries = textgrid.openTextgrid(str(tmp_path / "words.TextGrid"), False).tiers[0].entries
    assert [entry.label for entry in entries] == text.split()
