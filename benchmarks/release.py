"""Cast an ACE-Step training checkpoint to bfloat16: beside three other ways at 4 and 2 GB, then at 1 and 14 GB.

Needs the list of tensors in ../shared/data/ace-step, 25 GB of disk and 15 GB of memory to make the largest file.
No way flushes to disk, and the source is in the page cache for all of them.
"""

import csv
import re
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import SHARED, Usage, alternate, call, goal, portamento, scratch

CONTENTS = {"1": (0, "transformers."), "2": (2, "vae."), "4": (4, ()), "14": (24, ())}
"""By the file's size in GB: how many of the transformer's blocks it has, and the part that it lacks."""
WITH_PEERS = ("2", "4")
ROUNDS = 3


def make(path: str, gigabytes: str) -> None:
    import torch

    blocks, lacking = CONTENTS[gigabytes]
    values, state = torch.randn(40_000_000, generator=torch.Generator().manual_seed(0)) * 0.05, {}
    with (SHARED / "ace-step" / "checkpoint_tensors.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            block = re.search(r"transformer_blocks\.(\d+)", row["name"])
            if row["name"].startswith(lacking):
                continue
            if not block or int(block[1]) < blocks:
                # The list gives no shapes for what isn't released.
                shape = torch.Size((256, 128) if row["shape"] == "?" else map(int, row["shape"].split("x")))
                state[row["name"]] = values[: shape.numel()].reshape(shape).clone()
    torch.save(state, path)


def script(source: str, output: str, mmap: str) -> None:
    import torch
    from safetensors.torch import save_file

    state = torch.load(source, mmap=mmap == "mmap")
    save_file({name: tensor.to(torch.bfloat16) for name, tensor in state.items()}, output)


def through_a_model(source: str, output: str) -> None:
    """The way by hand. ACE-Step's class isn't installable, so a module with the same parameters stands in."""
    import torch
    from safetensors.torch import save_file

    state = {n.replace(".", "_"): t for n, t in torch.load(source).items() if n.startswith("transformers.")}
    model = torch.nn.ParameterDict({name: torch.empty_like(t).uniform_(-1, 1) for name, t in state.items()})
    model.load_state_dict(state)
    save_file(model.to(torch.bfloat16).state_dict(), output)


def main(folder: Path, sizes: list[str]) -> None:
    source, output = folder / "train.ckpt", folder / "out"
    print(f"ml_dtypes {version('ml_dtypes')}")  # 0.7.0 takes a second to import, and casts at half the speed

    def fresh() -> Path:
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        return output / "result"

    def ours(target: str, *flags: str) -> Usage:
        return portamento("convert", source, fresh(), "--to", target, "--dtype", "bfloat16", *flags)

    for gigabytes in sizes:
        call(make, source, gigabytes)
        print(f"{source.stat().st_size / 1e9:.1f} GB")
        ways = {
            "--to ace-step --no-verify": lambda: ours("ace-step", "--no-verify"),
            "--to ace-step": lambda: ours("ace-step"),
            "inspect": lambda: portamento("inspect", source),
        }
        if gigabytes in WITH_PEERS:
            ways |= {
                "--to safetensors --no-verify": lambda: ours("safetensors", "--no-verify"),
                "--to safetensors": lambda: ours("safetensors"),
                "torch.load(mmap=True), cast, save_file": lambda: call(script, source, fresh(), "mmap"),
                "torch.load, cast, save_file": lambda: call(script, source, fresh(), "plain"),
                "load, build, load strictly, cast, save": lambda: call(through_a_model, source, fresh()),
            }
        found = alternate(ways, ROUNDS)
        goal("peak MiB", max(usage.peak_mib for name, usage in found.items() if "--to" in name), at_most=200)
        goal("inspect, seconds", found["inspect"].wall, at_most=1)
        if gigabytes in WITH_PEERS:
            best = found["torch.load(mmap=True), cast, save_file"]
            for target in ("--to safetensors", "--to ace-step"):
                goal(
                    f"{target} --no-verify, CPU over the script's",
                    found[f"{target} --no-verify"].cpu / best.cpu,
                    at_most=0.65,
                )
                goal(
                    f"{target} --no-verify, wall over the script's",
                    found[f"{target} --no-verify"].wall / best.wall,
                    at_most=0.6,
                )
                goal(f"{target} with read-back, wall over the script's", found[target].wall / best.wall, at_most=1)


if __name__ == "__main__":
    with scratch() as place:
        main(place, sys.argv[1:] or ["4", "2", "1", "14"])
