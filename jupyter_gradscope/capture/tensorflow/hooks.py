"""Standing in for TensorFlow's functions without being noticed."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..core.patches import hide_own_frames, patch
from ..core.recorder import Recorder

Hook = Callable[..., Any]


class _Depth(threading.local):
    depth = 0


class Muting:
    """Inside `with`, this thread's ops are not the user's and no hook looks at them."""

    def __init__(self) -> None:
        self.thread = _Depth()

    def __bool__(self) -> bool:
        return self.thread.depth > 0

    def __enter__(self) -> None:
        self.thread.depth += 1

    def __exit__(self, *_: object) -> None:
        self.thread.depth -= 1


muted = Muting()


class _Aside:
    def __init__(self, recorder: Recorder) -> None:
        self._thread, self._guard = muted.thread, recorder.guard

    def __enter__(self) -> None:
        self._thread.depth += 1

    def __exit__(self, kind: object, fault: BaseException | None, entry: object) -> bool:
        self._thread.depth -= 1
        return kind is not None and self._guard.__exit__(kind, fault, entry)


class Hooks:
    def __init__(self, recorder: Recorder, undo: ExitStack) -> None:
        self.recorder = recorder
        self.undo = undo
        #: Our own work runs in `with aside:`, muted, and its faults never reach the user.
        self.aside = _Aside(recorder)
        #: The replica's thread that runs while the user's own waits for it.
        self.deputy: int | None = None
        self._attached = True
        undo.callback(setattr, self, "_attached", False)
        # A Ctrl-C that lands in `__exit__` must not leave later checks muted.
        undo.callback(setattr, muted.thread, "depth", muted.thread.depth)

    @property
    def active(self) -> bool:
        recorder = self.recorder
        if muted.thread.depth or not (self._attached and recorder.live):
            return False
        return recorder.in_users_thread or threading.get_ident() == self.deputy

    def replace(
        self, target: tuple[object, str], hook: Hook, elsewhere: Callable[[], None] | None = None
    ) -> None:
        """Send calls in the user's thread to `hook(original, *args, **kwargs)`.

        `elsewhere` is told of calls in other threads.
        """
        owner, name = target
        patch(self.undo, owner, name, self.wrap(getattr(owner, name), hook, elsewhere))

    def wrap(
        self, original: Callable[..., Any], hook: Hook, elsewhere: Callable[[], None] | None = None
    ) -> Callable[..., Any]:
        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            try:
                if self.active:
                    try:
                        return hook(original, *args, **kwargs)
                    except TypeError as error:
                        if error.__traceback__ and error.__traceback__.tb_next:
                            raise
                    # The hook does not take these arguments, which TensorFlow may well do.
                    self.recorder.add_blind_spot(f"A call of {original.__name__} was not followed.")
                    return original(*args, **kwargs)
                if elsewhere and not muted and self.recorder.live:
                    elsewhere()
                return original(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise

        stand_in.autograph_info__ = None  # type: ignore[attr-defined]  # never convert it
        return stand_in
