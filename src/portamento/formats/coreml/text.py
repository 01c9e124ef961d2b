"""Read a compiled model's `model.mil`."""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from lark import Lark, Token, Transformer, UnexpectedInput, v_args

from portamento.errors import PortamentoError, first_line
from portamento.formats.coreml.blobs import Blobs, Packed
from portamento.formats.coreml.program import NARROW_BITS, Block, Input, MilOperation, Program, Variable, numpy_type
from portamento.formats.storage import valid_shape
from portamento.formats.text import read_text
from portamento.tensors import Held, Tensor


@dataclass(frozen=True)
class _Type:
    dtype: str
    shape: tuple[int | None, ...]
    line: int


@cache
def _parser() -> Lark:
    return Lark(Path(__file__).with_name("mil.lark").read_text("utf-8"), parser="lalr")


def _unreadable(path: Path, line: int | None, why: str) -> PortamentoError:
    return PortamentoError(
        f"{path} has a syntax error on line {line}: {why}", "It is damaged or was edited. Copy or compile it again."
    )


def _number(word: str, dtype: str) -> float:
    if dtype == "bool":
        return ("false", "true").index(word)
    if "int" in dtype:
        return int(word)
    return float.fromhex(word) if "x" in word.lower() else float(word)


@v_args(inline=True)
class _Builder(Transformer[Token, Program]):
    def __init__(self, path: Path, blobs: Blobs) -> None:
        super().__init__(visit_tokens=False)
        self._path, self._blobs = path, blobs
        self.line = 1

    def word(self, token: Token) -> str:
        return str(token)

    name = word

    def string(self, token: Token) -> str:
        return str(json.loads(token, strict=False))

    def flat(self, token: Token) -> list[str]:
        return [word.strip() for word in token[1:-1].split(",")] if token[1:-1].strip() else []

    def sequence(self, *items: Any) -> tuple[Any, ...]:
        return items

    variables = operations = sequence

    def names(self, *tokens: Token) -> tuple[str, ...]:
        return tuple(map(str, tokens))

    def type(self, name: Token, *parameters: Any) -> _Type:
        self.line = name.line or self.line
        if name != "tensor":
            return _Type(str(name), (), self.line)
        element, lengths = parameters
        return _Type(element.dtype, tuple(None if length == "?" else int(length) for length in lengths), self.line)

    def literal(self, kind: _Type, data: Any) -> Any:
        if kind.dtype in ("dict", "tuple", "list"):
            return [data]  # a list, so that it can't be taken for an operator's argument
        words = np.array(data, object).reshape(valid_shape(kind.shape))
        if kind.dtype == "string":
            return Held(words.astype(str))
        with np.errstate(over="ignore"):
            values = np.array([_number(word, kind.dtype) for word in words.flat], numpy_type(kind.dtype))
        if kind.dtype in NARROW_BITS:
            return Packed(words.shape, kind.dtype, lambda: values.reshape(words.shape))
        return Held(values.reshape(words.shape))

    def blob(self, kind: _Type, place: dict[str, Tensor]) -> Tensor:
        file, offset = (place[key].read().item() for key in ("path", "offset"))
        return self._blobs.tensor(file, offset, kind.dtype, valid_shape(kind.shape))

    def binding(self, name: Token, value: Any) -> tuple[str, Any]:
        return str(name), value

    def bindings(self, *pairs: tuple[str, Any]) -> dict[str, Any]:
        return dict(pairs)

    def attributes(self, bindings: dict[str, Any] | None = None) -> dict[str, Any]:
        return bindings or {}

    def variable(self, kind: _Type, name: Token) -> Variable:
        return Variable(str(name), kind.dtype, kind.shape)

    def operation(
        self,
        outputs: tuple[Variable, ...],
        kind: Token,
        arguments: dict[str, Any],
        attributes: dict[str, Any],
        *blocks: Block,
    ) -> MilOperation:
        if kind == "const" or kind.startswith("constexpr_"):
            arguments |= {key: value for key, value in attributes.items() if key != "name" and type(value) is not list}
        return MilOperation(str(kind), arguments, outputs, blocks)

    def block(
        self, inputs: tuple[Variable, ...], operations: tuple[MilOperation, ...], outputs: tuple[str, ...]
    ) -> Block:
        return Block(tuple(variable.name for variable in inputs), list(operations), outputs)

    def statement(self, *parts: Any) -> MilOperation:
        return self.operation((), *parts)

    def function(self, name: Token, opset: Token, inputs: tuple[Variable, ...], *rest: Any) -> tuple[str, Program]:
        attributes, operations, outputs = rest
        flexible = dict(attributes.get("FlexibleShapeInformation", [()])[0])
        described = {variable.name: _input(variable, flexible) for variable in inputs}
        return str(name), Program(int(opset.removeprefix("ios")), described, list(operations), outputs)

    def start(self, version: Token, attributes: dict[str, Any], *functions: tuple[str, Program]) -> Program:
        named = dict(functions)
        default = named.pop("main" if "main" in named else functions[0][0])
        return replace(default, functions=named)


def _input(variable: Variable, flexible: dict[str, Any]) -> Input:
    default = dict(flexible.get("DefaultShapes", ())).get(variable.name, [n or 1 for n in variable.shape])
    ranges = dict(flexible.get("RangeDims", ())).get(variable.name, ())
    listed = [dict(entry).get(variable.name) for _, entry in flexible.get("EnumeratedShapes", ())]
    return Input(
        variable,
        tuple(map(int, default)),
        tuple((int(least), int(most) if int(most) >= 0 else None) for least, most in ranges),
        tuple(sorted({tuple(map(int, shape)) for shape in listed if shape})),
    )


def read(path: Path, blobs: Blobs) -> Program:
    text = read_text(path)
    try:
        tree = _parser().parse(text)
    except UnexpectedInput as error:
        ended = getattr(getattr(error, "token", None), "type", "") == "$END"
        found_there = text[error.pos_in_stream or 0 :][:30].partition("\n")[0]
        raise _unreadable(path, error.line, "it ends too soon" if ended else f"unexpected {found_there!r}") from error
    builder = _Builder(path, blobs)
    try:
        return builder.transform(tree)
    except Exception as error:  # lark wraps whatever a rule raises
        cause = getattr(error, "orig_exc", error)
        if isinstance(cause, (PortamentoError, RecursionError, OSError)):
            raise cause from None
        raise _unreadable(path, builder.line, f"a value doesn't fit its type ({first_line(cause)})") from error
