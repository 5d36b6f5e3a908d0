"""Where the user's code is: its line and its module, without a walk up the whole stack."""

from __future__ import annotations

from itertools import islice
from types import CodeType, FrameType
from typing import Any

from ....source import Site, Sites
from ....source.scopes import frames_from

#: A longer way is left to `Sites`, which knows a deep recursion by its innermost frames.
_NEAR = range(32)


class Position:
    """A call's site follows from the frames between it and one whose site is known."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        #: The path of the running module; empty outside any.
        self.scope = ""
        #: The frame that called that module, and its site.
        self.frame: FrameType | None = None
        self.site: Site | None = None
        self._known: dict[tuple[object, ...], Site] = {}
        self._code: list[CodeType] = []  # kept alive because the keys hold their ids

    def site_of(self, caller: FrameType) -> Site:
        if end := self.frame:
            route: list[object] = [self.site]
        else:
            end = self._sites.outermost or self._sites.runner
            route = [end and end.f_lasti]
        frame: Any = caller
        try:
            for _ in _NEAR:
                if frame is end:
                    return self._known[tuple(route)]
                route += id(frame.f_code), frame.f_lasti
                frame = frame.f_back
        except KeyError:
            if end or not self._sites.waiting:
                self._code += (f.f_code for f in islice(frames_from(caller), len(route) // 2))
                return self._known.setdefault(tuple(route), self._sites.of(caller))
        except AttributeError:  # the stack has ended first
            pass
        return self._sites.of(caller)
