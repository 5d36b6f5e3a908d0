"""Diagnoses each segment as it ends, and repairs what it finds while the numbers are there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..capture.core.recorder import Guard
from ..diagnose import Diagnosis, Examiner, Kind, Mechanism, Severity
from ..report.operands import Sighting, sight
from ..trace import Trace

if TYPE_CHECKING:
    from ..repair import Fix


class Faults:
    """Our own failures. Each costs only the part of the check that it happens in."""

    def __init__(self) -> None:
        self.first: Exception | None = None

    def contained(self) -> Guard:
        return Guard(self.note)

    def note(self, fault: Exception) -> None:
        self.first = self.first or fault


class Analysis:
    """`repair` is slow to import, so that waits until there is something to repair."""

    def __init__(self, numeric: bool, watching: bool, faults: Faults) -> None:
        #: Everything found so far, in order of time, with its fixes.
        self.found: dict[Diagnosis, Sequence[Fix]] = {}
        self.sightings: dict[Diagnosis, Sighting] = {}
        self._notes: list[Diagnosis] = []
        self._examiner = Examiner(numeric, watching)
        self._faults = faults

    @property
    def fresh(self) -> list[Diagnosis]:
        """What showed in the latest examination, for the first time or again."""
        return self._examiner.fresh

    @property
    def damage(self) -> Diagnosis | None:
        """The cause of a fresh NaN or inf that matters, which may be a divergence."""
        errors = (each for each in self.fresh if each.severity is Severity.ERROR)
        return next((e for e in errors if e.kind is Kind.NONFINITE or e.ends_in_damage), None)

    @property
    def diverged(self) -> bool:
        """Whether the weights may be ruined even though they are finite."""
        exploding = (each for each in self.found if each.kind is Kind.EXPLODING)
        return any(
            each.severity is Severity.ERROR or each.mechanism is Mechanism.STEP_SIZE
            for each in exploding
        )

    def examine(self, trace: Trace) -> None:
        if new := self._examiner.examine(trace):
            trace.pin()
            self._repair(new, trace)
        if not all(call.light for call in trace.latest.passes) and trace.has_new_course:
            with self._faults.contained():
                from .. import repair

                notes = repair.fragile(trace, list(self.found))
                self._notes += notes
                self.found.update(notes)
                self.sightings.update({note: sight(note, trace) for note in notes})

    def forget_damage(self) -> None:
        self._examiner.forget_damage()

    def conclude(self, trace: Trace) -> list[Diagnosis]:
        """Everything that is worth reporting, the cause first."""
        ranked = list(self.found)
        with self._faults.contained():
            ranked = self._examiner.conclude(trace)
            self._repair(ranked, trace)
            if self._notes:
                from .. import repair

                ranked = [*ranked, *(n for n in self._notes if not repair.superseded(n, ranked))]
        return ranked

    def _repair(self, diagnoses: Sequence[Diagnosis], trace: Trace) -> None:
        for diagnosis in diagnoses:
            if diagnosis not in self.found:
                self.found[diagnosis] = ()
                with self._faults.contained():
                    self.sightings[diagnosis] = sight(diagnosis, trace)
                with self._faults.contained():
                    from .. import repair

                    self.found[diagnosis] = repair.propose(diagnosis, trace)
