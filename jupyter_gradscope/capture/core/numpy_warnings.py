"""Notes where NumPy warned of NaN or inf, which is all that shows of a data set's own code."""

from __future__ import annotations

import contextlib
import re
import sys
import warnings
from contextlib import ExitStack
from types import FrameType
from typing import Any

from ...source import Site, is_users
from ...source.scopes import frames_from, locals_of
from ...trace import Moment, Value
from ...trace.pipelines import Spoiler
from .patches import patch
from .recorder import Recorder

_FLOATING_POINT = re.compile(r"(invalid value|divide by zero|overflow) encountered in (.+)")


def attach(recorder: Recorder, undo: ExitStack) -> None:
    #: The latest warning of NaN, under True, and of inf.
    latest: dict[bool, tuple[Moment, Spoiler]] = {}
    show = warnings.showwarning

    def note_and_show(message: Any, *rest: Any, **named: Any) -> None:
        with contextlib.suppress(Exception):
            if found := _FLOATING_POINT.fullmatch(str(message)):
                site = recorder.sites.of(_warning_frame())
                spoiler = Spoiler(site, found[2], _sample_index(), warning=found[0])
                latest[found[1] == "invalid value"] = recorder.trace.now, spoiler
        show(message, *rest, **named)

    def search(value: Value, reader: Site) -> Spoiler | None:
        moment, spoiler = latest.get(value.has_nan, (None, None))
        if spoiler is None or not spoiler.site.stack:
            return None
        return spoiler._replace(certain=moment == recorder.trace.latest.moment)

    patch(undo, warnings, "showwarning", note_and_show)
    with warnings.catch_warnings():
        pass  # makes Python forget that it has shown the warning, in the run before the check
    recorder.trace.pipelines.append(search)


def _warning_frame() -> FrameType | None:
    frames = frames_from(sys._getframe(2))
    return next((f for f in frames if "warnings" not in f.f_globals.get("__name__", "")), None)


def _sample_index() -> int | None:
    """What the innermost data set of the user's is being asked for."""
    for frame in frames_from(sys._getframe()):
        code = frame.f_code
        if code.co_name == "__getitem__" and is_users(code.co_filename):
            own = locals_of(frame)
            # Keras's are indexed by batch.
            bases = {base.__name__ for base in type(own.get(code.co_varnames[0])).__mro__}
            index = own.get(code.co_varnames[1])
            return index if isinstance(index, int) and "PyDataset" not in bases else None
    return None
