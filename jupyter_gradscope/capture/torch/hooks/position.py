"""Where the user's code is: its line and its module, without a walk up the whole stack."""

from __future__ import annotations

from types import FrameType

from ....source import Site, Sites


class Position:
    """Inside a module, a call's site follows from the module's site and the frames in between."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        #: The path of the running module; empty outside any.
        self.scope = ""
        #: The frame that called that module, and its site.
        self.frame: FrameType | None = None
        self.site: Site | None = None

    def site_of(self, caller: FrameType) -> Site:
        return self._sites.near(caller, self.frame, self.site)
