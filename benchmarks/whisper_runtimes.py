"""One Whisper model in every runtime and scheme, on one thread: its size, CPU time and word error rate.

python -m benchmarks.whisper_runtimes [--model base] [--rounds 3] [--clips 20] [ROW or TARGET ...]
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

from benchmarks.harness import SHARED, call, goal, portamento, scratch

MANIFEST = SHARED / "speech" / "librispeech.list"
# A row's name is its target, then its scheme as that runtime calls it.
ROWS = {
    "transformers:float32": (),
    "openai-whisper:float32": ("--dtype", "float32"),
    "ctranslate2:float32": ("--dtype", "float32"),
    "ctranslate2:int8": ("--quantize", "int8"),
    "whisper-cpp:f16": (),
    "whisper-cpp:q8_0": ("--quantize", "int8"),
    "whisper-cpp:q5_0": ("--quantize", "int5"),
    "whisper-cpp:q4_0": ("--quantize", "int4"),
    "mlx:plain": (),
    "mlx:8-bit": ("--quantize", "int8"),
    "mlx:4-bit": ("--quantize", "int4"),
    "onnx:float32": (),
    "onnx:int8": ("--quantize", "int8"),
    "sherpa-onnx:float32": (),
    "sherpa-onnx:int8": ("--quantize", "int8"),
}
RIVALS = ("onnx:int8", "ctranslate2:int8")
MLX_CLIPS = 2  # without Apple's hardware it takes about 24 s for each

_SUFFIXES = {"openai-whisper": ".pt", "whisper-cpp": ".bin"}
_MEASURED = "measured.json"


def target_of(row: str) -> str:
    return row.partition(":")[0]


def port_of(folder: Path, row: str) -> Path:
    return folder / (row.replace(":", "-") + _SUFFIXES.get(target_of(row), ""))


def megabytes(port: Path) -> float:
    return sum(path.stat().st_size for path in (port, *port.rglob("*")) if path.is_file()) / 1e6


def hear(folder: str, rounds: str, most_clips: str, *rows: str) -> None:
    """The rows take turns on each clip, so that drift reaches them alike."""
    import soundfile

    from portamento.model import LoadOptions
    from portamento.sources.artifacts import open_artifact
    from portamento.speech.error_rates import errors, words

    entries = [json.loads(line) for line in MANIFEST.read_text().splitlines()][: int(most_clips)]
    if target_of(rows[0]) == "mlx":
        entries = entries[:MLX_CLIPS]
    clips = [soundfile.read(MANIFEST.parent / entry["wav"], dtype="float32")[0] for entry in entries]
    decoders = {row: open_artifact(port_of(Path(folder), row), LoadOptions()).decoder(threads=1) for row in rows}
    languages = {row: decoder.language_of("en") for row, decoder in decoders.items()}
    for row, decoder in decoders.items():
        decoder.transcribe(clips[0], languages[row])

    seconds = {row: [0.0] * int(rounds) for row in rows}
    texts = {row: [""] * len(clips) for row in rows}
    for turn in range(int(rounds)):
        for number, clip in enumerate(clips):
            for row, decoder in decoders.items():
                start = time.process_time()
                texts[row][number] = decoder.transcribe(clip, languages[row])
                seconds[row][turn] += time.process_time() - start

    spoken = [words(entry["txt"]) for entry in entries]
    measured = {
        row: {
            "clips": len(clips),
            "audio_seconds": sum(map(len, clips)) / decoders[row].sample_rate,
            "cpu_seconds": statistics.median(seconds[row]),
            "wer": 100 * sum(map(errors, spoken, map(words, texts[row]))) / sum(map(len, spoken)),
        }
        for row in rows
    }
    Path(folder, _MEASURED).write_text(json.dumps(measured))


def measure_rows(model: str, rows: list[str], rounds: int, clips: int) -> dict[str, dict[str, float]]:
    with scratch() as folder:
        for row in rows:
            portamento("convert", model, port_of(folder, row), "--to", target_of(row), "--no-verify", *ROWS[row])
        call(hear, folder, rounds, clips, *rows)
        measured = json.loads((folder / _MEASURED).read_text())
        return {row: measured[row] | {"megabytes": megabytes(port_of(folder, row))} for row in rows}


def print_row(row: str, found: dict[str, float]) -> None:
    target, _, scheme = row.partition(":")
    audio = f"{found['clips']} ({found['audio_seconds']:.0f} s)"
    figures = f"{found['megabytes']:.0f} | {audio} | {found['cpu_seconds']:.1f} | {found['wer']:.1f}%"
    print(f"| {target} | {scheme} | {figures} |", flush=True)


def print_table(size: str, rows: list[str], rounds: int, clips: int) -> None:
    model = f"openai/whisper-{size}"
    print(f"{model}, greedy, in English, on one thread\n")
    print("| Runtime | Scheme | MB | Clips | CPU seconds | WER |\n|---|---|---|---|---|---|")
    raced = set(RIVALS) <= set(rows)
    table = measure_rows(model, list(RIVALS), rounds, clips) if raced else {}
    for row in rows:
        if row not in table:
            table |= measure_rows(model, [row], 1, clips)
        print_row(row, table[row])
    print()
    if raced:
        onnx, faster_whisper = (table[row]["cpu_seconds"] for row in RIVALS)
        goal("int8 ONNX, time over faster-whisper's int8", onnx / faster_whisper, at_most=1)
    if {"onnx:int8", "onnx:float32"} <= set(rows):
        goal("int8 ONNX, points of WER over float", table["onnx:int8"]["wer"] - table["onnx:float32"]["wer"], at_most=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}, or a target for all of its rows")
    parser.add_argument("--model", help="tiny, base, small or tiny.en; without it, tiny and three rows of base")
    parser.add_argument("--rounds", type=int, default=3, help="of the race between the two int8 rows")
    parser.add_argument("--clips", type=int, default=20, help=f"MLX gets at most {MLX_CLIPS}")
    given = parser.parse_args()
    if unknown := set(given.rows) - {*ROWS, *map(target_of, ROWS)}:
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    rows = [row for row in ROWS if not given.rows or row in given.rows or target_of(row) in given.rows]
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    print_table(given.model or "tiny", rows, given.rounds, given.clips)
    if not given.model and not given.rows:
        print_table("base", [*RIVALS, "onnx:float32"], 1, given.clips)


if __name__ == "__main__":
    main()
