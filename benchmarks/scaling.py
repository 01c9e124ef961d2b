"""Recipes and `match` on ten times the tensors: the whole command, and the work alone, since start-up flatters a ratio.

`python -m benchmarks.scaling 200 recipe` starts from 200 tensors, and runs the cases with that word in their names.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import Usage, alternate, call, goal, portamento, scratch
from testbed.many_tensors import MATCHES, RULES, make

MOST = 15
ROUNDS = 3
BY_ORDER = "match by order"


def print_cpu(work: Callable[[], object]) -> None:
    start = time.process_time()
    work()
    print(time.process_time() - start)


def apply_alone(folder: str) -> None:
    from portamento.formats.reading import open_checkpoint
    from portamento.recipes.recipe import load_recipe

    recipe, tensors = load_recipe(Path(folder, "recipe.yaml")), open_checkpoint(f"{folder}/a.safetensors")
    print_cpu(lambda: recipe.apply(tensors, strict=True))


def match_alone(folder: str) -> None:
    from portamento import match

    print_cpu(lambda: match(f"{folder}/a.safetensors", f"{folder}/b.safetensors"))


def order_alone(count: str) -> None:
    """From two live models to the recipe. Verifying the twin, which `match` does next, has its own benchmarks."""
    import numpy as np
    from torch import nn

    from portamento.backends.live import runner_for
    from portamento.backends.modules import Harness
    from portamento.verification.matching.by_value import match_values
    from portamento.verification.matching.compress import recipe_of
    from portamento.verification.matching.twin import match_twin

    def model(norm_first: bool) -> nn.Module:
        """The twins differ in every block, so that there is no long run of layers to hold on to."""
        blocks = [[nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)] for _ in range(int(count) // 6)]
        return nn.Sequential(*(nn.Sequential(*(block[::-1] if norm_first else block)) for block in blocks)).eval()

    def work() -> None:
        mapped = match_twin(a, b, {"0": np.ones((1, 4), np.float32)}, match_values(a.weights(), b.weights()))
        recipe_of(mapped.links, {}, "")

    a, b = (runner_for(model(norm_first), Harness()) for norm_first in (False, True))
    print_cpu(work)


def alone(function: Callable[[str], None], argument: object) -> Usage:
    """The work's own CPU time, in place of both of the process's times."""
    usage = call(function, argument)
    return Usage(float(usage.output), float(usage.output), usage.peak_mib)


def ways_for(case: str, count: int, folder: Path) -> dict[str, Callable[[], Usage]]:
    if case == BY_ORDER:
        return {"alone": lambda: alone(order_alone, count)}
    call(make, case, count, folder)
    a, b, output = folder / "a.safetensors", folder / "b.safetensors", folder / "output"
    if case in RULES:
        command = ("convert", a, output, "--to", "safetensors", "--recipe", folder / "recipe.yaml", "--force")
        return {"command": lambda: portamento(*command), "alone": lambda: alone(apply_alone, folder)}
    return {
        "command": lambda: portamento("match", a, b, "-o", output, "--force"),
        "alone": lambda: alone(match_alone, folder),
    }


def main(count: int, only: str) -> None:
    for case in (case for case in (*RULES, *MATCHES, BY_ORDER) if only in case):
        print(case)
        with scratch() as small, scratch() as large:
            ways = {count: ways_for(case, count, small), 10 * count: ways_for(case, 10 * count, large)}
            found = alternate({f"{way}, {n}": run for n in ways for way, run in ways[n].items()}, ROUNDS)
        for way in ways[count]:
            few, many = (found[f"{way}, {n}"] for n in ways)
            goal(f"{case}, {way}, ten times the tensors", many.wall / few.wall, at_most=MOST)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500, " ".join(sys.argv[2:]))
