"""Every form of the shared models gives what NeMo gave."""

import numpy as np
import pytest
import soundfile
from parakeet_models import HEADS, Answers
from support import cli_json, close, refusal

import portamento
from portamento.model import LoadOptions
from portamento.sources.artifacts import open_artifact
from portamento.speech.features import network_inputs
from portamento.speech.transducing import decide

TARGETS = ["nemo", "transformers", "onnx", "sherpa-onnx", "mlx"]


def said(*arguments):
    return [result["text"] for result in cli_json("transcribe", *arguments)["results"]]


@pytest.mark.parametrize("target", ["source", *TARGETS])
@pytest.mark.parametrize(("name", "head"), HEADS)
def test_features_outputs_and_texts(nemo, ported, tmp_path, name, head, target):
    path = nemo(name) if target == "source" else ported(name, target, head)
    settings = {"head": head} if target == "source" else {}
    model, answers = open_artifact(path, LoadOptions(settings=settings)).load(), Answers.of(nemo(name).parent)
    wanted = answers.arrays
    for item, clip in enumerate(answers.clips):
        inputs = network_inputs(model.front_end, [clip])
        close(inputs["feats"][0], answers.features(item))
        outputs, frames = model.runner.run(inputs), wanted["encoder_lengths"][item]
        if head == "ctc":
            close(outputs["ctc_log_probs"][0], wanted["ctc_log_probs"][item, :frames])
            continue
        close(outputs["encoder_out"][0], wanted["encoder"][item, :frames])
        rules = model.transducer.rules
        states = dict.fromkeys("hc", np.zeros((rules.state_shape[0], 1, rules.state_shape[1]), np.float32))
        forced = {"encoder_out": outputs["encoder_out"], "targets": np.array([[rules.blank, *wanted["targets"][item]]])}
        close(model.runner.run(forced | states)["joint_logits"][0], wanted["joint_logits"][item, :frames])
        path_taken = [one for one in decide(model.transducer, outputs["encoder_out"]) if one.token != rules.blank]
        assert [one.frame for one in path_taken] == answers.texts[head]["frames"][item]
    flags = ["--set", f"head={head}"] if settings else []
    assert said(path, *answers.recordings(tmp_path), *flags) == answers.texts[head]["texts"]


@pytest.mark.parametrize("target", ["source", "transformers", "onnx"])
def test_a_padded_batch_with_nemos_extra_frame(nemo, ported, target):
    wanted = Answers.of(nemo("ctc").parent).arrays
    model = open_artifact(nemo("ctc") if target == "source" else ported("ctc", target), LoadOptions()).load()
    found = model.runner.run({"feats": wanted["features"], "feats_lengths": wanted["features_lengths"]})
    for item, frames in enumerate(wanted["encoder_lengths"]):
        close(found["ctc_log_probs"][item, :frames], wanted["ctc_log_probs"][item, :frames])


def test_a_transducer_decodes_alike_wherever_its_frames_are_cut(nemo):
    model = open_artifact(nemo("tdt"), LoadOptions()).load()
    encoded = Answers.of(nemo("tdt").parent).arrays["encoder"][1, :25]
    whole = [(one.frame, one.token) for one in decide(model.transducer, [encoded])]
    for cuts in ([1], [3, 4, 5], [0, 12, 24], list(range(25))):
        assert [(one.frame, one.token) for one in decide(model.transducer, np.split(encoded, cuts))] == whole


def test_long_audio_word_times_and_error_rates(nemo, ported, tmp_path):
    answers = Answers.of(nemo("hybrid_rnnt").parent)
    clip, text = answers.recordings(tmp_path)[1], answers.texts["ctc"]["texts"][1]
    soundfile.write(tmp_path / "long.wav", np.tile(answers.clips[1], 25), 16_000)
    short, long = said(nemo("tdt"), clip, tmp_path / "long.wav")
    assert len(long) > 10 * len(short) and said(ported("tdt", "onnx"), tmp_path / "long.wav") == [long]

    for model in (nemo("hybrid_rnnt"), ported("hybrid_rnnt", "sherpa-onnx", "ctc")):
        words = cli_json("align", model, clip, "--text", text)["words"]
        assert [word["word"] for word in words] == text.split() and 1.5 < words[-1]["end"] <= 2
    assert "no CTC head" in refusal("align", nemo("tdt"), clip, "--text", text)
    assert "greedily" in refusal("transcribe", nemo("tdt"), clip, "--search", "beam")

    (tmp_path / "list.tsv").write_text(f"path\ttext\n{clip}\t{answers.texts['transducer']['texts'][1]}\n")
    models = [nemo("hybrid_rnnt"), *(ported("hybrid_rnnt", "onnx", head) for head in ("transducer", "ctc"))]
    rates = cli_json("evaluate", *models, "--manifest", tmp_path / "list.tsv", "--workers", "1")["models"]
    assert [rate["wer"] > 0 for rate in rates] == [False, False, True]


def test_nemos_own_batch_can_be_the_inputs(nemo, ported):
    inputs = nemo("tdt").with_name("expected.safetensors")
    verdict = portamento.verify(nemo("tdt"), ported("tdt", "onnx"), inputs=inputs)
    assert verdict and sorted(one.port for one in verdict.transcripts) == ["m tregz", "rere he hep"]
