"""How old segments are forgotten, so that memory does not grow with the number of steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection

from .graph import Value
from .history import Course
from .light import LightChanges
from .segments import Segment

#: Segments that keep their edges: a GAN's generator is differentiated some updates after it ran.
SEGMENTS_WITH_EDGES = 6
#: Segments that keep their numbers: this step's and the previous one's.
SEGMENTS_WITH_NUMBERS = 3
#: Call sites whose latest call keeps its numbers for longer than that.
SPARED_CALLS = 3
#: How far back the story of a non-finite value is kept once its segment is forgotten.
MAX_KEPT_CHAIN = 64


class Retention:
    """A segment loses its numbers first, and its edges once it has also left the recent ones."""

    def __init__(self) -> None:
        self._with_numbers: list[Segment] = []

    def add(self, segment: Segment) -> None:
        if not _is_light(segment) and segment not in self._with_numbers:
            self._with_numbers.append(segment)

    def age(self, recent: deque[Segment], courses: Collection[Course]) -> None:
        needed = _needing_numbers(recent, courses) if self._with_numbers else ()
        for segment in self._with_numbers[:]:
            if segment not in needed:
                self._with_numbers.remove(segment)
                for course in courses:
                    if course.recent[-1].segment is segment:
                        course.finish()
                # A hand-written update ends only once the next step's first op has read these.
                _drop_numbers(segment, {v for s in needed for op in s.ops[:1] for v in op.inputs})
                if segment not in recent:
                    _drop_edges(segment)
        if len(recent) >= SEGMENTS_WITH_EDGES:
            leaving = _least_needed(recent)
            recent.remove(leaving)
            if leaving.ops and leaving not in needed:
                _drop_edges(leaving)

    def release(self) -> None:
        while self._with_numbers:
            _drop_numbers(self._with_numbers.pop())


def _is_light(segment: Segment) -> bool:
    """Whether it has only norms, and so nothing to forget."""
    for call in segment.passes:
        if not call.light:
            return False
    update = segment.update
    return not segment.ops and (update is None or type(update.changes) is LightChanges)


def _needing_numbers(recent: deque[Segment], courses: Collection[Course]) -> set[Segment]:
    # Any gradient call may turn out to be the last of its site, which the end examines.
    latest = [course.recent[-1].segment for course in courses]
    if len(latest) > SPARED_CALLS:
        latest.sort(key=lambda segment: segment.moment)
    return {*list(recent)[1 - SEGMENTS_WITH_NUMBERS :], *latest[-SPARED_CALLS:]}


def _least_needed(recent: deque[Segment]) -> Segment:
    """The pieces of a long evaluation go first, so that they do not push out the last step."""
    for segment in recent:
        if not (segment.passes or segment.update or segment in (recent[-2], recent[-1])):
            return segment
    return recent[0]


def _drop_numbers(segment: Segment, spared: Collection[Value] = ()) -> None:
    for op in segment.ops:
        op.function = op.redraw = None
    for value in _values(segment):
        if value is not None and value not in spared:
            value.held = None


def _drop_edges(segment: Segment) -> None:
    """Cut the ops loose from their operands, through which a running total holds every step.

    A non-finite value keeps its origin: a batch spoiled at the start may be used much later.
    """
    if segment.passes and segment.moment == (0, 0):
        return  # what is computed once, before the first step, may feed every step
    depths: dict[int, int] = {}
    for op in segment.ops:
        if all(value.finite for value in op.outputs):
            op.inputs = ()
            continue
        depth = depths[id(op)] = 1 + max(
            (depths.get(id(value.producer)) or _depth(value) for value in op.inputs), default=0
        )
        if depth > MAX_KEPT_CHAIN:
            op.inputs = ()


def _depth(value: Value) -> int:
    level, depth = {value}, 0
    while depth < MAX_KEPT_CHAIN:
        level = {v for u in level if not u.finite and u.producer for v in u.producer.inputs}
        if not level:
            break
        depth += 1
    return depth


def _values(segment: Segment) -> list[Value | None]:
    values: list[Value | None] = [v for op in segment.ops for v in op.inputs if v.producer is None]
    values += (value for op in segment.ops[:1] for value in op.inputs)
    for op in segment.ops:
        values += op.outputs
    for call in segment.passes:
        for backward in call.ops:
            values += backward.incoming
            values += backward.outgoing
        for gradient in call.gradients:
            values += gradient
    for change in segment.update.changes if segment.update else ():
        values += change.before, change.gradient, change.after, *change.state.values()
    return values
