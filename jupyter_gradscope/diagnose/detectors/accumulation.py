"""Gradients that are accumulated in half precision, until the total absorbs the next batch's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...trace import Array, Change, Pass, Phase, Trace, Variable, probe
from ...trace.dtypes import spacing
from ...trace.shadow import sample
from ...trace.statistics import length
from .. import thresholds, wording
from ..diagnosis import Diagnosis, Explanation, Kind, Mechanism, Severity
from ..precision.parting import off_by
from .detector import Detector

#: The parameters that are followed; every one of them has the same number of terms.
_FOLLOWED = 4
#: The steps that are looked at.
_STEPS = 2


@dataclass
class _Total:
    """Samples of one parameter's gradient, added up in two ways."""

    dtype: str
    exact: Array
    rounded: Array
    count: int = 1

    def add(self, term: Array) -> None:
        gap = spacing(self.rounded + term, self.dtype)
        self.rounded = np.round((self.rounded + term) / gap) * gap
        self.exact, self.count = self.exact + term, self.count + 1

    @property
    def error(self) -> float:
        return _distance(self.rounded, self.exact)

    def spoils(self, change: Change) -> bool:
        """A total that was kept in another way does not round as this one does."""
        applied = (
            probe.array(change.gradient) if self.error > thresholds.PARTED[self.dtype] else None
        )
        if applied is None or sample(applied).shape != self.rounded.shape:
            return False
        return _distance(sample(applied), self.rounded) < self.error / 10


def _distance(got: Array, wanted: Array) -> float:
    return length(got - wanted) / (length(wanted) or np.inf)


@dataclass(frozen=True)
class Absorbed:
    variable: Variable
    total: _Total

    def explain(self) -> Explanation:
        total = self.total
        return Explanation(
            f"Digits lost where gradients are accumulated in {total.dtype}",
            [
                f"The gradients of {total.count:,} batches are added up in {total.dtype}, whose "
                f"spacing near the total outgrows them. For {wording.codes([self.variable.name])}, "
                f"what the optimizer got is {off_by(total.error)}, against their sum in float64."
            ],
            "Keep the weights, and so their gradients, in float32; or add each batch's gradient to "
            "a float32 copy.",
        )


class Accumulation(Detector):
    def __init__(self) -> None:
        self._totals: dict[Variable, _Total] = {}
        self._call: Pass | None = None
        self._found: Diagnosis | None = None

    def note(self, trace: Trace) -> None:
        segment = trace.latest
        if segment.moment.updates >= _STEPS or self._found:
            return
        with np.errstate(all="ignore"):
            for call in segment.passes:
                self._add(call)
            if segment.update and self._call:
                totals, self._totals = self._totals, {}
                changes = (c for c in segment.update.changes if c.variable in totals)
                if change := next((c for c in changes if totals[c.variable].spoils(c)), None):
                    self._found = Diagnosis(
                        Kind.PRECISION,
                        Severity.WARNING,
                        Phase.BACKWARD,
                        Mechanism.ABSORBED_BATCHES,
                        segment.moment,
                        self._call.site,
                        "backward",
                        Absorbed(change.variable, totals[change.variable]),
                    )

    def conclude(self, trace: Trace, found: Sequence[Diagnosis]) -> list[Diagnosis]:
        return [self._found] if self._found else []

    def _add(self, call: Pass) -> None:
        for target, gradient in call.gradients:
            variable = target.variable
            is_followed = variable in self._totals or len(self._totals) < _FOLLOWED
            if not (variable and is_followed and target.dtype in ("float16", "bfloat16")):
                continue
            if (numbers := probe.array(gradient)) is not None:
                term, self._call = sample(numbers), call
                if variable in self._totals:
                    self._totals[variable].add(term)
                else:
                    self._totals[variable] = _Total(target.dtype, term, term)
