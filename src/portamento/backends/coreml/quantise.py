"""Find which weights can be int8, by running the program with one part rounded at a time."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from portamento.backends.coreml.builder import to_int8
from portamento.backends.coreml.mil.machine import Machine
from portamento.formats.coreml.constants import constants_of
from portamento.formats.coreml.program import Program
from portamento.measure.sensitivity import Choice, Damage, Scheme, choose, damage_measure
from portamento.model import PLAIN, Arrays, Overrides, Task
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32

INT8 = "int8"
SCHEMES = (Scheme(INT8, 0.25), Scheme("float", 1.0))


def parts_of(weights: Sequence[str]) -> dict[str, list[str]]:
    """Each attention and each feed-forward is measured whole, which takes a third of the runs."""
    parts = defaultdict(list)
    for name in weights:
        parts[re.sub(r"(?<=\.attention)\..*|(?<=\.feed_forward)\..*|\.weight$", "", name)].append(name)
    return parts


def quantise(
    program: Program, parts: Mapping[str, list[str]], clips: Sequence[Array], task: Task, budget: float | None
) -> Choice:
    """`program` is in float32, and `parts` name its constants."""
    constants = constants_of(program)
    machine, (output,) = Machine(program, constants, "the program"), program.outputs
    readers = {name: index for index, step in enumerate(machine.steps) for name in step.reads()}
    starts = {part: min(readers[name] for name in names) for part, names in parts.items()}
    rounded = {name: to_int8(name, constants[name], FLOAT32) for names in parts.values() for name in names}

    def stops(audio: Array) -> dict[int, Arrays]:
        """What is alive on the way into each part, so that a run can start there; and the end."""
        values = {"audio": audio}
        kept = {index + 1: dict(values) for index, _ in machine.run(values, PLAIN, {}) if index + 1 in starts.values()}
        return kept | {len(machine.steps): values}

    def finish(kept: dict[int, Arrays], start: int, overrides: Overrides) -> Array:
        values = dict(kept[start])
        for _ in machine.run(values, overrides, {}, start):
            pass
        return values[output]

    runs = list(map(stops, clips))
    measure, limit = damage_measure([kept[len(machine.steps)][output] for kept in runs], task, budget)

    def damage(levels: Mapping[str, int]) -> Damage:
        chosen = [part for part, level in levels.items() if not level]
        overrides = Overrides(
            weights={name: rounded[name][0] * rounded[name][1] for part in chosen for name in parts[part]}
        )
        start = min((starts[part] for part in chosen), default=len(machine.steps))
        return measure([finish(kept, start, overrides) for kept in runs])

    sizes = {part: float(sum(constants[name].size for name in names)) for part, names in parts.items()}
    return replace(choose(sizes, SCHEMES, damage, limit), of="weights")
