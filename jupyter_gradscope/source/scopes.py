"""The variables that the user's running code can see."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from itertools import repeat
from types import FrameType, ModuleType
from typing import Any

from .ownership import is_users
from .sites import STAND_IN


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, outward."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_variables(frame: FrameType | None) -> list[tuple[str, Any]]:
    """Public names with their objects, from the innermost of the user's frames outward."""
    found: list[tuple[str, Any]] = []
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            found += [*locals_of(frame).items(), *frame.f_globals.items()]
        frame = frame.f_back
    return [(name, thing) for name, thing in found if not name.startswith("_") and name != "self"]


def local_name_of(thing: object, frame: FrameType | None) -> str | None:
    """The variable of the user's innermost function that holds `thing`. It is quick to find."""
    while frame and (frame.f_code.co_name == STAND_IN or not is_users(frame.f_code.co_filename)):
        frame = frame.f_back
    if frame is None or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return None
    found = (name for name, held in locals_of(frame).items() if held is thing)
    return next((name for name in found if not name.startswith("_") and name != "self"), None)


def attributes_of(thing: object) -> dict[str, Any]:
    """An instance's own attributes, found without running any of its code."""
    try:
        own = object.__getattribute__(thing, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return own if type(own) is dict and not issubclass(type(thing), ModuleType) else {}


def locals_of(frame: FrameType) -> dict[str, Any]:
    scope, code = frame.f_locals, frame.f_code
    own = dict(scope)
    # Before Python 3.13, reading a function's locals leaves a copy in its frame, which would keep
    # a whole graph alive. It is emptied unless a debugger or the user's `locals()` holds it too.
    is_copy = type(scope) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(scope) <= 3 and sys.gettrace() is None:
        list(map(scope.pop, code.co_varnames + code.co_cellvars, repeat(None)))
    return own
