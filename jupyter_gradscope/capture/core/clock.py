"""What a step is, and which steps are to be traced."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType

from ...source.scopes import attributes_of, frames_from, locals_of
from ...trace import Moment, Segment, Trace

_OPTIMIZER = re.compile(r".*Optimizer(V\d)?|GradientTransformation")
_ALL = slice(None)


class StepClock:
    """A step ends at an update or, in a run that has none, at a final gradient call.

    Until the first update either may apply, so a step is traced if it is wanted by either count.
    """

    def __init__(self, trace: Trace, wanted: slice | None) -> None:
        self._trace = trace
        self._wanted = wanted or _ALL
        #: Whether a gradient has been computed that no update has applied yet.
        self.gradient_waiting = False

    @property
    def is_wanted(self) -> bool:
        if self._wanted is _ALL:
            return True
        updates, rounds = self._trace.now
        return self._wants(updates) or (not updates and self._wants(rounds))

    def note_gradient(self, final: bool) -> None:
        trace = self._trace
        if final and trace.now == (0, 0):
            trace.expects_update = _has_optimizer(sys._getframe())
        self.gradient_waiting = True
        if final:
            trace.now = Moment(trace.now.updates, trace.now.rounds + 1)

    def note_update(self, segment: Segment) -> bool:
        """Returns whether the update belongs to a wanted step.

        A second optimizer after the same gradients belongs to the step that the first ended.
        """
        trace = self._trace
        updates, rounds = trace.now
        if not (updates or self._wants(0)):
            trace.courses.clear()  # what was traced so far turns out to be a part of step 0
        if self.gradient_waiting or not updates:
            trace.now = Moment(updates + 1, rounds)
        else:
            segment.moment = Moment(updates - 1, rounds)
        self.gradient_waiting = False
        return bool(updates) or self._wants(0)

    def finish(self) -> None:
        """The code has run to its end, so an update that has not come is not coming."""
        self._trace.expects_update = False

    def _wants(self, step: int) -> bool:
        start, stop = self._wanted.start or 0, self._wanted.stop
        return step >= start and (stop is None or step < stop)


def _has_optimizer(frame: FrameType) -> bool:
    """Whether the running code holds one. It numbers a run that ends before its first update."""
    things = (thing for caller in frames_from(frame) for thing in _named_by(caller))
    return any(_OPTIMIZER.fullmatch(base.__name__) for t in things for base in type(t).__mro__)


def _named_by(frame: FrameType) -> Iterator[object]:
    """Its variables, those of their attributes that it mentions, and their first items."""
    code = frame.f_code
    names = {*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars}
    mentioned = set(code.co_names)
    for name, thing in (*locals_of(frame).items(), *frame.f_globals.items()):
        if name not in names:
            continue
        yield thing
        if type(thing) in (list, tuple, dict):
            yield from islice(thing.values() if type(thing) is dict else thing, 1)
        else:
            yield from (held for key, held in attributes_of(thing).items() if key in mentioned)
