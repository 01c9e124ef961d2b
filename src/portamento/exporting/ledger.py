"""What became of each of the source's tensors in an exported graph."""

import re
from collections.abc import Mapping, Sequence

from portamento.recipes.ledger import Entry

_UNUSED = "not read at inference"
_FOLDED = "folded into one weight"
# As torch's parametrisations name the parts of a weight, and as its older weight norm and spectral norm do.
_PARTS = (re.compile(r"(.*?)parametrizations\.(\w+)\.[\w.]+"), re.compile(r"(.*?)(\w+)_(?:g|v|u|orig)"))


def as_exported(ledger: Sequence[Entry], read: Mapping[str, bool]) -> list[Entry]:
    """`read` says of each tensor of the module that was exported whether it was read."""
    entries = []
    folded: dict[str, list[str]] = {}
    for entry in ledger:
        name = entry.targets[0] if len(entry.targets) == 1 else ""
        weight = name if name in read else _weight_of(name, read)
        if weight and not read[weight]:
            entries += [Entry("dropped", (source,), (), _UNUSED) for source in entry.sources]
        elif weight and weight != name:
            folded.setdefault(weight, []).extend(entry.sources)
        else:
            entries.append(entry)
    return entries + [Entry("changed", tuple(parts), (weight,), _FOLDED) for weight, parts in folded.items()]


def _weight_of(part: str, read: Mapping[str, bool]) -> str:
    matches = filter(None, (pattern.fullmatch(part) for pattern in _PARTS))
    return next((match[1] + match[2] for match in matches if match[1] + match[2] in read), "")
