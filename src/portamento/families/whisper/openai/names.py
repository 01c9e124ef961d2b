"""Between OpenAI's names and the canonical ones. A name that has no counterpart is kept, for `conform` to refuse."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from portamento.recipes.ledger import Plan
from portamento.recipes.recipe import Recipe, load_recipe
from portamento.tensors import Shape, Tensor, ops
from portamento.tensors.dtypes import FLOAT32


@cache
def _recipe() -> Recipe:
    return load_recipe(Path(__file__).with_name("names.yaml"))


def from_openai(tensors: Mapping[str, Tensor]) -> Plan:
    return _recipe().apply(tensors)


def to_openai(canonical: Mapping[str, Tensor]) -> Plan:
    return _recipe().inverse().apply(canonical)


def openai_shapes(canonical: Mapping[str, Shape]) -> dict[str, Shape]:
    """`Config.shapes()` under OpenAI's names."""
    blanks = {name: ops.constant(shape, FLOAT32) for name, shape in canonical.items()}
    return {name: tensor.shape for name, tensor in to_openai(blanks).tensors.items()}
