"""The Trace: the latest segments in full, and a bounded history of all of them."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..source import Site
from .graph import Op, Variable
from .history import Course, Round
from .ledger import Ledger
from .parameter_history import ParameterHistory
from .pipelines import Search
from .retention import Retention
from .segments import Moment, Pass, Segment, Update
from .snapshots import MAX_TENSORS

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
    ledger: Ledger = field(default_factory=Ledger)
    parameters: ParameterHistory = field(default_factory=ParameterHistory)
    #: By class and place: each optimizer's settings in its first update and in its latest.
    optimizers: dict[tuple[str, Site], list[Mapping[str, float]]] = field(default_factory=dict)
    #: How each back end looks for the line of an input pipeline that spoiled a batch.
    pipelines: list[Search] = field(default_factory=list)
    frameworks: set[str] = field(default_factory=set)
    now: Moment = field(default=Moment(0, 0))
    #: Whether the first gradient calls are known to be leading up to an update.
    expects_update: bool = False
    #: The update whose optimizer has moved the weights and is calling its closure again.
    unfinished: Update | None = None
    #: Whether that is a line search, which overshoots on purpose.
    searching: bool = False
    #: The size of the largest weight before the first update.
    first_weight: float | None = None
    op_count: int = 0
    pass_count: int = 0
    _retention: Retention = field(default_factory=Retention)

    @property
    def latest(self) -> Segment:
        return self.segments[-1]

    @property
    def step_count(self) -> int:
        return self.step_of(self.now)

    @property
    def has_new_course(self) -> bool:
        """Whether the latest segment has the first gradient call of some site."""
        sites = [call.site for call in self.latest.passes]
        return any(course.count <= sites.count(course.site) for course in self.courses.values())

    def step_of(self, moment: Moment) -> int:
        """Steps end at updates or, in a run that has none, at final gradient calls."""
        return moment.updates if self.now.updates or self.expects_update else moment.rounds

    def add(self, segment: Segment) -> None:
        self.segments.append(segment)
        self._retention.add(segment)
        self.op_count += len(segment.ops)
        self.pass_count += len(segment.passes)
        if ops := segment.ops:
            self.frameworks |= {ops[0].engine.framework, ops[-1].engine.framework}
        if segment.update:
            self._end_step(segment, segment.update)
        for call in segment.passes:
            self._add_call(segment, call)

    def _add_call(self, segment: Segment, call: Pass) -> None:
        variables, norms = call.variables, call.norms
        if scale := call.scale:
            norms = [norm / scale for norm in norms]
        self.ledger.add_call(segment.moment, call, norms)
        self.parameters.gradient_norms.add(segment.moment, variables, norms)
        self.fed.update(filter(None, variables))
        self._part_with_another_model(call)
        if len(call.ops) > MAX_TENSORS:
            self.blind_spots[
                f"A gradient call had more than {MAX_TENSORS:,} ops. All were checked for NaN "
                "and inf, but only evenly spaced ones have statistics."
            ] = None
        if call.site not in self.courses and len(self.courses) < MAX_COURSES:
            self.courses[call.site] = Course(call.site)
        if course := self.courses.get(call.site):
            course.add(segment, call)
        else:
            self.blind_spots[
                f"Gradients were computed at more than {MAX_COURSES} places; the later ones "
                "were checked for NaN and inf but have no history."
            ] = None

    def _end_step(self, segment: Segment, update: Update) -> None:
        if self.first_weight is None:
            weights = (change.before for change in update.changes)
            self.first_weight = max((w.largest for w in weights if w), default=None)
        if update.optimizer:
            # Not `source`, which reads the notebook's cells: this runs in every step.
            key = update.optimizer, update.built_at if update.built_at.stack else update.site
            if key in self.optimizers or len(self.optimizers) < MAX_COURSES:
                self.optimizers.setdefault(key, [update.settings] * 2)[1] = update.settings
        if not update.skipped:
            self.ledger.add_update(update)
        self.parameters.add_update(segment.moment, update)
        for course in self.courses.values():
            if course.end_step(segment):  # which has a snapshot
                self.parameters.work_out_sizes(segment)

    def _part_with_another_model(self, call: Pass) -> None:
        """A loop that trains one model after another has a history for each."""
        course = self.courses.get(call.site)
        if not course or course.count < 2 or len(self.courses) >= MAX_COURSES:
            return
        last = course.recent[-1].call
        if not set(filter(None, call.variables)).isdisjoint(last.variables):
            return  # as in nearly every step, which need not pay for a light call's values
        now, earlier = call.parameters, last.parameters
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
                self._retention.add(segment)

    def pin(self) -> None:
        """Keep full statistics of the steps around this one."""
        for course in self.courses.values():
            if course.recent[-1].segment in list(self.segments)[-2:]:
                course.pin()

    def finish(self) -> None:
        """Measure the last step in full."""
        for course in self.courses.values():
            course.finish()
        if updates := [segment for segment in self.segments if segment.update]:
            self.parameters.work_out_sizes(updates[-1])

    def age(self) -> None:
        """Forget what the next segment will not need."""
        self._retention.age(self.segments, self.courses.values())

    def release(self) -> None:
        """Let go of every tensor."""
        self._retention.release()
        self.segments.clear()
        for course in self.courses.values():
            course.release()
