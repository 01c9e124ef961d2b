"""Pickle opcodes by hand: `pickle` can neither name a package that isn't installed nor stream an array."""

import pickle
import struct


def plain(value: object) -> bytes:
    """Text, a number, None, or a tuple or a dict of them."""
    if isinstance(value, tuple):
        return row(*map(plain, value))
    if isinstance(value, str):
        text = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
    return pickle.dumps(value, protocol=2)[2:-1]


def row(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def name(module: str, attribute: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()


def call(module: str, attribute: str, *args: bytes) -> bytes:
    return name(module, attribute) + row(*args) + pickle.REDUCE
