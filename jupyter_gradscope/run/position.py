"""Where a run is in its user's own terms: the loop variables, or a library's counters."""

from __future__ import annotations

import ast
import numbers
import sys
import threading
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from ..source import Site, Span, is_users
from ..source.places import origin_of
from ..source.scopes import attributes_of, frames_from, locals_of
from ..source.syntax import parse

#: The names and values, outermost loop first.
Position = list[tuple[str, int]]

#: The methods in which Keras, Lightning and Transformers run their loops.
_LIBRARY_LOOPS = ("fit", "train")


def describe(position: Position) -> str:
    return ", ".join(f"{name}={value}" for name, value in dict(position).items())


class _Caller(NamedTuple):
    """A frame that may be running a loop, by its distance from the top of the stack."""

    depth: int
    code: CodeType
    instruction: int
    #: Those of the user's loops; None for a library's.
    counters: list[str] | None


class Positions:
    """Reads a stack once a step, so what it learns of each call is kept."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        #: With the code, which keeps its id taken.
        self._counters: dict[tuple[int, int], tuple[CodeType, list[str]]] = {}
        #: As they were at the latest gradient call of each site, outermost first.
        self._callers: dict[Site, list[_Caller]] = {}

    def at(self, site: Site) -> Position:
        # No variable holds this very frame, which would hold itself, and so the user's graph.
        if threading.get_ident() != self._thread:
            found = self._search(sys._current_frames().pop(self._thread, None))
        elif not (found := _find_again(self._callers.get(site, ()))):
            found = self._search(sys._getframe(1))
            self._callers[site] = [caller for caller, _ in found]
        position: Position = []
        for caller, frame in found:
            if caller.counters is None:
                position += _in_library_frame(frame)
            elif caller.counters:
                position += _in_users_frame(frame, caller.counters)
        return position

    def _search(self, start: FrameType | None) -> list[tuple[_Caller, FrameType]]:
        found = []
        for depth, frame in enumerate(frames_from(start)):
            code = frame.f_code
            if code.co_name == "run_code":
                break
            if (is_theirs := is_users(code.co_filename)) or code.co_name in _LIBRARY_LOOPS:
                counters = self._counters_in(frame) if is_theirs else None
                found.append((_Caller(depth, code, frame.f_lasti, counters), frame))
        return found[::-1]

    def _counters_in(self, frame: FrameType) -> list[str]:
        key = id(frame.f_code), frame.f_lasti
        if key not in self._counters:
            span = Span.at(frame.f_code, frame.f_lasti, frame.f_globals)
            origin = origin_of(span)
            names = list(_counters(parse(origin.compiled), span.line)) if origin else []
            self._counters[key] = frame.f_code, names
        return self._counters[key][1]


def _find_again(callers: Sequence[_Caller]) -> list[tuple[_Caller, FrameType]]:
    """Nothing unless all are where they were. It spares a walk through every frame in between."""
    found = []
    for caller in callers:
        try:
            frame = sys._getframe(caller.depth + 2)  # which counts from the caller of `at`
        except ValueError:
            return []
        if frame.f_code is not caller.code or frame.f_lasti != caller.instruction:
            return []
        found.append((caller, frame))
    return found


def _in_users_frame(frame: FrameType, names: list[str]) -> Position:
    shared = frame.f_globals
    # From Python 3.12 a comprehension gives even a module's frame variables of its own.
    has_own = frame.f_code.co_name != "<module>" or frame.f_locals is not shared
    own = locals_of(frame) if has_own else {}
    return _whole([(name, own.get(name, shared.get(name))) for name in names])


def _counters(node: ast.AST, line: int) -> Iterator[str]:
    """The targets of the loops around a line, and what those loops count with `+= 1`."""
    for child in ast.iter_child_nodes(node):
        if not getattr(child, "lineno", 0) <= line <= getattr(child, "end_lineno", line):
            continue
        loops = getattr(child, "generators", [child])
        for loop in (each for each in loops if isinstance(each, ast.For | ast.comprehension)):
            yield from (n.id for n in ast.walk(loop.target) if isinstance(n, ast.Name))
        for statement in child.body if isinstance(child, ast.For | ast.While) else ():
            match statement:
                case ast.AugAssign(ast.Name(name), ast.Add(), ast.Constant(1)):
                    yield name
        yield from _counters(child, line)


def _in_library_frame(frame: FrameType) -> Position:
    own = locals_of(frame)
    trainer = own.get("self")
    if "keras" in str(frame.f_globals.get("__name__")):
        batch = own.get("begin_step", own.get("step"))
        return _whole([("epoch", own.get("epoch")), ("batch", batch)])
    counter = trainer if hasattr(type(trainer), "global_step") else None
    counter = counter or attributes_of(trainer).get("state")
    return _whole([("global_step", getattr(counter, "global_step", None))])


def _whole(pairs: list[tuple[str, object]]) -> Position:
    return [
        (name, int(value))
        for name, value in pairs
        if name != "_" and isinstance(value, numbers.Integral) and not isinstance(value, bool)
    ]
