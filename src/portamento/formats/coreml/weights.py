"""Find every weight of a program: in its loops and branches, and in its other functions too."""

from collections.abc import Iterator, Mapping

from portamento.formats.coreml.constants import constants_of
from portamento.formats.coreml.program import Program
from portamento.tensors import Tensor, Tensors
from portamento.tensors.dtypes import is_float


def weights_of(program: Program, constants: Mapping[str, Tensor]) -> Tensors:
    """The float arrays that are computed with. The program has been `hoisted`, and `constants` are its own."""
    weights: Tensors = {}
    for name, tensor in _used(program, constants):
        if is_float(tensor.dtype) and tensor.shape:
            # Two branches may each have an operation of one name.
            weights[f"{name}.{len(weights)}" if name in weights else name] = tensor
    for function, other in program.functions.items():
        found = weights_of(other, constants_of(other))
        weights |= {f"{function}/{name}": tensor for name, tensor in found.items()}
    return weights


def _used(program: Program, constants: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each constant that is read, and then each value that is written in an argument's place."""
    read = {name for one in program.operations if not one.is_constant for name in one.reads()} | set(program.outputs)
    yield from ((name, tensor) for name, tensor in constants.items() if name in read)
    for operation in (one for one in program.body.walk() if not one.is_constant):
        for key, given in operation.arguments.items():
            if isinstance(given, Tensor):
                yield f"{operation.name}.{key}", given
            elif isinstance(given, tuple):
                written = ((index, item) for index, item in enumerate(given) if isinstance(item, Tensor))
                yield from ((f"{operation.name}.{key}.{index}", item) for index, item in written)
