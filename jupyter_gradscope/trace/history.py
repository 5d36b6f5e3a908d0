"""The bounded record of a whole run, kept for each gradient call site."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ..source import Site
from .graph import Value
from .segments import Moment, Pass, Segment
from .snapshots import Snapshot, take_snapshot

MAX_POINTS = 2_000
MAX_SNAPSHOTS = 16
#: Readings kept for one call site; a large model gets fewer snapshots.
MAX_READINGS = 60_000
MAX_PINNED = 9


def magnitude(gradient: Value) -> float:
    """The norm where that is known and finite, and otherwise the largest element."""
    return gradient.norm if gradient.finite and gradient.norm is not None else gradient.largest


class Point(NamedTuple):
    """One gradient call, with any loss scale divided out."""

    moment: Moment
    #: None where what was differentiated is not one number.
    loss: float | None
    #: Over all the gradients that the call returned.
    gradient_norm: float

    @classmethod
    def of(cls, moment: Moment, call: Pass) -> Point:
        scale = call.scale or 1.0
        scalar = call.roots and all(root.size == 1 for root in call.roots)
        loss = sum(root.high for root in call.roots) / scale if scalar else None
        norms = [magnitude(gradient) for _, gradient in call.gradients if gradient]
        return cls(moment, loss, math.hypot(*norms) / scale)


class Round(NamedTuple):
    segment: Segment
    call: Pass
    point: Point


@dataclass(eq=False)
class Course:
    """The history of one call site, so that a GAN's two series do not mix."""

    site: Site
    count: int = 0
    #: Every call at first; later the older half is thinned, keeping the larger gradients.
    points: list[Point] = field(default_factory=list)
    #: In order of time: the first call, a thinned selection, those around findings, the last.
    snapshots: list[Snapshot] = field(default_factory=list)
    #: The last two calls, oldest first.
    recent: list[Round] = field(default_factory=list)
    _stride: int = 1
    _pin_next: bool = False

    @property
    def snapshot_due(self) -> bool:
        return self._pin_next or self.count % self._stride == 0

    def add(self, segment: Segment, call: Pass) -> None:
        latest = Round(segment, call, Point.of(segment.moment, call))
        self.recent = [*self.recent[-1:], latest]
        self.points.append(latest.point)
        if len(self.points) > MAX_POINTS:
            self._thin_points()
        if self.snapshot_due and not call.light:
            self._snapshot(latest, pinned=self._pin_next)
            self._pin_next = False
            self._thin_snapshots()
        self.count += 1

    def pin(self) -> None:
        """Keep snapshots of the previous call, the latest and the next."""
        if sum(snapshot.pinned for snapshot in self.snapshots) < MAX_PINNED:
            for round_ in self.recent:
                self._snapshot(round_, pinned=True)
            self._pin_next = True

    def finish(self) -> None:
        """Take the snapshot of the latest call, which may be the last."""
        self._thin_snapshots()
        self._snapshot(self.recent[-1], pinned=False)

    def _snapshot(self, round_: Round, pinned: bool) -> None:
        if round_.call.light:
            return
        moment = round_.segment.moment
        snapshot = next((taken for taken in self.snapshots if taken.moment == moment), None)
        if snapshot is None:
            snapshot = take_snapshot(round_.segment, round_.call)
            self.snapshots.append(snapshot)
            self.snapshots.sort(key=lambda taken: taken.moment)
        snapshot.pinned |= pinned

    def _thin_points(self) -> None:
        half = MAX_POINTS // 2
        pairs = zip(self.points[1:half:2], self.points[2 : half + 1 : 2], strict=True)
        self.points[1 : half + 1] = [
            later if later.gradient_norm > earlier.gradient_norm else earlier
            for earlier, later in pairs
        ]

    def _thin_snapshots(self) -> None:
        loose = [snapshot for snapshot in self.snapshots if not snapshot.pinned]
        readings = sum(len(snapshot.readings) for snapshot in loose)
        if len(loose) > MAX_SNAPSHOTS or (readings > MAX_READINGS and len(loose) > 2):
            dropped = loose[1:-1:2]
            self.snapshots = [snapshot for snapshot in self.snapshots if snapshot not in dropped]
            self._stride *= 2
