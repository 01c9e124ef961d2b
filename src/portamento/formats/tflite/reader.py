"""The weights, signatures and metadata of a `.tflite` file."""

import hashlib
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from portamento.formats.storage import Span
from portamento.formats.tflite import constants
from portamento.formats.tflite.flatbuffer import Flatbuffer, Table
from portamento.formats.tflite.scopes import Named, Scope, dotted, owners
from portamento.tensors import Checkpoint, Tensor

Place = tuple[int, int]
"""A graph's index in the file, and a tensor's in that graph."""

_DEQUANTIZE = 6
# What each operator's inputs are, by its number: convs, the lookups, fully connected and the batched product.
_WEIGHTED = {code: {1: "weight", 2: "bias"} for code in (3, 4, 9, 132)}
_WEIGHTED |= {code: {1: "weight", 3: "bias"} for code in (67, 141)}
_WEIGHTED |= {7: {1: "weight"}, 36: {0: "weight"}, 126: {0: "weight", 1: "weight"}}
_ELEMENTWISE = {0: "bias", 18: "weight", 54: "weight"}  # add, multiply and PReLU
_FUSING = {*_WEIGHTED, 0, 18, 41, 42, 1, 17}  # also the four of arithmetic, and the pools
_MOST_SHOWN_BYTES = 2**16


@dataclass(eq=False, repr=False)
class TfliteCheckpoint(Checkpoint):
    names: dict[Place, str] = field(default_factory=dict)
    """Of its tensors."""
    scopes: list[list[Scope]] = field(default_factory=list)
    """Of each graph's operators."""
    entries: dict[str, Span] = field(default_factory=dict)
    """The bytes of its metadata, whole."""


def _at(items: list[Any], index: int, what: str) -> Any:
    if not 0 <= index < len(items):
        raise ValueError(f"it refers to {what} {index}, and has {len(items)}")
    return items[index]


def _buffer(file: Flatbuffer, buffer: Table) -> Span:
    """A large model keeps its values past the end of the flatbuffer. An offset of 1 is a placeholder."""
    offset = buffer.number(1, "Q")
    return file.span(offset, buffer.number(2, "Q")) if offset > 1 else buffer.span(0)


class _Graph:
    def __init__(self, graph: Table, buffers: list[Span], codes: list[int]) -> None:
        self.tensors = graph.tables(0)
        self.written = [tensor.text(3) for tensor in self.tensors]
        self.inputs, self.outputs = graph.integers(1), graph.integers(2)
        self.operators = [
            (_at(codes, one.number(0, "I"), "operator"), one.integers(1), one.integers(2)) for one in graph.tables(3)
        ]
        used = [index for _, reads, writes in self.operators for index in (*reads, *writes) if index != -1]
        for index in (*self.inputs, *self.outputs, *used):
            _at(self.tensors, index, "tensor")
        self.spans = [_at(buffers, tensor.number(2, "I"), "buffer") for tensor in self.tensors]
        self._stands_for = {index: index for index, span in enumerate(self.spans) if span.nbytes}
        self._scales: set[int] = set()
        for code, reads, writes in self.operators:
            if code == _DEQUANTIZE and reads[0] in self._stands_for:
                self._stands_for[writes[0]] = reads[0]
        self.scopes = owners([self._named(*operator) for operator in self.operators])

    def _named(self, code: int, reads: list[int], writes: list[int]) -> Named:
        stored = [self._stands_for[index] for index in reads if index in self._stands_for]
        # Equal scalars and shapes are stored once, under the name of any layer that has them.
        own = [self.written[index] for index in stored if self._is_weight(index)]
        output = self.written[writes[0]] if writes else ""
        return Named(output, own, weighted=code in _WEIGHTED and bool(own), fusing=code in _FUSING)

    def _is_weight(self, index: int) -> bool:
        tensor = self.tensors[index]
        quantisation = tensor.table(4)
        on_a_grid = quantisation and (quantisation.span(2, 4).nbytes or quantisation.table(5))
        real = on_a_grid or "float" in constants.TYPES.get(tensor.number(1, "b"), "")
        return bool(real) and max(tensor.integers(0), default=1) > 1

    def _roles(self) -> dict[int, str]:
        """A converter's names for constants are mostly numbers, so each is named for the first use of it."""
        found: dict[int, str] = {}
        for (code, reads, _), scope in zip(self.operators, self.scopes, strict=True):
            layer = dotted(tuple(level for level in scope if not level.operation))
            for position, read in enumerate(reads):
                if code == _DEQUANTIZE or (index := self._stands_for.get(read)) is None:
                    continue
                role = _WEIGHTED.get(code, {}).get(position) or _ELEMENTWISE.get(code)
                role = role if role and self._is_weight(index) else "constant"
                found.setdefault(index, f"{layer}.{role}" if layer else role)
        return found

    def _scale(self, index: int) -> Tensor:
        self._scales.add(index)
        return constants.stored(_at(self.written, index, "tensor"), self.tensors[index], self.spans[index])

    def constants(self) -> Iterator[tuple[int, str, Tensor | None]]:
        """Each one's index and name. A tensor of texts is None."""
        roles, found = self._roles(), {}
        for index, (tensor, span, name) in enumerate(zip(self.tensors, self.spans, self.written, strict=True)):
            if tensor.number(10, "I"):
                raise constants.unreadable(span, name, "is kept in another file")
            if span.nbytes:
                is_text = constants.TYPES.get(tensor.number(1, "b")) == "string"
                found[index] = None if is_text else constants.real(name, tensor, span, self._scale)
        for index in dict.fromkeys([*roles, *found]):
            if index in roles or index not in self._scales:
                yield index, roles.get(index) or self.written[index] or "constant", found[index]

    def declared(self, index: int) -> str:
        tensor = _at(self.tensors, index, "tensor")
        lengths = ("any" if length < 0 else str(length) for length in tensor.integers(7) or tensor.integers(0))
        return f"{constants.TYPES.get(tensor.number(1, 'b'), 'unknown')}[{', '.join(lengths)}]"


