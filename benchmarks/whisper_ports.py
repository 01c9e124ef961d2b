"""Port Whisper models to every target, verify each port in its real runtime, and have that transcribe.

python -m benchmarks.whisper_ports [REGEX] takes the rows that match, such as "base .*int8".
"""

import re
import sys
import time

import portamento
from benchmarks.harness import SHARED, scratch
from portamento.api.transcribe import transcribe
from portamento.model import LoadOptions
from testbed.whisper_adapters import dora_adapter
from testbed.whisper_models import fine_tuned, narrow

TARGETS = ("transformers", "openai-whisper", "ctranslate2", "whisper-cpp", "mlx", "onnx", "sherpa-onnx")
SCHEMES = {
    "ctranslate2": ["int8"],
    "whisper-cpp": ["int8", "int5", "int4"],
    "mlx": ["int8", "int4"],
    "onnx": ["int8"],
    "sherpa-onnx": ["int8"],
}
CLIPS = [SHARED / "speech" / name for name in ("jfk.flac", "aishell-BAC009S0724W0121.wav")]
PLAIN = [(target, None) for target in TARGETS]
QUANTISED = [(target, scheme) for target, schemes in SCHEMES.items() for scheme in schemes]

# How to make each source, its ports, and whether it can hear.
MODELS = {
    "tiny": (fine_tuned, PLAIN + QUANTISED, True),
    "tiny+dora": (fine_tuned, PLAIN, True),
    "tiny.en": (lambda folder: fine_tuned(folder, "openai/whisper-tiny.en"), PLAIN, True),
    "base": (lambda folder: fine_tuned(folder, "openai/whisper-base"), PLAIN, True),
    "narrow-turbo": (lambda folder: narrow(folder, "turbo"), PLAIN, False),
    "narrow-large-v3": (lambda folder: narrow(folder, "large-v3"), PLAIN, False),
    "turbo": (lambda _: "openai/whisper-large-v3-turbo", [("ctranslate2", None)], True),
}


def port(row, source, adapter, target, scheme, hears):
    with scratch() as folder:
        started = time.process_time()
        result = portamento.convert(source, folder / "port", target, adapter=adapter, quantize=scheme, require="task")
        seconds = time.process_time() - started
        fault, cost = result.first_divergence, result.cost
        verdict = f"FAILED at {fault.layer}: {fault.cause} {fault.evidence}" if fault else "passed"
        costs = f", cost {cost.fraction:.1%} of the {cost.measure} at {cost.snr_db:.0f} dB" if cost else ""
        print(f"{row:<40}{verdict}{costs}, in {seconds:.0f} CPU s", flush=True)
        if result.output and hears:
            for said in transcribe(result.output, CLIPS, LoadOptions()).results:
                print(f"    {said.text}", flush=True)


def main(pattern=""):
    for name, (make, ports, hears) in MODELS.items():
        rows = {f"{name} {target} {scheme or 'plain'}": (target, scheme) for target, scheme in ports}
        rows = {row: one for row, one in rows.items() if re.search(pattern, row)}
        if not rows:
            continue
        with scratch() as folder:
            source = make(folder / "source")
            adapter = folder / "adapter" if name.endswith("+dora") else None
            if adapter:
                dora_adapter(source, adapter)
            for row, (target, scheme) in rows.items():
                port(row, source, adapter, target, scheme, hears)


if __name__ == "__main__":
    main(*sys.argv[1:])
