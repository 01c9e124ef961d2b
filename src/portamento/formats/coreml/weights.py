"""Find every weight of a program: in its loops and branches, and in its other functions too."""

from collections.abc import Iterator, Mapping

from portamento.formats.coreml.constants import constants_in
from portamento.formats.coreml.program import Block, Program
from portamento.tensors import Tensor, Tensors
from portamento.tensors.dtypes import is_float


def weights_of(program: Program, constants: Mapping[str, Tensor]) -> Tensors:
    """The float arrays that are computed with. `constants` are those of the program's own operations."""
    weights: Tensors = {}
    for scope, name, tensor in _used(program.body, constants, constants, ""):
        if is_float(tensor.dtype) and tensor.shape:
            # Two branches may each use a name; only then is the scope spelled out.
            weights[scope + name if name in weights else name] = tensor
    for function, other in program.functions.items():
        found = weights_of(other, constants_in(other.operations))
        weights |= {f"{function}/{name}": tensor for name, tensor in found.items()}
    return weights


def _used(
    block: Block, own: Mapping[str, Tensor], visible: Mapping[str, Tensor], scope: str
) -> Iterator[tuple[str, str, Tensor]]:
    """The scope, name and values of each constant that is read. `visible` has those of outer blocks too."""
    steps = [operation for operation in block.operations if not operation.is_constant]
    read = {name for operation in steps for name in operation.reads()} | set(block.outputs)
    yield from ((scope, name, tensor) for name, tensor in own.items() if name in read)
    for operation in steps:
        for key, given in operation.arguments.items():
            if isinstance(given, Tensor):
                yield scope, f"{operation.name}.{key}", given
            elif isinstance(given, tuple):
                written = ((index, item) for index, item in enumerate(given) if isinstance(item, Tensor))
                yield from ((scope, f"{operation.name}.{key}.{index}", item) for index, item in written)
        for index, inner in enumerate(operation.blocks):
            made = constants_in(inner.operations, visible)
            yield from _used(inner, made, {**visible, **made}, f"{scope}{operation.name}.{index}.")