def _signatures(model: Table, graphs: list[_Graph]) -> dict[str, Any]:
    found = {}
    for signature in model.tables(7):
        graph = _at(graphs, signature.number(4, "I"), "graph")
        found[signature.text(2)] = {
            side: {one.text(0): graph.declared(one.number(1, "I")) for one in signature.tables(number)}
            for number, side in enumerate(("inputs", "outputs"))
        }
    if found:
        return {"signatures": found}
    sides = {"inputs": graphs[0].inputs, "outputs": graphs[0].outputs}
    return {side: {graphs[0].written[one]: graphs[0].declared(one) for one in ends} for side, ends in sides.items()}


def _as_text(span: Span) -> str:
    """Bytes that are no text are known by their digest, so that `diff` can tell two apart."""
    data = span.read()
    text = data.rstrip(b"\0").decode(errors="replace")
    if len(data) <= _MOST_SHOWN_BYTES and "\ufffd" not in text and "".join(text.split()).isprintable():
        return text
    return f"{len(data):,} bytes with SHA-256 {hashlib.sha256(data).hexdigest()[:16]}"


def _attached(path: Path) -> dict[str, str]:
    """Labels and vocabularies come as a zip archive on the end of the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            files = archive.infolist()
    except zipfile.BadZipFile:
        return {}
    return {f"attached file {one.filename}": f"{one.file_size:,} bytes with CRC {one.CRC:08x}" for one in files}


def read(path: Path) -> TfliteCheckpoint:
    with path.open("rb") as opened:
        file = Flatbuffer(opened, path)
        model = file.table(0)
        buffers = [_buffer(file, buffer) for buffer in model.tables(4)] or [file.span(0, 0)]
        # An operator's number was once a byte, and old files have only that field.
        codes = [max(code.number(0, "b"), code.number(3, "i")) for code in model.tables(1)]
        graphs = [_Graph(graph, buffers, codes) for graph in model.tables(2)]
        if not graphs:
            raise ValueError("it has no graph")
        found = TfliteCheckpoint({}, "tflite", path, scopes=[graph.scopes for graph in graphs])
        uses: Counter[str] = Counter()
        for number, graph in enumerate(graphs):
            for index, wanted, tensor in graph.constants():
                name = wanted
                while name in found.tensors:
                    uses[wanted] += 1
                    name = f"{wanted}_{uses[wanted]}"
                if tensor is None:
                    found.settings.setdefault("tensors of text", []).append(graph.written[index])
                else:
                    found.tensors[name], found.names[number, index] = tensor, name
        found.entries = {one.text(0): _at(buffers, one.number(1, "I"), "buffer") for one in model.tables(6)}
        found.metadata = {name: _as_text(span) for name, span in found.entries.items()}
        found.metadata |= _attached(path)
        if description := model.text(3):
            found.metadata.setdefault("description", description)
        found.settings |= {"schema_version": model.number(0, "I")} | _signatures(model, graphs) | found.metadata
        return found
