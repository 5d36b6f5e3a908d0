"""Which hooks are in place. A framework, or a part of one, that cannot attach fails alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

#: Installs hooks, and registers their removal with the stack that it is given.
Install = Callable[[ExitStack], object]
#: As a part's name: all of a framework.
WHOLE = ""


class Gap(NamedTuple):
    framework: str
    #: What is not followed, as a plural noun; or `WHOLE`.
    part: str


class Coverage:
    def __init__(self) -> None:
        #: What is switched off, and why.
        self.gaps: dict[Gap, Exception] = {}
        #: Whether gradients were computed where no hook reaches, as in another thread.
        self.has_missed_gradients = False

    def switch_off(self, framework: str, parts: Mapping[str, Exception]) -> None:
        self.gaps |= {Gap(framework, part): reason for part, reason in parts.items()}

    def has(self, framework: str, part: str) -> bool:
        return (framework, part) not in self.gaps

    def attach(self, framework: str, part: str, install: Install, undo: ExitStack) -> None:
        """Install a part unless it is switched off. One that fails leaves nothing behind."""
        if not self.has(framework, part):
            return
        # It lasts as long as `undo`: a part adds to it later, as further modules are imported.
        own = undo.enter_context(ExitStack())
        try:
            install(own)
        except Exception as fault:
            own.close()
            self.switch_off(framework, {part: fault})
