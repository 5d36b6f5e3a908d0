"""Replacing a framework's attributes for the length of a check."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from typing import Any

from ...source import STAND_IN, is_own
from .recorder import Recorder

#: Runs around a call, whose result its `yield` gives.
Around = Generator[None, Any, None]


def patch(undo: ExitStack, owner: object, name: str, replacement: object) -> None:
    """Set an attribute of a class or module until `undo` closes."""
    getattr(owner, name)  # a private API that has gone must fail here, not pass unnoticed
    own: dict[str, Any] = vars(owner)
    if name in own:
        undo.callback(setattr, owner, name, own[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, replacement)


def surround(
    undo: ExitStack,
    recorder: Recorder,
    owner: object,
    name: str,
    around: Callable[..., Around],
) -> None:
    """Run a generator around each call that the user's thread makes to a function.

    The call happens at its `yield`. If the call raises, only its `finally` clauses run.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        ours = None
        if recorder.live and recorder.in_users_thread:
            with recorder.guard:
                ours = around(*args, **kwargs)
                next(ours)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if ours is not None:
                ours.close()
            hide_own_frames(error)
            raise
        if ours is not None:
            with recorder.guard, suppress(StopIteration):
                ours.send(result)
        return result

    patch(undo, owner, name, surrounded)


def hide_own_frames(error: BaseException) -> None:
    """Take our frames off the top of a traceback; a bare `raise` does not put them back."""
    entry = error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        if not is_own(code.co_filename) and code.co_name != STAND_IN:
            break
        entry = entry.tb_next
    error.__traceback__ = entry
