"""Which steps are seen in full, and whether a replay may stand for the step that it repeats.

A light step shows only its loss and its gradients' norms. It is replayed if those look wrong, if a
snapshot is due, or if it turns out to be the last.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Protocol

from ...trace import Course, Pass, Trace, Value

#: Calls that are traced in full at first, and after any sign of trouble.
CALLS_IN_FULL = 64
#: Where replays are not sure to work, the last so many of those are replayed too, as a trial.
TRIAL_CALLS = 4
#: A trial may fail because its graph is older than the record, but not this often.
MAX_MISMATCHES = 3
#: The steps of each gradient call's site that the detectors need in full.
FIRST_STEPS = 8
#: A replay costs about two plain steps, so snapshots that need one are this far apart or more.
CALLS_PER_SNAPSHOT = 32
#: The call sites whose latest light step is kept, so that a run's last step is seen in full.
MAX_KEPT = 3
#: A step with more ops than this is replayed for a snapshot only each time its count has doubled.
MANY_OPS = 2_000
#: Kernels that add in no fixed order, and half precision, leave a replay this close.
_TOLERANCE = 0.1
#: A loss this close to 0 is rounding error.
_FLOOR = 1e-3
#: A norm beyond this may have overflowed only in its square.
_HUGE = 1e18


class Triage(Protocol):
    def is_calm(self, trace: Trace, call: Pass) -> bool:
        """A cheap test that most light calls pass. The trace may lack the latest that did."""

    def is_suspect(self, trace: Trace, call: Pass) -> bool:
        """Whether the numbers of a call that has failed that test look wrong."""


@dataclass(eq=False)
class Cadence:
    """For a back end that chooses before a step runs: one kind of step, in full or light."""

    trace: Trace
    _calm_calls: int = 0
    #: The histories of its gradient calls, and the length of every history before it ran.
    _courses: list[Course] = field(default_factory=list)
    _counts: dict[Course, int] = field(default_factory=dict)

    def begin(self) -> bool:
        """Whether the coming step may be light."""
        if self._calm_calls >= CALLS_IN_FULL and not any(c.snapshot_due for c in self._courses):
            return True
        self._counts = {course: course.count for course in self.trace.courses.values()}
        return False

    def end_full(self) -> None:
        every = self.trace.courses.values()
        self._courses = [course for course in every if course.count != self._counts.get(course)]
        norms = [course.points[-1].gradient_norm for course in self._courses]
        self._note(calm=bool(norms) and all(map(math.isfinite, norms)))

    def end_light(self, replayed: bool) -> None:
        self._note(calm=not replayed)

    def _note(self, calm: bool) -> None:
        self._calm_calls = self._calm_calls + 1 if calm else 0


def is_replayed_for_snapshot(course: Course, op_count: int) -> bool:
    """For a back end whose every step is light at first."""
    return course.snapshot_due and (op_count <= MANY_OPS or not course.count & (course.count - 1))


def is_finite(call: Pass) -> bool:
    return call.finite and all(root.finite for root in call.roots)


def values_agree(seen: Value, again: Value) -> bool:
    """Of a tensor with many elements, a light step knows only whether its norm is finite."""
    if not (seen.finite and again.finite):
        return seen.finite == again.finite
    return seen.size != 1 or _is_close(seen.high, again.high, _FLOOR)


def losses_agree(light: Pass, full: Pass) -> bool:
    pairs = zip(light.roots, full.roots, strict=False)
    return all(values_agree(seen, again) for seen, again in pairs if seen.size == 1 or seen.finite)


def calls_agree(light: Pass, full: Pass) -> bool:
    """Whether the replay shows what was seen: the loss, and the damage or the largest gradient."""
    if not losses_agree(light, full):
        return False
    if not all(root.finite for root in full.roots):
        return True
    seen, again = light.norms, full.norms
    if any(map(math.isnan, seen)):
        return not all(map(math.isfinite, again))
    if any(map(math.isinf, seen)):
        return not all(norm < _HUGE for norm in again)
    largest = max(seen, default=0), max(again, default=0)
    return _is_close(*largest) and not any(map(math.isnan, again))


def _is_close(one: float, other: float, floor: float = 0) -> bool:
    return math.isclose(one, other, rel_tol=_TOLERANCE, abs_tol=floor)
