"""Runs the detectors, and keeps one diagnosis for each cause."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..trace import Segment, Trace, Update
from . import hindsight, ranking, thresholds, trials
from .detectors import DETECTORS, NUMERIC, NUMERIC_NOTES, nonfinite
from .detectors.detector import Detector
from .diagnosis import Diagnosis, Kind, Mechanism, Severity
from .walks import blocks, paths

#: A fault at more places than this adds nothing to what the first ones say.
MAX_FINDINGS = 20


class Examiner:
    def __init__(self, numeric: bool, watching: bool) -> None:
        kinds = (*NUMERIC, *DETECTORS, *NUMERIC_NOTES) if numeric else DETECTORS
        self._detectors = [kind() for kind in kinds if kind.in_watch or not watching]
        self._noting = [
            each.note for each in self._detectors if type(each).note is not Detector.note
        ]
        self._watching = watching
        #: The causes that showed in the latest examination, for the first time or again.
        self.fresh: list[Diagnosis] = []
        self._found: list[Diagnosis] = []
        #: The cause of the latest NaN or inf that did damage.
        self._damage: Diagnosis | None = None
        #: A bad output of a long forward run, which is damage only if no gradient call follows.
        self._early_output: list[Diagnosis] = []
        #: Causes at a point that a hand-written loop may only have been trying.
        self._proposals: list[Diagnosis] = []
        #: Whether such a loop has been seen to reject one.
        self._by_hand = False

    def examine(self, trace: Trace) -> list[Diagnosis]:
        """The new causes in the segment that has just ended."""
        damage, self.fresh = self._damage, []
        segment = trace.latest
        for note in self._noting:
            note(trace)
        if self._proposals:
            self._settle_proposals(trace)
        # A check's update shows whether a large gradient was clipped, or came from another rank.
        telling = not self._watching and segment.update and (self._found or segment.update.shared)
        routine = not telling and _is_routine(segment)
        # A spike in the first calls shows only by the ordinary call that follows it.
        if routine and trace.pass_count > thresholds.EARLY_CALLS:
            return []
        # Once the weights are spoiled everything is NaN, and none of it is news.
        spoiled = damage and (damage.spoiled_at or damage.mechanism is Mechanism.SPOILED_BEFORE)
        if spoiled and not segment.alarm:
            return []
        known = set(self._found)
        with np.errstate(all="ignore"):
            for detector in self._detectors:
                self._admit(trace, detector.examine(trace))
            if not (trace.pass_count or self._early_output):
                self._early_output = list(nonfinite.detect_in_outputs(trace, ended=False))
        if update := segment.update:
            self._follow_into(trace, update)
        return [diagnosis for diagnosis in self._found if diagnosis not in known]

    def conclude(self, trace: Trace) -> list[Diagnosis]:
        """All causes, ranked, with those that only the end of a run can show."""
        with np.errstate(all="ignore"):
            if trace.segments and not trace.pass_count and not self._found:
                outputs = self._early_output or nonfinite.detect_in_outputs(trace, ended=True)
                self._admit(trace, outputs)
            for diagnosis in self._found:
                hindsight.revise(trace, diagnosis)
            # After a NaN, or a backward pass that broke off, the last step says nothing.
            broken = self._damage or any(d.kind is Kind.AUTOGRAD_ERROR for d in self._found)
            for detector in self._detectors if trace.segments and not broken else ():
                self._admit(trace, detector.conclude(trace, list(self._found)), concluding=True)
        return ranking.rank(self._found)

    def forget_damage(self) -> None:
        """The model has been put back as it was before the latest damage."""
        if self._damage:
            self._damage.spoiled_at, self._damage.undone = None, True

    def _admit(
        self, trace: Trace, candidates: Iterable[Diagnosis], concluding: bool = False
    ) -> None:
        for candidate in candidates:
            if not concluding and trials.may_be_one(candidate) and self._is_trying(trace):
                candidate.at_trial, candidate.severity = True, Severity.NOTE
            self._found = [d for d in self._found if not ranking.foreshadows(d, candidate)]
            # What merely inherits NaN has it from the latest damage, not from the first.
            known = sorted(self._found, key=lambda d: d is not self._damage)
            cause = next((d for d in known if ranking.same_cause(d, candidate)), None)
            if cause:
                repeated = cause.moment.rounds < candidate.moment.rounds and trace.latest.passes
                same_line = cause.site.span == candidate.site.span
                cause.count += bool(repeated) and same_line and cause.kind is not Kind.MISUSE
            elif (
                candidate.kind is Kind.NONFINITE
                and not candidate.at_trial
                and (cause := ranking.explosion_behind(trace, self._found, candidate))
            ):
                hindsight.absorb(trace, cause, candidate)
            elif len(self._found) < MAX_FINDINGS:
                cause = candidate
                self._found.append(candidate)
                candidate.explanation  # noqa: B018  (written now, while the numbers are there)
                if trials.is_proposal(trace, candidate):
                    self._proposals.append(candidate)
            if cause:
                cause.last_seen, cause.undone = trace.latest.moment, False
                cause.exploded |= cause.kind is Kind.MISUSE and candidate.kind is Kind.EXPLODING
            if cause and cause.site.span == candidate.site.span:
                ranking.add_ranks(cause, candidate)
            if cause and cause.op and candidate.op and blocks.are_twins(cause.op, candidate.op):
                cause.modules |= candidate.modules or blocks.failing_alike(trace, candidate)
            self.fresh += [cause] if cause else []
            if candidate.kind is Kind.NONFINITE and not candidate.at_trial:
                self._damage = cause or self._damage

    def _is_trying(self, trace: Trace) -> bool:
        accounts = trace.ledger.accounts.values()
        by_hand = self._by_hand and not any(account.optimizer for account in accounts)
        return by_hand or trials.is_under_way(trace)

    def _settle_proposals(self, trace: Trace) -> None:
        """The first sound call after a bad one shows whether the loop has left that point."""
        for call in filter(trials.is_sound, trace.latest.passes):
            for failed in self._proposals:
                if trials.was_left(trace, failed, call):
                    failed.at_trial, failed.spoiled_at, self._by_hand = True, None, True
                    self._damage = None if self._damage is failed else self._damage
            self._proposals = []

    def _follow_into(self, trace: Trace, update: Update) -> None:
        spoiled = any(not c.after.finite for c in nonfinite.spoiled_by(update) if c.after)
        # L-BFGS moves the weights between calls of its closure, before its update is recorded.
        if self._damage and (spoiled or any(c.after and c.after.has_nan for c in update.changes)):
            self._damage.spoiled_at = trace.latest.moment
            self.fresh.append(self._damage)
        applied = paths.largest(change.gradient for change in update.changes)
        for diagnosis in self._found:
            if diagnosis.call and diagnosis.moment.updates == trace.latest.moment.updates:
                computed = paths.largest(gradient for _, gradient in diagnosis.call.gradients)
                scale = diagnosis.call.scale or 1
                diagnosis.clipped = 0 < applied * thresholds.DIVERGED_GRADIENT < computed / scale


def _is_routine(segment: Segment) -> bool:
    """Whether its light calls and its update hold nothing worth a second look."""
    if segment.ops or segment.failure or segment.alarm:
        return False
    if any(call.lost or not call.light for call in segment.passes):
        return False
    return not (segment.update and nonfinite.spoiled_by(segment.update))
