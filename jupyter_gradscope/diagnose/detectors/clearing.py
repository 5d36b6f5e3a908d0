"""Gradients that are not cleared between updates, or are cleared at another time too.

What an update applies is compared with what the gradient calls before it computed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...source import Site, place_of
from ...source.statements import clearing_between
from ...trace import Array, Change, Moment, Pass, Trace, Update, Value, Variable, probe
from ...trace.statistics import dot, length
from .. import thresholds, wording
from ..diagnosis import Diagnosis, Explanation, Mechanism, Severity
from ..walks import flow
from ..wording import number
from .detector import Detector, misuse

#: A few small parameters tell how a loop treats them all.
_WITNESSES = 32
_LARGEST_WITNESS = 2**16


@dataclass(frozen=True)
class NeverCleared:
    optimizer: str
    #: Norms, over the parameters that were compared.
    applied: float
    computed: float

    def explain(self) -> Explanation:
        return Explanation(
            "Gradients are not cleared between updates",
            [
                f"{wording.sentence(self.optimizer)} applies this step's gradient plus all that it "
                f"applied in the step before (a norm of {number(self.applied)} where the step's "
                f"own is {number(self.computed)}, in the parameters compared).",
                "Old gradients keep pushing, so the weights swing past every minimum.",
            ],
            "Clear the gradients once for each update, with `zero_grad()`.",
        )


@dataclass(frozen=True)
class OnlyTheLast:
    optimizer: str
    calls: int

    def explain(self) -> Explanation:
        return Explanation(
            "Accumulated gradients are cleared before they are applied",
            [
                f"This line runs {self.calls} times for each update, and {self.optimizer} applies "
                "only the last of those gradients. The other batches train nothing."
            ],
            "Clear the gradients after the update, and not for every batch.",
        )


@dataclass(frozen=True)
class GoneByTheUpdate:
    optimizer: str
    call: Site
    update: Site
    steps: int

    def explain(self) -> Explanation:
        return Explanation(
            "No gradient: it is cleared before the update",
            [
                f"Gradients are computed at {place_of(self.call.span)}, but {self.optimizer} found "
                f"none in any of its {self.steps:,} steps at {place_of(self.update.span)}."
            ],
            "Clear them after the step or before the backward pass, not between the two. "
            "`autograd.grad` leaves none in `.grad` at all.",
        )


class _Computed(NamedTuple):
    call: Pass
    weight: tuple[float, float]
    #: None where its numbers were not kept.
    gradient: Array | None


class Clearing(Detector):
    def __init__(self) -> None:
        self._computed: defaultdict[Variable, list[_Computed]] = defaultdict(list)
        self._applied: dict[Variable, Array] = {}
        self._matches: Counter[tuple[Site, Mechanism]] = Counter()
        self._found: list[Diagnosis] = []
        #: For each optimizer that has never had a gradient: its first update, and their count.
        self._blank: dict[Site, tuple[Moment, Update, int]] = {}
        self._fed: set[Site] = set()

    def note(self, trace: Trace) -> None:
        segment = trace.latest
        if (update := segment.update) and update.site not in self._fed:
            self._note_blank(segment.moment, update)
        if segment.moment.updates >= thresholds.WIRING_UPDATES:
            return
        if trace.pass_count > thresholds.WIRING_CALLS:
            self._computed.clear()
            return
        for call in segment.passes:
            self._note_call(call)
        if update:
            self._compare(segment.moment, update)

    def examine(self, trace: Trace) -> list[Diagnosis]:
        found, self._found = self._found, []
        return found

    def conclude(self, trace: Trace, found: Sequence[Diagnosis]) -> Iterator[Diagnosis]:
        yield from self.examine(trace)
        for moment, update, count in self._blank.values():
            accounts = {c.variable: trace.ledger.of(c.variable) for c in update.changes}
            fed = {variable for variable, account in accounts.items() if account.nonzero_gradients}
            calls = (course.recent[-1].call for course in trace.courses.values())
            call = next((call for call in calls if fed & call.parameters), None)
            # Another optimizer, or this one at another line, may do the training.
            if call and count > 1 and all(accounts[variable].held == count for variable in fed):
                name = wording.optimizer(update)
                clearing = clearing_between(call.site, update.site)
                yield misuse(
                    Mechanism.CLEARED_EARLY,
                    moment,
                    clearing or update.site,
                    "zero_grad" if clearing else name,
                    GoneByTheUpdate(name, call.site, update.site, count),
                    severity=Severity.ERROR,
                    call=call,
                    update=update,
                )

    def _note_blank(self, moment: Moment, update: Update) -> None:
        if not update.optimizer or any(c.gradient and c.gradient.largest for c in update.changes):
            self._fed.add(update.site)
            self._blank.pop(update.site, None)
        elif not update.skipped:
            first, _, count = self._blank.get(update.site, (moment, update, 0))
            self._blank[update.site] = first, update, count + 1

    def _note_call(self, call: Pass) -> None:
        small = [(t, g) for t, g in call.gradients if g and t.size <= _LARGEST_WITNESS]
        witnesses = sorted(small, key=lambda pair: pair[0].size)[:_WITNESSES]
        found = _numbers(gradient for _, gradient in witnesses)
        for target, gradient in witnesses:
            if target.variable:
                unscaled = found[gradient] / (call.scale or 1) if gradient in found else None
                self._computed[target.variable].append(
                    _Computed(call, (target.low, target.high), unscaled)
                )

    def _compare(self, moment: Moment, update: Update) -> None:
        rows, calls = [], list[_Computed]()
        if update.skipped:
            self._computed.clear()
            return
        used = {c: _applied(c, update) for c in update.changes if c.variable in self._computed}
        found = _numbers(used.values())
        for change in update.changes:
            computed = self._computed.pop(change.variable, [])
            before = self._applied.pop(change.variable, None)
            gradients = [each.gradient for each in computed if each.gradient is not None]
            now = found.get(used.get(change)) if computed else None
            if now is None or len(gradients) < len(computed):
                continue
            if any(gradient.shape != now.shape for gradient in gradients):
                continue
            self._applied[change.variable] = now
            old = before if before is not None and before.shape == now.shape else 0 * now
            rows.append(np.stack([now, sum(gradients), gradients[-1], old]))
            calls = computed
        if not rows or update.shared:
            return
        applied, total, last, earlier = np.concatenate(rows, axis=1)
        if _is_share_of(applied, total):
            return
        name, call = wording.optimizer(update), calls[-1].call
        repeats = [each for each in calls if _is_same_loss(each.call, call)]
        evidence: NeverCleared | OnlyTheLast
        if earlier.any() and _is_share_of(applied, earlier + total):
            mechanism = Mechanism.NEVER_CLEARED
            evidence = NeverCleared(name, length(applied), length(total))
        # An optimizer that calls a closure again has moved the weights in between.
        elif len(repeats) > 1 == len({each.weight for each in repeats}) and (
            _shows_what_it_applies(update, call) and _is_share_of(applied, last)
        ):
            mechanism, evidence = Mechanism.CLEARED_TOO_OFTEN, OnlyTheLast(name, len(repeats))
        else:
            return
        self._matches[update.site, mechanism] += 1
        if self._matches[update.site, mechanism] == thresholds.WIRING_MATCHES:
            began = min(moment, Moment(1, 1))
            self._found.append(
                misuse(mechanism, began, call.site, "backward", evidence, call=call, update=update)
            )


def _shows_what_it_applies(update: Update, call: Pass) -> bool:
    """Of a JAX step, or a Keras optimizer that accumulates, only the last gradient is known."""
    sites = (site.library for site in (update.site, call.site))
    in_keras = any(library and "keras" in library.filename for library in sites)
    return bool(update.optimizer and update.groups) and not (update.pending or in_keras)


def _is_same_loss(a: Pass, b: Pass) -> bool:
    """Inside a library, the calls for an actor and for a critic have one site."""
    makers = [[root.producer and root.producer.site for root in call.roots] for call in (a, b)]
    return a.site is b.site and makers[0] == makers[1] and a.parameters == b.parameters


def _applied(change: Change, update: Update) -> Value | None:
    """A hand-written update reads it from outside, as it reads nothing else of that shape."""
    if update.optimizer or change.after is None:
        return change.gradient
    sources = flow.ancestors([change.after], lambda value: value.variable is None)
    outside = [
        v for v in sources if not (v.producer or v.literal) and v.shape == change.after.shape
    ]
    return outside[0] if len(outside) == 1 else None


def _numbers(values: Iterable[Value | None]) -> dict[Value | None, Array]:
    arrays = probe.arrays_of([value for value in values if value and value.finite])
    return {value: array.real.astype(float).ravel() for value, array in arrays.items()}


def _is_share_of(applied: Array, gradient: Array) -> bool:
    """Clipping and averaging shrink a gradient and keep its direction."""
    square = dot(gradient, gradient)
    factor = dot(applied, gradient) / square if square else 0.0
    if applied.size < thresholds.MIN_DIRECTION:
        factor = 1.0
    rest = length(applied - factor * gradient)
    close = thresholds.SAME_GRADIENT
    return 0 < factor < 1 + close and rest <= close * length(applied)
