"""Read a pickle as inert records: nothing that it names is imported, built or called.

The standard unpickler's stack machine is kept, and every opcode that would call something is replaced by one
that only writes down what was asked. Large byte strings stay in the file.
"""

import pickle
import struct
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar, NoReturn

from portamento.formats import limits
from portamento.formats.storage import Span

_LAZY_BYTES = 4096
_KEY_PARTS = 1000
_STANDARD: dict[int, Any] = pickle._Unpickler.dispatch


class Record:
    """A name in a pickle (`args` is None), or a call of it, with whatever was then put into the result."""

    __slots__ = ("args", "entries", "items", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.entries: dict[Any, Any] = {}
        self.items: list[Any] = []

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, items: Iterable[Any]) -> None:
        self.items.extend(items)

    def append(self, item: Any) -> None:
        self.items.append(item)


def _call(callee: Any, args: Iterable[Any]) -> Record:
    return Record(callee.name, tuple(args))


class _Reader(pickle._Unpickler):
    stack: list[Any]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: IO[bytes], span: Span, persistent: Callable[[Any], Any] | None) -> None:
        super().__init__(file, encoding="latin1")
        self._file, self._span, self._persistent = file, span, persistent

    def load(self) -> Any:
        """The standard loop, with a limit on its steps and without its framing, which costs a third of the time."""
        vars(self).update(metastack=[], stack=[], proto=0, read=self._read, readline=self._file.readline)
        vars(self)["append"] = self.stack.append
        read, dispatch = self._file.read, self.dispatch
        for _ in range(limits.PICKLE_STEPS):
            opcode = read(1)
            if not opcode:
                raise EOFError
            if opcode == pickle.STOP:
                return self.stack.pop()
            dispatch[opcode[0]](self)
        raise limits.exceeded(self._span.path, "steps in a pickle", limits.PICKLE_STEPS)

    def _read(self, count: int) -> bytes:
        if count > self._span.nbytes or len(data := self._file.read(count)) < count:
            raise EOFError
        return data

    def _length(self, layout: str) -> int:
        return int(struct.unpack(layout, self._read(struct.calcsize(layout)))[0])

    def _check_keys(self, keys: list[Any]) -> None:
        """Hashing a tuple of shared or nested tuples can take for ever, or overflow the C stack."""
        for key in keys:
            pending, parts = [key], 0
            while pending:
                if isinstance(part := pending.pop(), (tuple, frozenset)):
                    parts += len(part)
                    limits.check(self._span.path, "nesting in a key", parts, _KEY_PARTS)
                    pending.extend(part)

    def find_class(self, module: str, name: str) -> Record:
        return Record(f"{module}.{name}")

    def persistent_load(self, key: Any) -> Any:
        return self._persistent(key) if self._persistent else Record("persistent", (key,))

    def get_extension(self, code: int) -> NoReturn:
        raise pickle.UnpicklingError("it uses the extension registry")

    def _instantiate(self, callee: Any, args: list[Any]) -> None:
        self.stack.append(_call(callee, args))

    def call(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = _call(self.stack[-1], args)

    def call_with_keywords(self) -> None:
        keywords = self.stack.pop()
        self.call()
        self.stack[-1].state = keywords

    def build(self) -> None:
        state = self.stack.pop()
        self.stack[-1].state = state

    def frame(self) -> None:
        self._length("<Q")  # Frames only group reads; without them the file's position stays true.

    def binary(self, layout: str) -> None:
        nbytes = self._length(layout)
        if nbytes < _LAZY_BYTES:
            self.stack.append(self._read(nbytes))
            return
        start = self._file.tell()
        if start + nbytes > self._span.offset + self._span.nbytes:
            raise EOFError
        in_place = type(self._span) is Span and not self._span.inner
        self.stack.append(Span(self._span.path, start, nbytes) if in_place else self._read(nbytes))
        self._file.seek(start + nbytes)

    def hashing(self, opcode: bytes, keys: slice) -> None:
        self._check_keys(self.stack[keys])
        _STANDARD[opcode[0]](self)

    dispatch: ClassVar[Any] = _STANDARD | {
        opcode[0]: action
        for opcode, action in {
            pickle.REDUCE: call,
            pickle.NEWOBJ: call,
            pickle.NEWOBJ_EX: call_with_keywords,
            pickle.BUILD: build,
            pickle.FRAME: frame,
            pickle.BINBYTES: lambda self: self.binary("<I"),
            pickle.BINBYTES8: lambda self: self.binary("<Q"),
            pickle.BYTEARRAY8: lambda self: self.binary("<Q"),
            pickle.SETITEM: lambda self: self.hashing(pickle.SETITEM, slice(-2, -1)),
            pickle.SETITEMS: lambda self: self.hashing(pickle.SETITEMS, slice(0, None, 2)),
            pickle.DICT: lambda self: self.hashing(pickle.DICT, slice(0, None, 2)),
            pickle.ADDITEMS: lambda self: self.hashing(pickle.ADDITEMS, slice(None)),
            pickle.FROZENSET: lambda self: self.hashing(pickle.FROZENSET, slice(None)),
        }.items()
    }


def load(file: IO[bytes], span: Span, persistent: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle in `file`, which is open on `span`. `persistent` resolves torch's storage keys."""
    return _Reader(file, span, persistent).load()
