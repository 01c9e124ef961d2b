"""What a weight's name says about it, in any framework's spelling."""

import re
from collections import defaultdict
from collections.abc import Iterable

_ADDED = re.compile(r"(_(to_fp16|cast_fp16|quantized|palettized|sparsified))+$")
_WRAPPING = re.compile(r"^(params|batch_stats)[./]|[./]value$")  # Flax's collections and variables


def plain_name(name: str) -> str:
    """Without what coremltools does to a name."""
    return _ADDED.sub("", name).replace(".", "_")


def words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", plain_name(name)))


class LooseNames:
    """Names that are the same but for their separators and a wrapper's prefix."""

    def __init__(self, names: Iterable[str]) -> None:
        self._whole: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._endings: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in names:
            parts = words(name)
            self._whole[parts].append(name)
            for start in range(1, len(parts)):
                self._endings[parts[start:]].append(name)

    def of(self, name: str) -> list[str]:
        """The closest first."""
        parts = words(name)
        found = [one for start in range(len(parts)) for one in self._whole.get(parts[start:], ())]
        longer = self._endings.get(parts, [])
        # An ending that many share, such as `bias`, names none of them.
        return found + longer if len(longer) == 1 else found


def layer_and_role(name: str) -> tuple[tuple[str, ...], str]:
    """`bn.running_var` and `batch_stats/bn/var` are both the `var` of the layer `bn`."""
    parts = words(_WRAPPING.sub("", name))
    layer = parts[:-2] if parts[-2:-1] in (("running",), ("moving",)) else parts[:-1]
    return layer, "".join(parts[-1:])
