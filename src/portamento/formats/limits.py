"""Limits on what a file may ask of us. Each is far above any real checkpoint."""

from portamento.errors import PortamentoError

HEADER_BYTES = 100 * 2**20
TEXT_BYTES = 64 * 2**20
NESTING = 100
TENSORS = 500_000
RANK = 32
VALUES = 3_000_000
"""Values of every kind in a file's structure, counting a shared one each time that it is used."""
PICKLE_STEPS = 20_000_000
EXPANSION = 1100
"""Bytes of tensor for each byte of file. Deflate can't pass 1,032, even on zeros."""
FREE_EXPANSION_BYTES = 2**30


def exceeded(path: object, what: str, limit: int) -> PortamentoError:
    return PortamentoError(
        f"{path} goes past the limit on {what} ({limit:,})",
        "No real checkpoint comes near it, so the file is probably damaged or not a checkpoint.",
    )


def check(path: object, what: str, found: int, limit: int) -> None:
    if found > limit:
        raise exceeded(path, what, limit)


def check_tree(path: object, tree: object) -> None:
    """Pickles and YAML can use one container many times, so that a few bytes stand for billions of values."""
    known: dict[int, tuple[int, int]] = {}

    def measure(value: object, depth: int) -> tuple[int, int]:
        """The values in it, and its own depth."""
        if not isinstance(value, (dict, list)):
            return 1, 0
        check(path, "nesting", depth, NESTING)
        if id(value) not in known:
            below = [measure(child, depth + 1) for child in (value.values() if isinstance(value, dict) else value)]
            known[id(value)] = 1 + sum(count for count, _ in below), 1 + max((deep for _, deep in below), default=0)
            check(path, "the number of values", known[id(value)][0], VALUES)
        return known[id(value)]

    check(path, "nesting", measure(tree, 0)[1], NESTING)
