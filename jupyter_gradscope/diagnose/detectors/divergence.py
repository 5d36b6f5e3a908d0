"""A step size that overshoots, so that loss and gradient grow from step to step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...trace import Course, Phase, Point, Round, TensorKey, Trace, Update, Value, probe
from .. import progress, thresholds, wording
from ..diagnosis import Diagnosis, Explanation, Kind, Mechanism, Severity
from ..walks import flow, paths
from ..wording import number


@dataclass(frozen=True)
class Overshoot:
    start: Point
    now: Point
    update: Update
    is_uphill: bool
    #: The parameter whose gradient has grown most, with that gradient.
    leader: tuple[Value, Value] | None
    #: The parameter that the last step moved furthest.
    thrown: Value | None
    largest_data: Value | None

    def explain(self) -> Explanation:
        story, data = _story(self.start, self.now), self.largest_data
        optimizer = wording.sentence(wording.optimizer(self.update))
        if self.is_uphill:
            sentences = [
                story,
                f"{optimizer} moves the weights along the gradient, which is uphill.",
            ]
            title = "Divergence: the update has the wrong sign"
            return Explanation(title, sentences, "Subtract the gradient.")
        settings = self.update.settings_of(self.thrown.variable if self.thrown else None)
        given = [f"{key}={number(x)}" for key in ("lr", "momentum") if (x := settings.get(key))]
        sentences = [story, f"{optimizer}{f' ({wording.listed(given)})' * bool(given)} overshoots."]
        sentences += [_where_it_grew(*self.leader)] if self.leader else []
        title = "Divergence: the step size is too large"
        if data is None or data.largest < thresholds.UNSCALED:
            advice = "Lower the learning rate, tenfold to begin with, or warm it up."
            return Explanation(title, sentences, advice)
        sentences.append(
            f"The data is not scaled ({wording.extent(data)}), and the largest stable rate falls "
            "with the square of its size."
        )
        advice = "Standardise the data, or lower the learning rate."
        return Explanation(f"{title} for unscaled data", sentences, advice)


def diagnose(trace: Trace, course: Course) -> Diagnosis | None:
    """Looks at the course's latest call, whose numbers are still there."""
    latest = course.recent[-1]
    update = next((s.update for s in reversed(trace.segments) if s.update), None)
    if update is None or not progress.step_count(course):
        return None
    growth = _growth_of_weights(course, update)
    if not math.isfinite(latest.point.gradient_norm):
        # One enormous step can overflow the very next loss, with no growth to be seen before.
        if growth <= thresholds.SPIKE:
            return None
    elif not (has_grown(course) and (growth > thresholds.THROWN or _step_raised_loss(course))):
        return None
    start = _onset(course)
    is_uphill = _last_move(course).alignment > thresholds.UPHILL
    leader, data = _leader(course), _largest_data(latest)
    thrown = _moved_furthest(update) or (leader[0] if leader else None)
    return Diagnosis(
        Kind.EXPLODING,
        Severity.WARNING,
        Phase.UPDATE,
        Mechanism.STEP_SIZE,
        start.moment,
        update.source,
        update.optimizer or "update",
        Overshoot(start, latest.point, update, is_uphill, leader, thrown, data),
        subject=thrown,
        call=latest.call,
        update=update,
    )


def _moved_furthest(update: Update) -> Value | None:
    moves = [
        (change.size or abs(after.high - before.high) + abs(after.low - before.low), after)
        for change in update.changes
        if (before := change.before) and (after := change.after) and after.finite and after.variable
    ]
    return max(moves, key=lambda move: move[0])[1] if moves else None


class _Move(NamedTuple):
    """The last step of the weights, as dot products with the gradients on either side of it."""

    before: float
    after: float
    #: The cosine between the step and the gradient that it was taken for.
    alignment: float
    #: Whether it covers every parameter; large ones are not kept.
    whole: bool


def _last_move(course: Course) -> _Move:
    earlier, latest = (round_.call for round_ in course.recent)
    now = {target.variable: (target, gradient) for target, gradient in latest.gradients}
    products, whole = np.zeros(4), True
    for target, gradient in earlier.gradients:
        if gradient is None or target.variable is None or target.variable not in now:
            continue
        arrays = [probe.array(value) for value in (target, gradient, *now[target.variable])]
        known = [a.real.astype(float).ravel() for a in arrays if a is not None]
        if len(known) < len(arrays) or len({a.size for a in known}) > 1:
            whole = False
            continue
        start, slope, end, next_slope = known
        step = end - start
        products += (step @ slope, step @ next_slope, step @ step, slope @ slope)
    before, after, moved, steep = products.tolist()
    alignment = before / math.sqrt(moved * steep) if moved * steep else 0.0
    return _Move(before / (earlier.scale or 1), after / (latest.scale or 1), alignment, whole)


