"""A real Piper voice in a lower precision: its size and speed, and how well Whisper transcribes it.

python -m benchmarks.piper [--scheme int8|float16] [--port FOLDER] [--whisper tiny] [--takes 1]
python -m benchmarks.piper --faults

It needs piper-tts, which `make bench` installs: Piper itself loads the port, and makes the phonemes.
--faults shows what the cost of audio makes of changes that are heard, and of changes that are not.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import goal, portamento, scratch

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
FLAGS = {"int8": ("--quantize", "int8"), "float16": ("--dtype", "float16")}
# None of them is among those that the precision is chosen on.
SENTENCES = (
    "The north road was closed for a week after the storm.",
    "Please leave your wet boots beside the kitchen door.",
    "My brother repairs clocks in a small shop near the station.",
    "We could hear the river long before we saw it.",
    "Nobody remembered to water the plants on the balcony.",
    "Would you rather take the train or drive through the night?",
    "A thick fog rolled over the village just before dawn.",
    "The judge asked the witness to speak a little louder.",
    "Fresh bread and strong coffee make a fine breakfast.",
    "Her letter arrived long after the ship had sailed.",
    "The children built a castle and watched the tide destroy it.",
    "It is cheaper to mend the roof than to replace it.",
    "Turn left at the library and follow the signs to the museum.",
    "Every autumn the geese gather on the lake behind our house.",
    "He measured the window twice and still cut the glass too short.",
    "The engine coughed once and then fell silent.",
)
REWORDED = {
    "another word": "The north road was closed for a year after the storm.",
    "a word dropped": "The north road was closed for a after the storm.",
    "'the' dropped": "The north road was closed for a week after storm.",
}
WHISPER_RATE = 16_000


def download() -> Path:
    from huggingface_hub import hf_hub_download

    hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    return Path(hf_hub_download("rhasspy/piper-voices", VOICE))


def load(path: Path) -> Any:
    """By Piper, and then on one thread."""
    import onnxruntime
    from piper import PiperVoice

    onnxruntime.set_seed(0)
    voice = PiperVoice.load(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    voice.session = onnxruntime.InferenceSession(path, options)
    return voice


def say(voice: Any, text: str, **scales: float) -> np.ndarray:
    from piper import SynthesisConfig

    (phonemes,) = voice.phonemize(text)
    return voice.phoneme_ids_to_audio(voice.phonemes_to_ids(phonemes), SynthesisConfig(**scales))


def say_without_noise(voice: Any, text: str, length_scale: float = 1.0) -> np.ndarray:
    return say(voice, text, noise_scale=0.0, noise_w_scale=0.0, length_scale=length_scale)


def word_errors(clips: dict[str, list[np.ndarray]], texts: list[str], rate: int, whisper: str) -> dict[str, int]:
    import soxr

    from portamento.model import LoadOptions
    from portamento.sources.artifacts import open_artifact
    from portamento.speech.error_rates import errors, words

    decoder = open_artifact(f"openai/whisper-{whisper}", LoadOptions()).decoder(threads=1)
    english = decoder.language_of("en")
    wrong = dict.fromkeys(clips, 0)
    for name, spoken in clips.items():
        for text, samples in zip(texts, spoken, strict=True):
            heard = decoder.transcribe(soxr.resample(samples, rate, WHISPER_RATE), english)
            if count := errors(words(text), words(heard)):
                print(f"  {name}: {heard.strip()}", flush=True)
                wrong[name] += count
    return wrong


def compare(source: Path, port: Path, scheme: str, whisper: str, takes: int) -> None:
    from portamento.speech.error_rates import words

    size = port.stat().st_size / source.stat().st_size
    print(f"{source.stat().st_size / 1e6:.1f} MB in float32, {port.stat().st_size / 1e6:.1f} MB in {scheme}")
    goal("Size, as a share of float32's", size, at_most=0.5 if scheme == "int8" else 0.55)

    voices = {"float32": load(source), scheme: load(port)}
    rate = voices["float32"].config.sample_rate
    texts = list(SENTENCES) * takes
    clips: dict[str, list[np.ndarray]] = {name: [] for name in voices}
    seconds = dict.fromkeys(voices, 0.0)
    for voice in voices.values():
        say(voice, "Ready.")
    for text in texts:  # the two take turns, so that drift reaches them alike
        for name, voice in voices.items():
            start = time.process_time()
            clips[name].append(say(voice, text))
            seconds[name] += time.process_time() - start
    speeds = {name: sum(map(len, clips[name])) / rate / seconds[name] for name in voices}
    for name, speed in speeds.items():
        print(f"{name}: {speed:.1f} seconds of speech for each CPU second")
    print(f"{scheme} is {speeds[scheme] / speeds['float32']:.2f} times as fast", flush=True)

    total = sum(len(words(text)) for text in texts)
    wrong = word_errors(clips, texts, rate, whisper)
    for name, count in wrong.items():
        print(f"{name}: whisper-{whisper} gets {count} of {total} words wrong ({count / total:.1%})")
    goal("Word error rate over float32's, in points", 100 * (wrong[scheme] - wrong["float32"]) / total, at_most=1)


def changes(rate: int) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    def filtered(response: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], np.ndarray]:
        return lambda x: np.fft.irfft(np.fft.rfft(x) * response(np.fft.rfftfreq(x.size, 1 / rate)), x.size)

    def noisy(decibels: float) -> Callable[[np.ndarray], np.ndarray]:
        return lambda x: x + np.random.default_rng(0).normal(0, x.std() * 10 ** (-decibels / 20), x.size)

    return {
        "inverted": np.negative,
        "every phase turned by 90 degrees": filtered(lambda hertz: 1j),
        "an all-pass filter of 5 ms": filtered(lambda hertz: np.exp(3j * np.sin(hertz / 100))),
        "32 ms late": lambda x: np.pad(x, (rate * 32 // 1000, 0)),
        "1 dB quieter": lambda x: x * 10 ** (-1 / 20),
        "noise at 30 dB": noisy(30),
        "noise at 20 dB": noisy(20),
        "3 dB quieter": lambda x: x * 10 ** (-3 / 20),
        "cut at 4 kHz": filtered(lambda hertz: hertz < 4000),
        "silence": np.zeros_like,
    }


def faults(source: Path) -> None:
    from portamento.tasks.audio import BUDGET, GeneratedAudio

    voice, texts = load(source), SENTENCES[:4]
    clips = [say_without_noise(voice, text) for text in texts]
    pairs = {name: [(x, change(x)) for x in clips] for name, change in changes(voice.config.sample_rate).items()}
    for scale in (1.02, 1.3):
        slower = [say_without_noise(voice, text, scale) for text in texts]
        pairs[f"durations times {scale}"] = list(zip(clips, slower, strict=True))
    pairs |= {name: [(clips[0], say_without_noise(voice, text))] for name, text in REWORDED.items()}
    pairs["the same voice, with other noise"] = [(say(voice, text), say(voice, text)) for text in texts]
    print(f"The least and the most that each change costs. The budget is {BUDGET}.")
    for name, changed in pairs.items():
        costs = [GeneratedAudio().cost([wanted], [found], None).fraction for wanted, found in changed]
        print(f"  {name:<36}{min(costs):6.3f}{max(costs):7.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scheme", choices=FLAGS, default="int8")
    parser.add_argument("--port", type=Path, help="the folder of an earlier conversion, in place of a new one")
    parser.add_argument("--whisper", default="tiny")
    parser.add_argument("--takes", type=int, default=1, help="how often each sentence is said, with other noise")
    parser.add_argument("--faults", action="store_true")
    arguments = parser.parse_args()
    source = download()
    if arguments.faults:
        faults(source)
        return
    with scratch() as folder:
        port = arguments.port or folder / "port"
        if not arguments.port:
            usage = portamento("convert", source, port, "--to", "onnx", *FLAGS[arguments.scheme])
            print(f"{usage.output}\nconvert: {usage}")
        compare(source, port / "model.onnx", arguments.scheme, arguments.whisper, arguments.takes)


if __name__ == "__main__":
    main()
