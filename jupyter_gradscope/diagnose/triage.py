"""Decides, from a watch's few numbers, which steps are worth replaying in full."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ..source import Site
from ..trace import Course, Pass, Point, Trace, Variable
from . import progress, thresholds
from .detectors import divergence, exploding, large_losses

#: Replays on suspicion alone: this many in a row, and then one in so many gradient calls.
BURST = 8
CALLS_PER_REPLAY = 200


@dataclass(slots=True)
class _Bounds:
    """For the calls of one site on one model. Below these nothing has grown since the start."""

    course: Course
    variables: list[Variable | None]
    norm: float
    loss: float
    #: The latest calm call, which the course may not have yet.
    latest: Point

    @classmethod
    def of(cls, course: Course, call: Pass) -> _Bounds:
        early = course.points[: thresholds.EARLY_CALLS]
        norm = thresholds.DIVERGED_GRADIENT * min(progress.gradient_norms(early), default=0)
        least = min(map(abs, filter(None, progress.losses(early))), default=0)
        loss = thresholds.DIVERGED_LOSS * least
        return cls(course, call.variables, norm, loss, course.points[-1])

    def hold_for(self, point: Point) -> bool:
        """Whether it is neither a spike nor a divergence, which spares it the medians."""
        previous = self.course.points[-1]
        previous = self.latest if self.latest.moment > previous.moment else previous
        norm, loss = point.gradient_norm, point.loss or 0
        if loss > thresholds.DIVERGED_LOSS * abs(previous.loss or math.inf):
            return False
        is_steady = norm <= thresholds.SPIKE * previous.gradient_norm < math.inf
        return norm <= self.norm or (is_steady and loss <= self.loss)


class Triage:
    def __init__(self) -> None:
        self._allowance = float(BURST)
        #: The largest gradient norm that was replayed for its size alone.
        self._record = 0.0
        self._bounds: dict[Site, _Bounds] = {}

    def is_calm(self, trace: Trace, call: Pass) -> bool:
        self._allowance = min(self._allowance + 1 / CALLS_PER_REPLAY, BURST)
        bounds = self._bounds.get(call.site)
        if bounds is None or call.variables != bounds.variables:
            return False
        point = Point.of(trace.now, call)
        is_current = trace.courses.get(call.site) is bounds.course
        if not (is_current and point.gradient_norm < thresholds.SPIKE and bounds.hold_for(point)):
            return False
        if not all(root.finite for root in call.roots):
            return False
        bounds.latest = point
        return True

    def is_suspect(self, trace: Trace, call: Pass) -> bool:
        course = trace.courses.get(call.site)
        bounds = _Bounds.of(course, call) if course else None
        if bounds and bounds.course.count >= thresholds.EARLY_CALLS:
            self._bounds[call.site] = bounds
        point = Point.of(trace.now, call)
        if not math.isfinite(point.gradient_norm) or not all(root.finite for root in call.roots):
            return True
        if point.gradient_norm >= thresholds.SPIKE and exploding.overflows_when_squared(call):
            return True
        if self._allowance >= 1 and self._stands_out(bounds, point):
            self._allowance -= 1
            return True
        return False

    def _stands_out(self, bounds: _Bounds | None, point: Point) -> bool:
        norm = point.gradient_norm
        if norm >= max(thresholds.SPIKE, thresholds.DIVERGED_GRADIENT * self._record):
            self._record = norm
            return True
        if bounds is None or bounds.hold_for(point):
            return False
        course = replace(bounds.course, points=[*bounds.course.points, point])
        is_outlier = large_losses.is_outlier(course.points)
        return is_outlier or exploding.is_spike(course) or divergence.has_grown(course)
