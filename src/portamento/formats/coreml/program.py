"""An ML program, the same whether it came from a package's protobuf or a compiled model's text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from portamento.errors import some
from portamento.tensors import Checkpoint, Shape, Tensor
from portamento.tensors.dtypes import DTYPES, DType

Argument = str | Tensor | tuple[str | Tensor, ...]
"""A variable's name, a value written in place, or a list of either."""

OPSETS = {"CoreML5": 15, "CoreML6": 16, "CoreML7": 17, "CoreML8": 18, "CoreML9": 26}
"""The iOS version that each operator set came with."""

MOST_CHOICES = 128
"""Core ML's limit on an input's enumerated shapes."""

ABOUT = ("author", "license", "shortDescription", "versionString")

ROUTE = "portamento_route"
"""The key of the metadata which says that a program was exported from a module, and by no family's builder."""

COMPUTED = "_computed"
"""In the name of a constant that such an export worked out, as a Fourier transform's table is."""

RESERVED_SUFFIX = "_workaround"
"""coremltools adds it to a name that is a word of MIL's own, such as `state`."""

NARROW_BITS = {"int4": 4, "uint1": 1, "uint2": 2, "uint3": 3, "uint4": 4, "uint6": 6}
_FLOATS = {"fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16"}
_FLOATS |= {"fp8e4m3fn": "float8_e4m3fn", "fp8e5m2": "float8_e5m2"}


def numpy_type(dtype: str) -> DType:
    """For a type as MIL names it. Integers of less than a byte are widened."""
    return DTYPES[f"{dtype[:-1]}8" if dtype in NARROW_BITS else _FLOATS.get(dtype, dtype)]


@cache
def meant(value: float) -> float:
    """The number that a float16 scalar was most likely rounded from: 1e-5, say, or a head's width to the -0.5."""
    size, half = abs(value), np.float16(abs(value))
    if not 0 < size < np.inf or (not half.view(np.uint16) & 0x1F and size > 1e-4):  # so few bits were not rounded
        return value
    inverses = (1 / max(round(size**-power), 1) ** (1 / power) for power in (1, 2, 4) if 0.02 < size < 1)
    guesses = (float(f"{size:.0e}"), *inverses, float(f"{size:.1e}"), float(f"{size:.2e}"))
    with np.errstate(over="ignore"):
        return float(np.copysign(next((guess for guess in guesses if np.float16(guess) == half), size), value))


@dataclass(frozen=True)
class Variable:
    name: str
    dtype: str
    """As MIL names it, such as `fp16`."""
    shape: tuple[int | None, ...]
    """None for a length that depends on the input."""


@dataclass(frozen=True, eq=False)
class MilOperation:
    kind: str
    arguments: dict[str, Argument]
    """Its attributes too, since iOS 16 keeps there what iOS 18 passes as arguments."""
    outputs: tuple[Variable, ...]
    blocks: tuple["Block", ...] = ()
    """A loop's condition and body, or the two sides of a branch."""

    @property
    def name(self) -> str:
        return self.outputs[0].name if self.outputs else self.kind

    @property
    def is_constant(self) -> bool:
        return self.kind == "const" or self.kind.startswith("constexpr_")

    def reads(self) -> list[str]:
        listed = (value if isinstance(value, tuple) else (value,) for value in self.arguments.values())
        named = [item for items in listed for item in items if isinstance(item, str)]
        return named + [name for block in self.blocks for name in block.captured()]


@dataclass(frozen=True, eq=False)
class Block:
    inputs: tuple[str, ...]
    operations: list[MilOperation]
    outputs: tuple[str, ...]

    def walk(self) -> Iterator[MilOperation]:
        """Its operations, each followed by those in its own blocks."""
        for operation in self.operations:
            yield operation
            for block in operation.blocks:
                yield from block.walk()

    def captured(self) -> list[str]:
        """The variables that it reads from the blocks around it."""
        own = {*self.inputs, *(output.name for one in self.operations for output in one.outputs)}
        read = [*(name for one in self.operations for name in one.reads()), *self.outputs]
        return [name for name in read if name not in own]


@dataclass(frozen=True)
class Input:
    variable: Variable
    default: Shape
    ranges: tuple[tuple[int, int | None], ...] = ()
    """Each axis's least and most length, if they are given so. None is no bound."""
    choices: tuple[Shape, ...] = ()
    """The only shapes that it takes, if they are listed."""

    @property
    def bounds(self) -> tuple[tuple[int, int | None], ...]:
        return self.ranges or tuple((length or 1, length) for length in self.variable.shape)

    def takes(self, shape: Shape) -> bool:
        if self.choices or len(shape) != len(self.bounds):
            return shape in self.choices
        return all(least <= n <= (most or n) for n, (least, most) in zip(shape, self.bounds, strict=True))

    def shapes(self) -> str:
        lengths = (str(least) if least == most else f"{least}..{most or ''}" for least, most in self.bounds)
        return some(self.choices, 8) or f"({', '.join(lengths)})"


@dataclass(frozen=True, eq=False)
class Program:
    ios: int
    inputs: dict[str, Input]
    operations: list[MilOperation]
    outputs: tuple[str, ...]
    metadata: dict[str, str] = field(default_factory=dict)
    about: dict[str, str] = field(default_factory=dict)
    """Core ML's own fields for who made it, and on what terms."""
    functions: dict[str, "Program"] = field(default_factory=dict)
    """The model's other functions, which are not run."""

    @property
    def body(self) -> Block:
        return Block(tuple(self.inputs), self.operations, self.outputs)

    def carried(self, *inputs: str) -> set[str]:
        """The variables that depend on these inputs' values, and not only on their shapes."""
        found = set(inputs)
        for operation in self.operations:
            if operation.kind not in ("shape", "fill_like") and not found.isdisjoint(operation.reads()):
                found.update(output.name for output in operation.outputs)
        return found

    def drawn(self) -> set[str]:
        """The variables that depend on random numbers."""

        def draws(operation: MilOperation) -> bool:
            return any(one.kind.startswith("random_") for one in Block((), [operation], ()).walk())

        return self.carried(*(output.name for one in filter(draws, self.operations) for output in one.outputs))


@dataclass(eq=False, repr=False)
class CoreMLCheckpoint(Checkpoint):
    """A program's weights, decompressed and under its own names, and the program."""

    program: Program = field(kw_only=True)
    constants: dict[str, Tensor] = field(kw_only=True)
    """All of them, with the small ones that only set an operator's behaviour."""
    missing: str = field(default="", kw_only=True)
    """The weight file that isn't there, if one isn't."""
