"""Runs a script as `python script.py` would."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from ..source import STAND_IN, is_own
from .arguments import RUN_OPTIONS
from .console import UsageError


class Script:
    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = list(argv)
        self._path = os.path.abspath(argv[0])
        try:
            self._source = Path(self._path).read_bytes()
        except OSError as problem:
            raise UsageError(f"{argv[0]} cannot be read: {problem.strerror}") from None

    def misplaced_options(self) -> list[str]:
        """Options of ours among its arguments, which it does not seem to know."""
        given = (argument.partition("=")[0] for argument in self._argv[1:])
        return [o for o in given if o in RUN_OPTIONS and o.encode() not in self._source]

    def run_code(self) -> None:
        """The script stays `__main__` afterwards, for its threads and its exit handlers."""
        main = ModuleType("__main__")
        vars(main).update(
            __file__=self._path,
            __cached__=None,
            __loader__=SourceFileLoader("__main__", self._path),
            __builtins__=builtins,
            __annotations__={},
        )
        sys.modules["__main__"] = main
        sys.argv[:] = self._argv
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(self._path))
        exec(compile(self._source, self._path, "exec", dont_inherit=True), vars(main))

    def show_failure(self, error: BaseException) -> None:
        error.__traceback__ = _without_own_frames(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)


def _without_own_frames(entry: TracebackType | None) -> TracebackType | None:
    """They are at the top, and also at the bottom where Ctrl-C came during a measurement."""
    kept = []
    while entry is not None:
        code = entry.tb_frame.f_code
        if not is_own(code.co_filename) and code.co_name != STAND_IN:
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return entry
