"""What every back end writes to. It divides the stream of ops into segments and steps."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from ...source import Sites
from ...trace import Alarm, Change, Failure, Op, Pass, Place, Segment, Trace, Update
from .calm import CalmQueue
from .clock import StepClock
from .coverage import Coverage
from .override import Override
from .protocols import Peers
from .replay_policy import Triage
from .stopping import Halt, Stops

#: Bytes of operands and gradients that one segment keeps for the probe.
PROBE_BUDGET = 128 * 2**20
#: As much again is open to the ops around a non-finite value, which are the ones asked about.
SUSPECT_BUDGET = 2 * PROBE_BUDGET
#: A longer stretch with no gradient call is split; sooner where none of it is differentiable,
#: as in an evaluation loop.
MAX_SEGMENT_OPS = 250_000
MAX_UNTRACKED_OPS = 10_000
#: A run of gradient calls that keep their graph, such as the rows of a Jacobian, is split too.
MAX_SEGMENT_PASSES = 32

#: Those of this process. Their references have no callback, in which a Ctrl-C could be lost.
_recorders: list[weakref.ref[Recorder]] = []


def _close_in_worker() -> None:
    for recorder in filter(None, [reference() for reference in _recorders]):
        recorder._close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_worker)


class Guard:
    """Inside `with`, an exception goes to `give_up` and no further."""

    def __init__(self, give_up: Callable[[Exception], None]) -> None:
        self._give_up = give_up

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, fault: BaseException | None, entry: object) -> bool:
        if isinstance(fault, Exception):
            self._give_up(fault)
        return isinstance(fault, Exception)


class Recorder:
    """Takes ops, gradient calls and updates, and calls `examine` after each segment.

    In a watch, calm segments wait and are examined together; `after_gradient` hears of each
    segment with a gradient call as it ends. `examine` may return a halt, which has the model put
    back and gives an exception. A back end raises that through `raise_if_stopped` as soon as it is
    back in the user's thread. Nothing else here raises into the user's code.
    """

    def __init__(
        self,
        examine: Callable[[Trace], Halt | None],
        before_change: Callable[[str, object], None],
        steps: slice | None = None,
        *,
        stopping: bool = False,
        light: bool = False,
        numeric: bool = False,
        triage: Triage | None = None,
        after_gradient: Callable[[Segment], None] = lambda _: None,
    ) -> None:
        self.trace = Trace()
        self.sites = Sites()
        #: Back ends call this with their framework's name and each module, variable, optimizer,
        #: scheduler or scaler, before the checked code first changes it. Repeats are harmless.
        self.before_change = before_change
        #: Whether the first damage stops the run, so that back ends must be able to undo a step.
        self.stopping = stopping
        self.stops = Stops(self._untraced)
        self.clock = StepClock(self.trace, steps)
        self.coverage = Coverage()
        #: Whether this is a watch. Back ends then add no ops, only light gradient calls and
        #: updates, and keep what they need to replay the step in full; see `needs_detail`.
        self.light = light
        #: Whether whole steps may be replayed in float64, which takes their random draws.
        self.numeric = numeric
        #: Whether a check may stop tracing every op. Chosen steps and `--numeric` need them all.
        self.may_go_light = steps is None and not numeric
        #: Whether the variables have already gone beyond the step that is being handed over.
        self.lagging = False
        #: In a run of many ranks.
        self.place: Place | None = None
        self.peers: Peers | None = None
        #: Whether a failed assertion has taken an accelerator's memory, which ends the record.
        self.device_lost = False
        #: The first fault of ours, after which nothing more is recorded.
        self.fault: Exception | None = None
        #: Whether to record ops. Where it is false, back ends only report empty gradient calls
        #: and updates, so that the steps are still counted.
        self.tracing = False
        #: Our own work runs inside `with guard:`, which turns its exceptions into `give_up`.
        self.guard = Guard(self.give_up)
        self._examine = examine
        self._triage = triage
        self._after_gradient = after_gradient
        self._calm = CalmQueue()
        #: Counts segments, for back ends that keep something for the length of one.
        self.segment_number = -1
        #: False after the check or a fault of ours, in a forked worker, and while we examine.
        self.live = self._open = True
        self._examining = self._paused = False
        self._is_deputy: Callable[[], bool] = lambda: False
        self._on_failure: list[Callable[[], None]] = []
        self._on_release: list[Callable[[], None]] = []
        self._reserved = self._untracked_run = 0
        self._snapshot_due: bool | None = None
        _recorders[:] = [*(each for each in _recorders if each()), weakref.ref(self)]
        self._thread = threading.get_ident()
        self._begin_segment()

    @property
    def in_users_thread(self) -> bool:
        return threading.get_ident() == self._thread or self._is_deputy()

    @property
    def snapshot_due(self) -> bool:
        """Whether tensors beyond the budget are worth an exact norm in this segment."""
        if self._snapshot_due is None:
            courses = self.trace.courses.values()
            self._snapshot_due = not courses or any(course.snapshot_due for course in courses)
        return self._snapshot_due

    @property
    def updating(self) -> bool:
        """Whether a hand-written update has begun, which the next tracked op will end."""
        return self._segment.update is not None

    @property
    def stopped(self) -> bool:
        """Whether a stop is waiting to be raised."""
        return self.stops.pending is not None or self.stops.held is not None

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Record nothing meanwhile, as in the capture of a CUDA graph."""
        before, self._paused, self.live = self._paused, True, False
        try:
            yield
        finally:
            self._paused = before
            self.live = self._open and not (self._examining or self._paused)

    def lag(self, lagging: bool = True) -> Override:
        """Hand over steps meanwhile that the variables have already gone beyond."""
        return Override(self, lagging=lagging)

    def accept_deputies(self, is_deputy: Callable[[], bool]) -> None:
        """`is_deputy` says whether the running thread works for the user's, which waits for it."""
        self._is_deputy = is_deputy

    def take_place(self, place: Place | None, peers: Peers | None = None) -> None:
        """Among the ranks of a run. A stop is held until the peers have agreed on it."""
        self.place, self.peers = place, peers
        self.stops.hold(self.stopping and peers is not None)

    def on_failure(self, undo: ExitStack, add_unfinished: Callable[[], None]) -> None:
        """Until `undo` closes: how to add the ops of a light step that an exception has ended."""
        self._on_failure.append(add_unfinished)
        undo.callback(self._on_failure.remove, add_unfinished)

    def on_release(self, let_go: Callable[[], None]) -> None:
        self._on_release.append(let_go)

    def needs_detail(self, call: Pass) -> bool:
        """Whether to replay a light call's step, and add its ops and its full pass instead.

        Where that cannot be done, the back end adds the light call with the reason in `lost`.
        """
        if self._triage is None:
            return True
        if self._triage.is_calm(self.trace, call):
            self._calm.calm_call = call
            return False
        self._catch_up()
        return self._triage.is_suspect(self.trace, call)

    def reserve(self, size: int, suspect: bool = False) -> bool:
        """Whether the probe may keep `size` more bytes."""
        if self._reserved + size > (SUSPECT_BUDGET if suspect else PROBE_BUDGET):
            return False
        self._reserved += size
        return True

    def add_op(self, op: Op) -> None:
        """Record a forward op. Hand-written updates are recognised here, by what they write."""
        segment, tracked, written = self._segment, False, []
        for value in op.outputs:
            tracked |= value.tracked
            if value.variable and value.variable.trainable:
                written.append(value)
        self._untracked_run = 0 if tracked else self._untracked_run + 1
        if written and (self.clock.gradient_waiting or segment.update):
            segment.update = segment.update or Update(op.site)
            for after in written:
                assert after.variable is not None
                before = next((v for v in op.inputs if v.variable is after.variable), None)
                segment.update.extend([Change(after.variable, before, None, after)])
        elif (segment.update and tracked) or self._untracked_run > MAX_UNTRACKED_OPS:
            self._end_segment()
        elif len(segment.ops) >= MAX_SEGMENT_OPS:
            self.add_blind_spot(
                f"More than {MAX_SEGMENT_OPS:,} ops ran without a gradient call. They were checked "
                "in pieces, and the earlier pieces kept no numbers to try a fix on."
            )
            self._end_segment()
        self._segment.ops.append(op)

    def add_pass(self, call: Pass) -> None:
        """Record a gradient call that has finished."""
        if self._segment.update:
            self._end_segment()
        if self.tracing:
            if self.peers:
                self.peers.complete(call)
            self._segment.passes.append(call)
        self.clock.note_gradient(call.final)
        # A spoiled gradient is examined before an update can apply it, even if its graph is kept.
        if call.final or not call.finite or len(self._segment.passes) >= MAX_SEGMENT_PASSES:
            self._end_segment()
        if self.peers:
            self.peers.confer(call)

    def add_update(self, update: Update) -> None:
        """Record an optimizer's step that has finished."""
        if self._segment.update:
            self._end_segment()
        self._segment.update = update
        self._end_segment()

    def end_segment(self) -> None:
        """Have the ops so far examined now, without waiting for the op or call that follows."""
        self._end_segment()

    def before_losing_device(self, failure: Failure) -> None:
        """Examine now, since the coming op ends the device's context, unless the run is stopped."""
        self._segment.failure = failure
        self._end_segment()
        if not self.stopped:
            for course in self.trace.courses.values():
                self._untraced(course.finish)
            self.device_lost = True
            self._close()

    def add_alarm(self, alarm: Alarm) -> None:
        """Record that another rank stops at the gradient call or update that has just ended."""
        self._segment.alarm = alarm
        self.stops.withdraw()
        if self.tracing and self.trace.segments:
            self._segment.moment = self.trace.latest.moment
        self.tracing = self._open  # also outside the traced steps
        self._end_segment()

    def add_blind_spot(self, sentence: str) -> None:
        self.trace.blind_spots[sentence] = None

    def miss_gradients(self, sentence: str) -> None:
        """A blind spot in which gradients are computed, for all we know."""
        self.coverage.has_missed_gradients = True
        self.add_blind_spot(sentence)

    def raise_if_stopped(self) -> None:
        if self.stops.pending is not None and self.in_users_thread:
            raise self.stops.take()

    def give_up(self, fault: Exception) -> None:
        """Stop recording after a fault of ours; the user's code runs on."""
        self.fault = self.fault or fault
        self._close()

    def add_unfinished(self) -> None:
        """An exception has ended the checked code, and the hooks are still there."""
        for add in self._on_failure if self.live else ():
            with self.guard:
                add()

    def close(self, failure: Failure | None) -> None:
        if self._open:
            self._segment.failure = failure
            self._end_segment()
        self._catch_up()
        self._close()
        self.stops.release()

    def release(self) -> None:
        """Let go of the user's objects, without waiting for a collection."""
        self.trace.release()
        self.sites.release()
        while self._on_release:
            self._on_release.pop()()

    def _close(self) -> None:
        self.live = self._open = self.tracing = False

    def _end_segment(self) -> None:
        segment = self._segment
        if segment.update:
            self.tracing &= self.clock.note_update(segment)
            if self.peers:
                self.peers.complete(segment.update)
        if self.tracing:
            if segment.passes and not self.stops.pending:
                self._untraced(self._after_gradient, segment)
            if not (self.light and not self.peers and self._calm.admit(segment, self.lagging)):
                self._catch_up()
                self._untraced(self._hand_in, [segment])
        self._begin_segment()
        if segment.update and self.peers:
            self.peers.confer(segment.update)

    def _catch_up(self) -> None:
        if self._calm.waiting:
            with self.lag():
                self._untraced(self._hand_in, self._calm.take())

    def _hand_in(self, segments: Iterable[Segment]) -> None:
        trace, stops = self.trace, self.stops
        for segment in segments:
            trace.add(segment)
            stops.order(None if stops.pending else self._examine(trace))
            trace.age()

    def _untraced(self, action: Callable[..., None], *args: object) -> None:
        """The probe runs ops too."""
        before = self.tracing, self._examining
        self.live, self.tracing, self._examining = False, False, True
        try:
            action(*args)
        except Exception as fault:
            self.give_up(fault)
        finally:
            self.tracing, self._examining = before[0] and self._open, before[1]
            self.live = self._open and not (self._examining or self._paused)

    def _begin_segment(self) -> None:
        self._segment = Segment(self.trace.now)
        self.segment_number += 1
        self._reserved = self._untracked_run = 0
        self._snapshot_due = None
        self.tracing = self._open and self.clock.is_wanted
