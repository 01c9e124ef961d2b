"""Write whisper-small for each runtime that quantises, with --no-verify, and to int8 beside CTranslate2's converter.

Needs openai/whisper-small from the Hub. No way flushes to disk, and the source is in the page cache for all of them.
"""

import filecmp
import shutil
import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import Usage, alternate, call, goal, measure, portamento, scratch

MODEL = "openai/whisper-small"
MOST_MIB = 250
OTHERS = {
    "whisper-cpp, float16": ("whisper-cpp",),
    "whisper-cpp, int5": ("whisper-cpp", "--quantize", "int5"),
    "mlx": ("mlx",),
    "mlx, int4": ("mlx", "--quantize", "int4"),
}


def download() -> None:
    from portamento.formats.hub import locate

    print(locate(MODEL))


def main(folder: Path, rounds: int) -> None:
    source = call(download).output.strip()

    def fresh(name: str) -> Path:
        shutil.rmtree(folder / name, ignore_errors=True)
        (folder / name).mkdir()
        return folder / name / "port"

    def ours(target: str, *flags: str) -> Usage:
        return portamento("convert", source, fresh(target), "--to", target, "--no-verify", *flags)

    def converter() -> Usage:
        command = "from ctranslate2.converters.transformers import main; main()"
        return measure("-c", command, "--model", source, "--output_dir", fresh("converter"), "--quantization", "int8")

    ways = {"ctranslate2, int8": partial(ours, "ctranslate2", "--quantize", "int8")}
    ways |= {name: partial(ours, *arguments) for name, arguments in OTHERS.items()}
    used = alternate({"CTranslate2's converter, int8": converter, **ways}, rounds)
    same = filecmp.cmp(folder / "ctranslate2/port/model.bin", folder / "converter/port/model.bin", shallow=False)
    print(f"model.bin is the converter's, byte for byte: {'yes' if same else 'NO'}")
    share = used["ctranslate2, int8"].cpu / used["CTranslate2's converter, int8"].cpu
    goal("CPU time, as a share of CTranslate2's converter's", share, at_most=0.35)
    for name in ways:
        goal(f"Peak MiB for {name}", used[name].peak_mib, at_most=MOST_MIB)


if __name__ == "__main__":
    with scratch() as place:
        main(place, int(sys.argv[1]) if sys.argv[1:] else 3)
