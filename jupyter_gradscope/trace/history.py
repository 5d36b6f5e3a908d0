"""The bounded record of a whole run, kept for each gradient call site."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from ..source import Site
from . import probe
from .graph import Variable
from .segments import Moment, Pass, Segment
from .snapshots import Snapshot, examine_loss, take_snapshot
from .statistics import Statistics
from .thinning import outline

#: The first and the latest points stay whole. Between them each stretch of the run keeps its
#: lowest and highest loss and gradient norm.
MAX_POINTS = 3_000
WHOLE_START, WHOLE_END, STRETCHES = 100, 500, 512
MAX_SNAPSHOTS = 16
#: Readings kept for one call site; a large model gets fewer snapshots.
MAX_READINGS = 60_000
MAX_PINNED = 9
#: Counting takes time, so snapshots of more elements than this draw apart at once: they are
#: taken at the calls 0, 1, 4, 16 and 64, and then at that stride.
LARGE_SNAPSHOT, LARGE_STRIDE = 2**21, 64
#: Ops that the terms of a loss share are run again in every snapshot if that takes less than
#: this many seconds, and otherwise only as the count of calls doubles.
QUICK_REPLAY = 0.02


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
        losses = [root.high for root in call.roots if root.size == 1]
        loss = sum(losses) / scale if losses and len(losses) == len(call.roots) else None
        return cls(moment, loss, math.hypot(*call.norms) / scale)


class Round(NamedTuple):
    segment: Segment
    call: Pass
    point: Point


class StepSum(NamedTuple):
    """A step whose gradients were accumulated."""

    batches: int
    #: As the optimizer got them, where it shows that. A light step has only their norms.
    norms: dict[Variable, float]
    gradients: dict[Variable, Statistics]


@dataclass(eq=False)
class Course:
    """The history of one call site, so that a GAN's two series do not mix."""

    site: Site
    count: int = 0
    #: Every call at first; later the middle of the run is thinned.
    points: list[Point] = field(default_factory=list)
    #: In order of time: the first call, a thinned selection, those around findings, the last.
    snapshots: list[Snapshot] = field(default_factory=list)
    #: The last two calls, oldest first.
    recent: list[Round] = field(default_factory=list)
    #: By the count of updates before it, for each such step that has a snapshot.
    sums: dict[int, StepSum] = field(default_factory=dict)
    #: A failure of ours in examining a loss, which costs only that.
    fault: Exception | None = None
    #: The calls since the last update, and that update with the calls before it.
    _batches: int = 0
    _update: tuple[Segment, int] | None = None
    _replay_is_quick: bool = True
    _stride: int = 1
    _pin_next: bool = False

    @property
    def snapshot_due(self) -> bool:
        return self._pin_next or self.count == 1 or self.count % self._stride == 0

    def add(self, segment: Segment, call: Pass) -> None:
        latest = Round(segment, call, Point.of(segment.moment, call))
        self.recent = [*self.recent[-1:], latest]
        self.points.append(latest.point)
        if len(self.points) > MAX_POINTS:
            self._thin_points()
        if self.snapshot_due and not call.light:
            self._snapshot(latest, pinned=self._pin_next, thorough=False)
            self._pin_next = False
            self._thin_snapshots()
        self.count += 1
        self._batches += 1

    def end_step(self, segment: Segment) -> bool:
        """Note an update. Returns whether its step has a snapshot."""
        if not self._batches:
            return False
        self._update, self._batches = (segment, self._batches), 0
        return self._add_sum()

    def release(self) -> None:
        self.recent.clear()
        self._update = None

    def pin(self) -> None:
        """Keep snapshots of the previous call, the latest and the next."""
        if sum(snapshot.pinned for snapshot in self.snapshots) < MAX_PINNED:
            for round_ in self.recent:
                self._snapshot(round_, pinned=True, thorough=True)
            self._pin_next = True
            self._add_sum()

    def finish(self) -> None:
        """Take the snapshot of the latest call, which may be the last."""
        self._thin_snapshots()
        self._snapshot(self.recent[-1], pinned=False, thorough=True)
        self._add_sum()

    def _snapshot(self, round_: Round, pinned: bool, thorough: bool) -> None:
        if round_.call.light:
            return
        moment = round_.segment.moment
        snapshot = next((taken for taken in self.snapshots if taken.moment == moment), None)
        is_new = snapshot is None
        if snapshot is None:
            snapshot = take_snapshot(round_.segment, round_.call)
            self.snapshots.append(snapshot)
            self.snapshots.sort(key=lambda taken: taken.moment)
            if snapshot.elements > LARGE_SNAPSHOT and self.count % self._stride == 0:
                fourfold = 4 ** max((self.count.bit_length() + 1) // 2, 1)
                self._stride = max(self._stride, min(fourfold, LARGE_STRIDE))
            # A fault that is found late is often dated back to the first step.
            thorough |= not self.count and snapshot.elements <= LARGE_SNAPSHOT
        snapshot.pinned |= pinned
        if is_new or thorough > snapshot.thorough:
            snapshot.thorough = thorough
            self._examine_loss(snapshot, round_)

    def _examine_loss(self, snapshot: Snapshot, round_: Round) -> None:
        has_doubled = self.count >= 4 and self.count.bit_count() == 1
        replay, start = (
            snapshot.thorough or has_doubled or self._replay_is_quick,
            time.thread_time(),
        )
        try:
            examine_loss(snapshot, round_.segment, round_.call, replay)
        except Exception as fault:
            self.fault = self.fault or fault
        if replay and self.count and not snapshot.thorough:  # the first also warms things up
            self._replay_is_quick = time.thread_time() - start < QUICK_REPLAY

    def _add_sum(self) -> bool:
        if self._update is None or not self.snapshots:
            return False
        (segment, batches), latest = self._update, self.snapshots[-3:]
        step = segment.moment.updates
        if not (segment.update and step in [each.moment.updates for each in latest]):
            return False
        if batches > 1 and step not in self.sums:
            changes = segment.update.changes
            found = probe.statistics_of(change.gradient for change in changes)
            sums = {c.variable: found[c.gradient] for c in changes if c.gradient in found}
            norms = {
                c.variable: sums[c.variable].norm if c.variable in sums else c.gradient.norm or 0
                for c in changes
                if c.gradient and (c.variable in sums or c.gradient.norm is not None)
            }
            kept = {each.moment.updates for each in self.snapshots}
            self.sums = {at: each for at, each in self.sums.items() if at in kept}
            self.sums[step] = StepSum(batches, norms, sums)
        return True

    def _thin_points(self) -> None:
        middle = self.points[WHOLE_START:-WHOLE_END]
        moments, losses, norms = zip(*middle, strict=True)
        figures = [loss or 0 for loss in losses], norms
        kept = outline([moment.rounds for moment in moments], figures, STRETCHES)
        self.points[WHOLE_START:-WHOLE_END] = [middle[at] for at in kept]

    def _thin_snapshots(self) -> None:
        # The second call is the first to show an update, and so where two runs most often part.
        second = self.points[1].moment if len(self.points) > 1 else None
        loose = [each for each in self.snapshots if not (each.pinned or each.moment == second)]
        readings = sum(len(snapshot.readings) for snapshot in loose)
        if len(loose) + (self._stride == 1) > MAX_SNAPSHOTS or (
            readings > MAX_READINGS and len(loose) > 2
        ):
            dropped = loose[2 if self._stride == 1 else 1 : -1 : 2]
            self.snapshots = [snapshot for snapshot in self.snapshots if snapshot not in dropped]
            self._stride *= 2