def _step_raised_loss(course: Course) -> bool:
    """Whether the update explains the rise, which a harder batch or a new term would not.

    Where the loss is convex along the step, the slope at its end accounts for all of the rise.
    """
    before, now = (round_.point.loss for round_ in course.recent)
    if before is None or now is None or now <= before:
        return False
    if any(round_.call.light for round_ in course.recent):
        # With no gradients to go by, only a steady climb tells. A replay is the better witness.
        losses = progress.losses(course.points[-thresholds.EARLY_CALLS :])
        return bool(course.recent[-1].call.lost) and all(
            0 < thresholds.CLIMB * earlier < later for earlier, later in pairwise(losses)
        )
    move = _last_move(course)
    return move.after > thresholds.EXPLAINED * (now - before) if move.whole else move.after >= 0


def has_grown(course: Course) -> bool:
    """Whether loss and gradient are far above their early level, and got there quickly."""
    now, early = course.points[-1], progress.early_points(course)
    floor = progress.level(progress.gradient_norms(early))
    if now.loss is None or not 0 < thresholds.DIVERGED_GRADIENT * floor < now.gradient_norm:
        return False
    recent = course.points[-thresholds.RECENT_CALLS :][: len(early)]
    # A signed loss may start near 0 by cancellation, so its early level is its largest.
    losses = progress.losses(early)
    signed = min(progress.losses(course.points[-thresholds.RECENT_CALLS :]), default=0) < 0
    start = max(1.0, *map(abs, losses)) if signed and losses else progress.level(losses)
    before = max(start, progress.level(progress.losses(recent)))
    return 0 < thresholds.DIVERGED_LOSS * before < now.loss


def _growth_of_weights(course: Course, update: Update) -> float:
    if len(course.recent) < 2:
        return 1.0
    if any(round_.call.light for round_ in course.recent):
        before = paths.largest(change.before for change in update.changes)
        now = paths.largest(change.after for change in update.changes)
    else:
        before, now = (paths.largest(t for t, _ in r.call.gradients) for r in course.recent)
    return now / before if before > 0 and math.isfinite(now) else 1.0


def _onset(course: Course) -> Point:
    """The last call before the loss left its ordinary level."""
    recent = course.points[-thresholds.RECENT_CALLS : -1]
    early = abs(course.points[0].loss or 0)
    calm = [point for point in recent if abs(point.loss or 0) <= early]
    return calm[-1] if calm else recent[0]


def _story(start: Point, now: Point) -> str:
    steps = wording.counted(now.moment.updates - start.moment.updates, "step")
    return (
        f"In {steps} the loss went from {number(start.loss or 0)} to {number(now.loss or 0)}, and "
        f"the gradient's norm from {number(start.gradient_norm)} to {number(now.gradient_norm)}."
    )


def _leader(course: Course) -> tuple[Value, Value] | None:
    found = [(t, g) for t, g in course.recent[-1].call.gradients if g and g.finite and t.variable]
    earlier = [s for s in course.snapshots[:1] if s.moment < course.points[-1].moment]
    first = earlier[0].readings if earlier else {}

    def rise(pair: tuple[Value, Value]) -> float:
        reading = first.get(TensorKey(pair[0].variable))
        return pair[1].largest - (reading.gradient.largest if reading and reading.gradient else 0)

    return max(found, key=rise, default=None)


def _where_it_grew(target: Value, gradient: Value) -> str:
    grew = f"The gradient grew most in {wording.name(target)}"
    numbers = probe.array(gradient)
    if numbers is None or numbers.size < 2:
        return f"{grew}."
    sizes = np.abs(numbers).ravel()
    top = [i for i in np.argsort(-sizes)[:3] if sizes[i] >= sizes.max() / 10]
    entries = [wording.index(np.unravel_index(i, numbers.shape)) for i in top]
    return f"{grew}, at {'entries' if len(entries) > 1 else 'entry'} {wording.listed(entries)}."


def _largest_data(latest: Round) -> Value | None:
    """The largest input that a parameter is multiplied by; large targets cannot destabilise."""
    inputs = [
        value
        for backward in latest.call.ops
        if backward.forward.name not in ("add", "sub")
        if any(flow.is_parameter(flow.before_moves(v)) for v in backward.forward.inputs)
        for value in backward.forward.inputs
        if value.floating
        and value.finite
        and not (value.tracked or value.literal or value.variable)
    ]
    return max(inputs, key=lambda value: value.largest, default=None)
