"""Checks on a tensor's values that only raise or warn. A graph can't ask them, and computes the same without."""

import ast
import dis
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from traceback import FrameSummary, walk_stack
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

_LIBRARIES = {"torch", "numpy", "sympy", *sys.stdlib_module_names}
_TESTS = re.compile("JUMP|TO_BOOL|UNARY_NOT|EXTENDED_ARG")
_REPORTS = re.compile(r"print|(.*\.)?warn|(.*\.)?_?(log|logger|logging)\.(debug|info|warning\w*|error|critical)", re.I)


@lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # a notebook's cell may not be Python
        return ast.Module([], [])


def syntax_of(file: str) -> ast.Module:
    """Empty if the source is not to be had."""
    return _parsed("".join(linecache.getlines(file)))


def _only_reports(body: list[ast.stmt]) -> bool:
    if isinstance(body[-1], ast.Raise):
        return not any(
            isinstance(node, (ast.Return, ast.Break, ast.Continue)) for one in body for node in ast.walk(one)
        )
    calls = [one.value for one in body if isinstance(one, ast.Expr) and isinstance(one.value, ast.Call)]
    return len(calls) == len(body) and all(_REPORTS.fullmatch(ast.unparse(call.func)) for call in calls)


def _terms(test: ast.expr, wanted: bool) -> Iterator[tuple[ast.expr, bool]]:
    """The simple conditions in a test, each with the answer that leads the whole to `wanted`."""
    if isinstance(test, ast.BoolOp):
        for part in test.values:
            yield from _terms(part, wanted)
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _terms(test.operand, not wanted)
    else:
        yield test, wanted


def _checks(node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    if isinstance(node, ast.Assert):
        yield from _terms(node.test, True)
    elif isinstance(node, ast.If) and not node.orelse and _only_reports(node.body):
        yield from _terms(node.test, False)
    for child in ast.iter_child_nodes(node):
        caught = isinstance(node, ast.Try) and node.handlers and child in node.body  # then a raise is a branch
        if not caught and not isinstance(child, ast.expr):
            yield from _checks(child)


def passing_answer(frame: FrameType) -> bool | None:
    """What the condition that `frame` is testing has to be, for the model to go on. None if it is a real branch."""
    code = frame.f_code
    index = frame.f_lasti // 2
    while _TESTS.search(dis.opname[code.co_code[2 * index]]):  # back to the instruction that computed the condition
        index -= 1
    position = next(islice(code.co_positions(), index, None))
    for term, answer in _checks(syntax_of(code.co_filename)):
        if (term.lineno, term.end_lineno, term.col_offset, term.end_col_offset) == position:
            return answer
    return None


def is_the_models(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of the model's own code."""
    name = str(namespace.get("__name__"))
    return name.partition(".")[0] not in _LIBRARIES and not name.startswith("portamento.backends")


def _asker(frame: FrameType) -> FrameSummary | None:
    inside = ((one, line) for one, line in walk_stack(frame) if is_the_models(one.f_globals))
    return next((FrameSummary(one.f_code.co_filename, line, "", lookup_line=False) for one, line in inside), None)


@contextmanager
def checks_on_numbers_passed() -> Iterator[None]:
    """For those that take a number out of the tensor first, as in `assert x.max().item() < 1`."""
    usual = torch.SymBool.__bool__

    def answered(condition: Any) -> bool:
        caller = sys._getframe(1)
        if (
            hasattr(condition.node, "shape_env")
            and not condition.node.has_hint()
            and (answer := passing_answer(caller)) is not None
        ):
            return answer
        guards = getattr(getattr(condition.node, "shape_env", None), "guards", [])
        earlier = len(guards)
        answer = usual(condition)
        for index, guard in enumerate(guards[earlier:], earlier):  # torch takes this function for the one that asked
            guards[index] = guard._replace(sloc=replace(guard.sloc, framework_loc=_asker(caller)))
        return answer

    with patch.object(torch.SymBool, "__bool__", answered):
        yield
