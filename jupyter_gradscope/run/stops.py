"""The stops of one check. The user's code may catch each and train on."""

from __future__ import annotations

from collections.abc import Sequence

from ..capture.core.protocols import Rescue
from ..diagnose import Diagnosis, Mechanism
from ..report.stop import Point, Stop
from ..source import Site
from ..trace import Trace
from .position import Position, Positions, describe

#: A snapshot is trusted some steps after it is taken, and only then known by its step.
_RECENT_STEPS = 32


class StopLog:
    def __init__(self) -> None:
        self.latest: Stop | None = None
        self._positions = Positions()
        #: Where the user's loop was at each step's first gradient call, and at the latest call.
        self._starts: dict[int, Position] = {}
        self._now: tuple[int, Position] = -1, []
        self._skipped: list[tuple[Diagnosis, Point]] = []
        #: The first stop of each cause, which is the one that its finding tells of.
        self._firsts: dict[Diagnosis, Stop] = {}
        self._went_on = False

    def note_gradient(self, step: int, site: Site | None, kept_step: int | None) -> None:
        """`site` is None where the user's loop may have gone beyond this step."""
        if self.latest and self.latest.is_intact and not self._went_on:
            self._skipped.append((self.latest.cause, self.latest.point))
            self._went_on = True
        self._now = step, self._positions.at(site) if site else []
        self._starts.setdefault(*self._now)
        if len(self._starts) > 2 * _RECENT_STEPS:
            starts = self._starts.items()
            self._starts = {n: at for n, at in starts if n == kept_step or n > step - _RECENT_STEPS}

    def start_of(self, step: int) -> Point:
        return Point(step, describe(self._starts.get(step, [])))

    def add(self, cause: Diagnosis, step: int, rescue: Rescue | None) -> Stop:
        point = Point(step, describe(self._now[1]) if self._now[0] == step else "")
        self.latest, self._went_on = Stop(cause, point, rescue), False
        self._firsts.setdefault(cause, self.latest)
        return self.latest

    def account(
        self, ranked: Sequence[Diagnosis], trace: Trace, kept_step: int | None, caught: bool
    ) -> Stop | None:
        """The stop that the report tells of. `caught`: the code ended without raising one."""
        stop, skipped = self.latest, self._skipped
        if stop is None:
            return None
        if self._went_on or (caught and skipped and stop.is_intact):
            last = [] if self._went_on else [(stop.cause, stop.point)]
            first = next((self._firsts[each] for each in ranked if each in self._firsts), stop)
            return first._replace(skipped=(*skipped, *last), went_on=True, finished=caught)
        stop = stop._replace(skipped=tuple(skipped))
        if stop.cause.mechanism is not Mechanism.STEP_SIZE:
            return stop
        if kept_step is None or kept_step > trace.step_of(stop.cause.moment):
            return stop._replace(diverged=True)
        return stop._replace(diverged=True, retreat=self.start_of(kept_step))
