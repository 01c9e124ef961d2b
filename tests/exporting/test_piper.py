"""A Piper voice needs no inputs. And what a graph's layers are measured on."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import portamento
from portamento.errors import PortamentoError
from portamento.exporting.calibration import calibration_for
from portamento.model import LoadOptions
from portamento.sources.artifacts import open_artifact
from portamento.speech.phonemes import SENTENCES, phoneme_ids, sentences_for
from portamento.tasks import SIGNAL
from portamento.verification.probe import Probe

SYMBOLS = ["_", "^", "$", *sorted({symbol for sentence in SENTENCES for symbol in sentence.ipa})]
CONFIG = {
    "audio": {"sample_rate": 22_050},
    "inference": {"noise_scale": 0.3, "length_scale": 1.1, "noise_w": 0.5},
    "phoneme_id_map": {symbol: [number] for number, symbol in enumerate(SYMBOLS)},
    "num_speakers": 3,
}
VOICE = """
voice (int64[b, n] input, int64[b] input_lengths, float[3] scales, int64[b] sid) => (float[b, 1, samples] output) {
    symbols = Gather(table, input)
    speaker = Gather(speakers, sid)
    both = Add(symbols, speaker)
    frames = Transpose<perm=[0, 2, 1]>(both)
    noise = RandomNormalLike(frames)
    spread = Gather(scales, first)
    scaled = Mul(noise, spread)
    latent = Add(frames, scaled)
    mixed = Conv<pads=[1, 1]>(latent, mix)
    bent = Tanh(mixed)
    wave = ConvTranspose<strides=[64]>(bent, up)
    output = Tanh(wave)
}
"""


def save(path, text, shapes, **constants):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 15]> {text}')
    random = np.random.default_rng(0)
    constants |= {name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in constants.items())
    onnx.save(model, path)
    return path


@pytest.fixture
def voice(tmp_path):
    shapes = {"table": (len(SYMBOLS), 64), "speakers": (3, 1, 64), "mix": (64, 64, 3), "up": (64, 1, 64)}
    (tmp_path / "voice.onnx.json").write_text(json.dumps(CONFIG))
    return save(tmp_path / "voice.onnx", VOICE, shapes, first=np.array(0))


def calibration(path, probe):
    graph = open_artifact(path, LoadOptions(), probe)
    return calibration_for(graph, graph, probe)


@pytest.mark.parametrize("precision", [{"dtype": "float16"}, {"quantize": "int8"}])
def test_a_voice_is_lowered_and_verified_with_no_inputs(voice, tmp_path, precision):
    result = portamento.convert(voice, tmp_path / "out", "onnx", **precision)
    assert result.passed, result.first_divergence
    assert result.cost.measure == "spectra"
    assert json.loads((tmp_path / "out" / "model.onnx.json").read_text()) == CONFIG
    assert portamento.verify(voice, tmp_path / "out", vary="none", require="outputs").cost.measure == "spectra"


def test_it_is_fed_sentences_with_its_scales_and_each_speaker(voice):
    found = calibration(voice, Probe(vary=()))
    assert found.task.without_noise
    assert [feed["sid"].item() for feed in found.feeds] == [2, 1, 0]
    for feed, sentence in zip(found.feeds, SENTENCES, strict=True):
        assert "".join(SYMBOLS[number] for number in feed["input"][0]) == f"^_{'_'.join(sentence.ipa)}_$"
        assert feed["input_lengths"] == feed["input"].size
        assert feed["scales"] == pytest.approx([0.3, 1.1, 0.5])


def test_without_its_config_it_takes_inputs(voice, tmp_path):
    (tmp_path / "voice.onnx.json").unlink()
    with pytest.raises(PortamentoError, match="--inputs"):
        portamento.convert(voice, tmp_path / "out", "onnx", dtype="float16")
    ids = np.array([phoneme_ids(SENTENCES[0].ipa, CONFIG["phoneme_id_map"])])
    inputs = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.ones(3) / 2, "sid": np.array([1])}
    assert portamento.convert(voice, tmp_path / "out", "onnx", dtype="float16", inputs=inputs).cost.measure == "spectra"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"phoneme_id_map": CONFIG["phoneme_id_map"] | {"z": [0]}}, "another vocabulary"),
        ({"audio": {"sample_rate": 16_000}}, "other decoding settings"),
    ],
)
def test_another_config_fails(voice, tmp_path, change, cause):
    port = shutil.copy(voice, tmp_path / "port.onnx")
    (tmp_path / "port.onnx.json").write_text(json.dumps(CONFIG | change))
    assert portamento.verify(voice, port, vary="none").first_divergence.cause == cause


def test_a_damaged_config_is_refused(voice, tmp_path):
    (tmp_path / "voice.onnx.json").write_text(json.dumps(CONFIG | {"phoneme_id_map": {"a": "one"}}))
    with pytest.raises(PortamentoError, match=r"phoneme_id_map\.a"):
        portamento.verify(voice, voice)


def test_a_voice_of_another_script_gets_its_own_letters():
    id_map = {symbol: [number] for number, symbol in enumerate("_^$ бвгдежи")}
    for ids in sentences_for(id_map, reads_letters=True):
        assert len(set(ids)) > 8


def test_a_step_is_measured_on_chunks_with_their_states(tmp_path):
    text = """
    step (float[1, 4, 8] x, float[1, 4, 8] state) => (float[1, 4, 8] y, float[1, 4, 8] later) {
        heard = Add(x, state) later = MatMul(heard, w) y = Tanh(later)
    }
    """
    path = save(tmp_path / "step.onnx", text, {"w": (8, 8)})
    stream = np.random.default_rng(1).normal(size=(1, 80, 8)).astype(np.float32)
    found = calibration(path, Probe(inputs={"x": stream}, state={"state": "later"}))
    first, second, *_ = found.feeds
    weight = numpy_helper.to_array(onnx.load(path).graph.initializer[0])
    assert found.task is SIGNAL
    assert not first["state"].any()
    assert second["state"] == pytest.approx(first["x"] @ weight, abs=1e-6)


def test_a_model_of_speech_hears_two_voices_in_its_fixed_length(tmp_path):
    text = "net (float[1, 8000] audio) => (float[1, 4] y) { y = MatMul(audio, w) }"
    found = calibration(save(tmp_path / "net.onnx", text, {"w": (8000, 4)}), Probe())
    assert {feed["audio"].shape for feed in found.feeds} == {(1, 8000)}
    assert len({feed["audio"].tobytes() for feed in found.feeds}) >= 6
