"""A file has a loop's test and body as graphs of their own. The converter leaves them in place, and then fails."""

from typing import Any

from litert_converter.mlir import ir
from litert_converter.mlir.dialects import func

_CONSTANTS = ("arith.constant", "tfl.pseudo_const", "tfl.no_value")


def _read_from_outside(block: Any) -> list[Any]:
    own = {*block.arguments, *(result for operation in block for result in operation.results)}
    return list(dict.fromkeys(value for operation in block for value in operation.operands if value not in own))


def _is_constant(value: Any) -> bool:
    return not isinstance(value.owner, ir.Block) and value.owner.operation.name in _CONSTANTS


def _as_function(block: Any, name: str, borrowed: list[Any], returned: list[Any]) -> Any:
    """It takes the `borrowed` values after the block's own, and returns those in `returned` after its own."""
    *steps, last = block
    takes, gives = [*block.arguments, *borrowed], [*last.operands, *returned]
    kind = ir.FunctionType.get([one.type for one in takes], [one.type for one in gives])
    function = func.FuncOp(name, kind, visibility="private")
    entry = function.add_entry_block()
    copies = dict(zip(takes, entry.arguments, strict=True))
    constants = [value.owner for value in _read_from_outside(block) if _is_constant(value)]
    with ir.InsertionPoint(entry):
        for operation in (*constants, *steps):
            twin = operation.operation.clone()
            for position, value in enumerate(operation.operands):
                twin.operands[position] = copies[value]
            copies.update(zip(operation.results, twin.results, strict=True))
        func.ReturnOp([copies[value] for value in gives])
    return function


def _outline(loop: Any, name: str, module: Any) -> None:
    test, body = (region.blocks[0] for region in loop.regions)
    outside = dict.fromkeys((*_read_from_outside(test), *_read_from_outside(body)))
    borrowed = [value for value in outside if not _is_constant(value)]
    with ir.InsertionPoint(module.operation.regions[0].blocks[0]):
        functions = _as_function(test, f"{name}_test", borrowed, []), _as_function(body, name, borrowed, borrowed)
    carried = [*loop.operands, *borrowed]
    types = [value.type for value in carried]
    attributes = {"is_stateless": loop.attributes["is_stateless"]}
    calling = ir.Operation.create("tfl.while", types, carried, attributes, regions=2, ip=ir.InsertionPoint(loop))
    for region, function in zip(calling.regions, functions, strict=True):
        block = region.blocks.append(*types)
        with ir.InsertionPoint(block):
            ir.Operation.create("tfl.yield", operands=list(func.CallOp(function, list(block.arguments)).results))
    for old, new in zip(loop.results, calling.results, strict=False):
        old.replace_all_uses_with(new)
    loop.erase()


def outline_loops(module: Any) -> None:
    loops = []

    def visit(operation: Any) -> Any:
        if operation.name == "tfl.while":
            loops.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for number, loop in enumerate(loops):
        with module.context, loop.location:
            _outline(loop, f"loop_{number}", module)
