"""The Trace: the latest segments in full, and a bounded history of all of them."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..source import Site
from .graph import Op, Variable
from .history import Course, Round
from .retention import drop_edges, drop_numbers
from .segments import Moment, Pass, Segment, Update

#: Segments that keep their edges: a GAN's generator is differentiated some updates after it ran.
SEGMENTS_WITH_EDGES = 6
#: Segments that keep their numbers: this step's and the previous one's.
SEGMENTS_WITH_NUMBERS = 3
#: Call sites whose latest call keeps its numbers for longer than that.
SPARED_CALLS = 3
MAX_COURSES = 16


@dataclass(eq=False)
class Trace:
    #: Finished segments, oldest first.
    segments: deque[Segment] = field(default_factory=deque)
    courses: dict[Site, Course] = field(default_factory=dict)
    #: What was not seen, each said once, in order.
    blind_spots: dict[str, None] = field(default_factory=dict)
    #: The variables that have got a gradient.
    fed: set[Variable] = field(default_factory=set)
    frameworks: set[str] = field(default_factory=set)
    now: Moment = field(default=Moment(0, 0))
    #: Whether the first gradient calls are known to be leading up to an update.
    expects_update: bool = False
    #: The update whose optimizer has moved the weights and is calling its closure again.
    unfinished: Update | None = None
    #: Whether that is a line search, which overshoots on purpose.
    searching: bool = False
    op_count: int = 0
    pass_count: int = 0
    _with_numbers: list[Segment] = field(default_factory=list)

    @property
    def latest(self) -> Segment:
        return self.segments[-1]

    @property
    def step_count(self) -> int:
        return self.step_of(self.now)

    def step_of(self, moment: Moment) -> int:
        """Steps end at updates or, in a run that has none, at final gradient calls."""
        return moment.updates if self.now.updates or self.expects_update else moment.rounds

    def add(self, segment: Segment) -> None:
        self.segments.append(segment)
        self._with_numbers.append(segment)
        self.op_count += len(segment.ops)
        self.pass_count += len(segment.passes)
        self.frameworks.update(op.engine.framework for op in segment.ops[:1] + segment.ops[-1:])
        for call in segment.passes:
            self.fed.update(t.variable for t, gradient in call.gradients if gradient and t.variable)
            self._part_with_another_model(call)
            if call.site not in self.courses and len(self.courses) < MAX_COURSES:
                self.courses[call.site] = Course(call.site)
            if course := self.courses.get(call.site):
                course.add(segment, call)
            else:
                self.blind_spots[
                    f"Gradients were computed at more than {MAX_COURSES} places; the later ones "
                    "were checked for NaN and inf but have no history."
                ] = None

    def _part_with_another_model(self, call: Pass) -> None:
        """A loop that trains one model after another has a history for each."""
        course = self.courses.get(call.site)
        if not course or course.count < 2 or len(self.courses) >= MAX_COURSES:
            return
        now, earlier = call.parameters, course.recent[-1].call.parameters
        if now and earlier and now.isdisjoint(earlier):
            course.finish()
            self.courses[replace(call.site)] = self.courses.pop(call.site)

    def fill_in(self, light: Pass, ops: Sequence[Op], full: Pass) -> None:
        """Put a replay in the place of a light call, if that is still the latest at its site."""
        for course in self.courses.values():
            segment, call, point = course.recent[-1]
            if call is light:
                segment.ops += ops
                segment.passes[segment.passes.index(light)] = full
                course.recent[-1] = Round(segment, full, point)
                self.op_count += len(ops)

    def pin(self) -> None:
        """Keep full statistics of the steps around this one."""
        for course in self.courses.values():
            if course.recent[-1].segment in list(self.segments)[-2:]:
                course.pin()

    def age(self) -> None:
        """Forget what the next segment will not need."""
        # Any gradient call may turn out to be the last of its site, which the end examines.
        latest = sorted((c.recent[-1].segment for c in self.courses.values()), key=_moment)
        recent = list(self.segments)
        keep = {*recent[1 - SEGMENTS_WITH_NUMBERS :], *latest[-SPARED_CALLS:]}
        for segment in self._with_numbers:
            if segment not in keep:
                for course in self.courses.values():
                    if course.recent[-1].segment is segment:
                        course.finish()
                drop_numbers(segment)
                if segment not in recent:
                    self._forget(segment)
        self._with_numbers = [segment for segment in self._with_numbers if segment in keep]
        if len(recent) >= SEGMENTS_WITH_EDGES:
            # The pieces of a long evaluation go first, so that they do not push out the last step.
            pieces = (s for s in recent[:-2] if not (s.passes or s.update))
            oldest = next(pieces, recent[0])
            self.segments.remove(oldest)
            if oldest not in keep:
                self._forget(oldest)

    def _forget(self, segment: Segment) -> None:
        # What is computed once, before the first step, may feed every step.
        if segment.moment != (0, 0) or not segment.passes:
            drop_edges(segment)

    def release(self) -> None:
        """Let go of every tensor."""
        for segment in self._with_numbers:
            drop_numbers(segment)
        self._with_numbers.clear()
        self.segments.clear()
        for course in self.courses.values():
            course.recent.clear()


def _moment(segment: Segment) -> Moment:
    return segment.moment
