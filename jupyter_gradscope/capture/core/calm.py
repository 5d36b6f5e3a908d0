"""Holds back a watch's calm segments, which cost far less when they are examined together."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator

from ...trace import LightChanges, Pass, Segment

#: None waits until so many in a row were calm. By then the trace has no tensor left to let go of.
SETTLED = 24
#: One update in so many is examined as it ends, which is when `restore()`'s copy can be renewed.
UPDATES_PER_LOOK = 10
#: Seconds after an examination in which segments may wait. So a slow run is never a step behind.
PATIENCE = 0.05


class CalmQueue:
    def __init__(self) -> None:
        self.waiting = deque[Segment]()
        #: The latest gradient call that the triage has found calm.
        self.calm_call: Pass | None = None
        self._in_a_row = 0
        self._next_look = UPDATES_PER_LOOK
        self._deadline = 0.0

    def admit(self, segment: Segment, lagging: bool) -> bool:
        """Whether it can wait. If not, it is to be examined after those that do."""
        update, call = segment.update, self.calm_call
        if update:
            is_calm = type(update.changes) is LightChanges and not segment.passes
        else:
            is_calm = call is not None and segment.passes == [call] and not call.lost
        is_calm = is_calm and not (segment.ops or segment.failure or segment.alarm)
        self._in_a_row = self._in_a_row + 1 if is_calm else 0
        done = segment.moment.updates + 1
        if is_look_due := update and not lagging and done >= self._next_look:
            self._next_look = done - done % UPDATES_PER_LOOK + UPDATES_PER_LOOK
        now = time.monotonic()
        if self._in_a_row > SETTLED and now < self._deadline and not is_look_due:
            self.waiting.append(segment)
            return True
        self._deadline = now + PATIENCE
        return False

    def take(self) -> Iterator[Segment]:
        """One by one, so that a Ctrl-C leaves the rest waiting."""
        while self.waiting:
            yield self.waiting.popleft()
