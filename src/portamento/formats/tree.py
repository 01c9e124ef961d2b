"""Part a file's nested data into named tensors and plain settings."""

from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.formats import limits
from portamento.formats.storage import Span
from portamento.tensors import Checkpoint, Tensor, Tensors

_TAKEN = object()


def flatten(tree: Any, format: str, path: Path) -> Checkpoint:
    tensors: Tensors = {}
    limits.check_tree(path, tree)

    def walk(value: Any, name: str) -> Any:
        """What is left of `value` once its tensors are taken out."""
        if isinstance(value, Tensor):
            if name in tensors:
                raise PortamentoError(
                    f"{path} has two tensors that would both be named {name}",
                    "One key has a dot where the other is nested. Rename one and save the file again.",
                )
            tensors[name or "tensor"] = value
            return _TAKEN
        if isinstance(value, (bytes, Span)):
            return f"<{len(value) if isinstance(value, bytes) else value.nbytes} bytes>"
        if not isinstance(value, (dict, list)):
            return value if value is None or isinstance(value, (bool, int, float, str)) else str(type(value))
        children = value.items() if isinstance(value, dict) else enumerate(value)
        rest = {str(key): walk(child, f"{name}.{key}" if name else str(key)) for key, child in children}
        rest = {key: child for key, child in rest.items() if child is not _TAKEN}
        if value and not rest:
            return _TAKEN
        return rest if isinstance(value, dict) else list(rest.values())

    rest = walk(tree, "")
    if isinstance(rest, list):  # such as a pair of a state dict and its config
        rest = {str(index): item for index, item in enumerate(rest)}
    top = tree.items() if isinstance(tree, dict) else ()
    groups = frozenset(str(key) for key, value in top if isinstance(value, (dict, list)))
    return Checkpoint(tensors, format, path, rest if isinstance(rest, dict) else {}, groups)
