"""When a watch renews the snapshot, so that `restore` loses minutes and not hours."""

from __future__ import annotations

import time
from collections import deque
from statistics import median

from ..trace import Course, Trace
from .keeper import Keeper

#: Steps for which a copy's run must stay calm before the copy is trusted.
PROBATION = 10
#: Copying may take this share of the steps' time. A pause, in which nothing is learned, has no say.
TIME_SHARE = 0.01
#: A calm call's loss and gradient norm are within these factors of their recent medians.
CALM_LOSS = 2.0
CALM_GRADIENT = 3.0
RECENT_CALLS = 100
_RECENT_UPDATES = 9


class Schedule:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        #: The step of the copy that is on probation, or else of the last one.
        self._step = 0
        self._on_probation = False
        self._cost = 0.0
        #: The latest update that was heard of, when that was, and seconds per step before it.
        self._clock = 0, time.perf_counter()
        self._paces = deque([0.0], _RECENT_UPDATES)
        #: After an alarm: the losses to which the run must return, by course.
        self._ceilings: dict[Course, float] = {}

    def alarm(self, trace: Trace) -> None:
        """Hold on to the snapshot from before this, until the run is over it."""
        self._keeper.discard_draft()
        self._on_probation = False
        for course in trace.courses.values():
            if losses := _recent_losses(course):
                self._ceilings.setdefault(course, _ceiling(min(losses[0], median(losses))))

    def after_update(self, trace: Trace) -> None:
        step, update = trace.step_count, trace.latest.update
        (earlier, then), start = self._clock, time.perf_counter()
        if step > earlier:
            self._clock = step, start
            self._paces.append((start - then) / (step - earlier))
        if step < self._step + PROBATION:
            return
        if self._on_probation:
            self._on_probation = False
            if self._is_calm(trace):
                self._keeper.adopt_draft()
                self._ceilings.clear()
            else:
                self._keeper.discard_draft()
        if (step - self._step) * median(self._paces) >= self._cost / TIME_SHARE:
            start, self._step = time.perf_counter(), step
            if self._is_calm(trace):
                self._keeper.draft(step - 1 if update and update.pending else step)
                self._on_probation = True
            self._cost = time.perf_counter() - start

    def _is_calm(self, trace: Trace) -> bool:
        for course in trace.courses.values():
            latest, recent = course.points[-1], course.points[-RECENT_CALLS:]
            if latest.moment.updates + PROBATION < trace.now.updates:
                continue  # no longer called
            usual = median(point.gradient_norm for point in recent)
            if not latest.gradient_norm <= CALM_GRADIENT * usual:
                return False
            if latest.loss is not None:
                ceiling = _ceiling(median(_recent_losses(course)))
                if not latest.loss <= min(ceiling, self._ceilings.get(course, ceiling)):
                    return False
        return True


def _recent_losses(course: Course) -> list[float]:
    return [point.loss for point in course.points[-RECENT_CALLS:] if point.loss is not None]


def _ceiling(loss: float) -> float:
    return loss + (CALM_LOSS - 1) * abs(loss)
