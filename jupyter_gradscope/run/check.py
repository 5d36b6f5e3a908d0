"""One check from start to finish: capture, diagnose, repair, report."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from contextlib import ExitStack
from types import TracebackType
from typing import ClassVar

from .. import capture
from ..capture.core.state import Role
from ..capture.core.stopping import Halt
from ..diagnose import Diagnosis, Mechanism, Triage
from ..errors import GradientError, warn_of
from ..public_report import Report
from ..report.build import Circumstances, fill
from ..restore import Keeper, Ticket
from ..restore.snapshot import Snapshot
from ..source import STAND_IN, Span, cells, is_own, is_users
from ..source.positions import name_reloaded_files
from ..trace import Failure, Segment, Trace
from .analysis import Analysis, Faults
from .gaps import shortfalls
from .steps import describe_gap
from .stops import StopLog

#: The checks in progress. Only the last, the innermost, is attached to the frameworks.
_running: list[Check] = []
#: Such code goes on under other callers than those that began it.
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

NESTED = "Part of the code ran under a nested check, and is covered by that one's report only."
REWIND = (
    "An earlier check still holds them as they were before. Rewind them, with the panel's button "
    "or report.restore(), and check again."
)


class Check:
    """The context manager that `check` returns. The magics call `begin` and `end` themselves."""

    #: The report of the check that ended last, which `%gradfix` works from.
    latest: ClassVar[Report | None] = None

    def __init__(self, stop: bool, numeric: bool, steps: slice | None, light: bool = False) -> None:
        self.report = Report()
        #: The reports of the checks that took over from this one for a while.
        self.nested: list[Report] = []
        self._stopping = stop
        self._stops: StopLog
        #: The exception of the latest stop.
        self._stopped: GradientError | None = None
        self._steps = steps
        self._numeric = numeric
        self._first_cell = cells.position()
        self._light = light
        self._faults = Faults()
        self._analysis = Analysis(numeric, light, self._faults)
        self._keeper = Keeper()
        self._keeper_failed = False
        self._recorder: capture.Recorder
        self._hooks = ExitStack()
        self._thread: int | None = None

    def __enter__(self) -> Report:
        self.begin()
        frame = sys._getframe(1)
        if is_users(frame.f_code.co_filename) and not frame.f_code.co_flags & _RESUMABLE:
            self._recorder.sites.outermost = frame
        return self.report

    def __exit__(
        self, kind: object, error: BaseException | None, entry: TracebackType | None
    ) -> None:
        if stopped := self.end(error):
            raise stopped

    @property
    def found(self) -> list[Diagnosis]:
        """So far, in order of time."""
        return list(self._analysis.found)

    @property
    def trace(self) -> Trace:
        return self._recorder.trace

    def forgo_restore(self) -> None:
        """Save the time and memory of copying the model, where nobody could ask for it back."""
        self._keeper.decline("no snapshot is taken on the command line or in a test")

    def begin(self) -> None:
        if self._thread is not None:
            raise RuntimeError("A check runs once. Call check() again for another.")
        self._thread = threading.get_ident()
        self._stops = StopLog()
        self._recorder = capture.Recorder(
            self._examine,
            self._before_change,
            self._steps,
            stopping=self._stopping,
            light=self._light,
            numeric=self._numeric,
            triage=Triage(),
            after_gradient=self._note_position,
        )
        if _running and _running[-1]._thread != self._thread:
            self._recorder.add_blind_spot(
                "Nothing was checked, because a check was already running in another thread."
            )
            self.report.incomplete = True
            return
        if _running:
            _running[-1]._make_way()
        for outer in _running:
            outer.nested.append(self.report)
        _running.append(self)
        try:
            self._attach()
        except BaseException:  # an interrupt, after which no caller will end this check
            self._leave()
            raise

    def end(self, error: BaseException | None) -> GradientError | None:
        """Remove the hooks and fill the report. Returns a stop that is still to be raised."""
        recorder, trace, faults = self._recorder, self._recorder.trace, self._faults
        unchecked = None
        try:
            failure = None
            with faults.contained():
                failure = self._failure(error)
            if failure:
                recorder.add_unfinished()
            self._detach()
            with faults.contained():
                recorder.close(failure)
                if error is None:
                    recorder.clock.finish()
                trace.finish()
            ranked = self._analysis.conclude(trace)
            if self._stopping and not self._stops.latest and (cause := self._fatal()):
                self._halt(cause, trace.step_of(trace.latest.moment))
            self._keep_snapshot()
            with faults.contained():
                unchecked = self._add_gaps()
            self._add_blind_spots()
            with faults.contained():
                self._offer_rewind(ranked)
                raised = self._stopped and self._stopped.__traceback__ is not None
                self._fill(ranked, caught=bool(raised) and error is None)
        finally:
            Check.latest = self.report
            recorder.release()
            self._leave()
        if fault := recorder.fault or faults.first:
            self.report.incomplete = True
            self.report.blind_spots += ("jupyter-gradscope itself failed; see the CaptureWarning.",)
            warn_of(fault)
        elif unchecked:
            warn_of(unchecked)
        pending = self._stopped and self._stopped.__traceback__ is None and error is None
        return self._stopped if pending else None

    def _attach(self) -> None:
        with self._faults.contained():
            if (shell := cells.running_shell()) and shell.find_line_magic("autoreload"):
                name_reloaded_files()  # which searches the heap
            capture.attach(self._recorder, self._hooks)

    def _detach(self) -> None:
        with self._faults.contained():
            self._hooks.close()

    def _make_way(self) -> None:
        self._detach()
        self._recorder.add_blind_spot(NESTED)

    def _leave(self) -> None:
        self._detach()
        if self in _running:
            innermost = _running[-1] is self
            _running.remove(self)
            if innermost and _running:
                _running[-1]._attach()

    def _note_position(self, segment: Segment) -> None:
        if self._stopping:
            recorder = self._recorder
            site = None if recorder.lagging else segment.passes[-1].site
            with self._faults.contained():
                step = recorder.trace.step_of(segment.moment)
                self._stops.note_gradient(step, site, self._keeper.step)

    def _examine(self, trace: Trace) -> Halt | None:
        self._analysis.examine(trace)
        if not (self._stopping and self._analysis.fresh and (cause := self._fatal())):
            return None
        if (stop := self._stops.latest) and not stop.is_intact and not trace.latest.alarm:
            return None  # the model was not put back, so this is the same damage again
        halt = functools.partial(self._halt, cause, trace.step_of(trace.latest.moment))
        return Halt(halt, "" if cause.mechanism is Mechanism.ARRIVAL else str(cause))

    def _fatal(self) -> Diagnosis | None:
        return self._analysis.damage

    def _halt(self, cause: Diagnosis, step: int) -> GradientError:
        """Have the model put back, and prepare the exception."""
        rescue = None
        with self._faults.contained():
            rescue = self._recorder.stops.roll_back()
        stop = self._stops.add(cause, step, rescue)
        if stop.is_intact:
            self._analysis.forget_damage()
        told = self._stops.account([], self.trace, self._keeper.step, caught=False) or stop
        outcome = told._replace(skipped=()).outcome
        self._stopped = GradientError(f"{cause}. {outcome}", self.report)
        # The user's code may catch the error and read its report before the check ends.
        with self._faults.contained():
            self._fill(self._analysis.conclude(self.trace), caught=False)
        return self._stopped

    def _fill(self, ranked: list[Diagnosis], caught: bool) -> None:
        recorder, found, sightings = self._recorder, self._analysis.found, self._analysis.sightings
        kept_step = self._keeper.step
        stop = self._stops.account(ranked, self.trace, kept_step, caught)
        if stop:
            self.report.ending = stop.headline
            self.report.resume_at = stop.resume_point.position if stop.resume_point else ""
            if stop.resume_point:
                kept_step = None  # the stop names the one place to go on from
        kept_at = "" if kept_step is None else self._stops.start_of(kept_step).position
        circumstances = Circumstances(recorder.light, stop, kept_step, recorder.place, kept_at)
        fill(self.report, self.trace, ranked, found, sightings, circumstances)

    def _offer_rewind(self, ranked: list[Diagnosis]) -> None:
        """Weights that came spoiled need no rebuilding while an earlier check's copy is held."""
        spoiled = [each for each in ranked if each.mechanism is Mechanism.SPOILED_BEFORE]
        if not (spoiled and (snapshot := Snapshot.current)):
            return
        weights = [(o, e) for o, e in snapshot.living() if e.healthy and e.part.role is Role.WEIGHT]
        # A stop may have come before the keeper was shown the model.
        if self.report._ticket.refusal and any(not e.part.is_finite(o) for o, e in weights):
            self.report._ticket = ticket = Ticket(refusal=None)
            snapshot.tickets.add(ticket.number)
            snapshot.heirs.add(ticket.number)
            snapshot.seal()
        if self.report._ticket.number in snapshot.heirs:
            for each in spoiled:
                each.advice = REWIND

    def _before_change(self, framework: str, thing: object) -> None:
        if not self._keeper_failed:
            try:
                self._keeper.note(framework, thing)
            except Exception as fault:
                self._keeper_failed = True
                self._faults.note(fault)

    def _keep_snapshot(self) -> None:
        if self._recorder.device_lost:
            self.report._ticket = Ticket(refusal="a device-side assert has made the GPU unusable")
            return
        # Half a model is worse than none.
        self.report._ticket = Ticket(refusal="jupyter-gradscope itself failed during the check")
        if not (self._recorder.fault or self._keeper_failed):
            with self._faults.contained():
                self.report._ticket = self._keeper.finish(self._analysis.diverged)

    def _failure(self, error: BaseException | None) -> Failure | None:
        if not isinstance(error, Exception) or isinstance(error, GradientError):
            return None
        spans, entry = [], error.__traceback__
        while entry is not None:
            code = entry.tb_frame.f_code
            if not is_own(code.co_filename) and code.co_name != STAND_IN:
                spans.append(Span.at(code, entry.tb_lasti, entry.tb_frame.f_globals))
            entry = entry.tb_next
        site = self._recorder.sites.from_spans(spans[::-1])
        return Failure(site, f"{type(error).__name__}: {error}")

    def _add_gaps(self) -> Exception | None:
        """Name the hooks that were off. Returns the reason if that leaves the check incomplete."""
        coverage = self._recorder.coverage
        self.report.incomplete |= coverage.has_missed_gradients and not self.trace.pass_count
        if not coverage.gaps:
            return None
        found = shortfalls(self._recorder, self._numeric, self._first_cell)
        for sentence, fault in found:
            self._recorder.add_blind_spot(sentence)
            self.report.incomplete |= fault is not None
        return next((fault for _, fault in found if fault), None)

    def _add_blind_spots(self) -> None:
        recorder, trace = self._recorder, self._recorder.trace
        if recorder.fault or self.report.incomplete:
            return
        if gap := describe_gap(self._steps, trace.step_count, bool(trace.now.updates)):
            recorder.add_blind_spot(gap)
        elif not trace.pass_count:
            if recorder.light:
                sentence = "No gradient was computed, and a watch checks only steps that have one."
            elif trace.op_count:
                sentence = "No gradient was computed, so only forward values were checked."
            else:
                sentence = (
                    "No PyTorch, TensorFlow or JAX op was seen, and no gradient was computed."
                )
            recorder.add_blind_spot(sentence)
