"""NaN and inf: finds the damage, and has its cause traced back.

A non-finite value is no damage in itself. Masks, metrics and a loss scaler's overflows never reach
a loss, an applied gradient, a weight, a buffer or an exception, and so are never looked at.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...trace import (
    LIMITS,
    Change,
    Failure,
    Gradient,
    LightChanges,
    Op,
    Pass,
    Phase,
    Trace,
    Update,
    Value,
    vocabulary,
)
from .. import wording
from ..diagnosis import Diagnosis, Evidence, Explanation, Kind, Mechanism, Severity
from ..explain import reasons
from ..walks import backflow, flow, losses
from ..walks.masks import Masks
from ..wording import number
from . import arrivals
from .blame import blame_gradient, blame_value, diagnose_op
from .detector import Detector

_NUMERICAL_ERROR = re.compile(
    r"\b(nans?|inf|infs|infinite|infinity)\b|finite|converge|singular|positive.definite"
    r"|not invertible|between 0 and 1|invalid values|multinomial|ill-conditioned|FloatingPoint",
    re.IGNORECASE,
)
_TESTS_FOR_NAN = {"isnan", "isinf", "isfinite"}
#: Validating a distribution's arguments takes about this many ops before it raises.
_OPS_BEFORE_AN_EXCEPTION = 24
_OPS_TO_CLEAN_UP = 1_000


@dataclass(frozen=True)
class LeftOver:
    parameter: str
    gradient: Value

    def explain(self) -> Explanation:
        return Explanation(
            f"{wording.trouble(self.gradient)} weights, from a gradient that was left over",
            [
                f"The update used a gradient for `{self.parameter}` that was not finite, although "
                "every gradient computed here was."
            ],
            "Clear the gradients of earlier runs before the first backward pass.",
        )


@dataclass(frozen=True)
class SpoiledByOptimizer:
    update: Update
    change: Change

    def explain(self) -> Explanation:
        change, optimizer = self.change, self.update.optimizer or "the update"
        assert change.after is not None
        states = {f"optimizer state ({name})": value for name, value in change.state.items()}
        damaged = {"weights": change.after} | states
        what, value = next((what, value) for what, value in damaged.items() if not value.finite)
        largest = change.gradient.largest if change.gradient else 0.0
        settings = self.update.settings_of(change.variable)
        limits, eps = LIMITS[value.dtype], settings.get("eps")
        fact = (
            f"The gradient of `{change.variable.name}` was finite (up to {number(largest)}), but "
            f"{optimizer} left {wording.tally(value)} in its {what}."
        )
        if eps is not None and eps < limits.tiny * limits.eps / 2 and not change.after.finite:
            why = (
                f"In {value.dtype} its eps of {number(eps)} is 0, and so is the square of a small "
                "gradient, so it divides by 0."
            )
            advice = "Raise eps, or keep the weights in float32 and use mixed precision."
        elif largest * largest > limits.largest:
            why = f"That gradient, or its square, is beyond the range of {value.dtype}."
            advice = "Bring the gradient down, or keep the weights in a wider dtype."
        else:
            given = ", ".join(f"{key}={number(x)}" for key, x in settings.items())
            why = f"It ran with {given}." if given else ""
            advice = "Check its settings; if an earlier run spoiled its state, build it anew."
        title = f"{wording.trouble(value)} {what}, born in {optimizer}'s update"
        return Explanation(title, [fact, why] if why else [fact], advice)


@dataclass(frozen=True)
class RaisedOn:
    """An exception whose cause is a bad value."""

    error: str
    cause: Evidence

    def explain(self) -> Explanation:
        explanation = self.cause.explain()
        return explanation._replace(title=f"{self.error} on a {explanation.title}")


@dataclass(frozen=True)
class RaisedBy:
    error: str
    op: Op

    def explain(self) -> Explanation:
        return Explanation(
            f"{self.error}, raised by {self.op.name}", *reasons.error_reason(self.op)
        )


@dataclass(frozen=True)
class OutOfRange:
    error: str
    maker: Op

    def explain(self) -> Explanation:
        maker, values = self.maker, wording.extent(self.maker.outputs[0])
        return Explanation(
            f"{self.error} on a value out of range, born in {wording.op_name(maker)}",
            [f"{wording.op(maker)} gave {values}, which a check rejected."],
            "Map it into the range that is asked for, with a margin that cannot round away.",
        )


class NonFinite(Detector):
    in_watch = True

    def examine(self, trace: Trace) -> Iterator[Diagnosis]:
        segment = trace.latest
        for call in segment.passes:
            yield from _in_pass(trace, call, trust_scaler=True)
        yield from _in_unused_losses(trace)
        yield from _in_buffers(trace)
        if segment.update:
            yield from _in_update(trace, segment.update)
        if segment.failure:
            yield from _in_failure(trace, segment.failure)

    def conclude(self, trace: Trace, found: Sequence[Diagnosis]) -> Iterator[Diagnosis]:
        if trace.pass_count and (value := _given_up_on(trace)):
            yield blame_value(trace, value, "value")


def _given_up_on(trace: Trace) -> Value | None:
    """A NaN with a graph that the program read, just before it stopped computing gradients."""
    tail: list[Op] = []
    for segment in reversed(trace.segments):
        if segment.passes:
            break
        tail[:0] = segment.ops
    reading = _TESTS_FOR_NAN | {"item"}
    before = (op for segment in trace.segments if segment.passes for op in segment.ops)
    reads = [op for op in before if op.name in reading and op.inputs]
    for read in (op for op in tail if op.name in reading and op.inputs):
        value = read.inputs[0]
        if value.has_nan and value.size == 1 and value.tracked and value.variable is None:
            # A metric that is NaN now and then is printed, and the loop goes on.
            earlier = [op.inputs[0] for op in reads if op.site is read.site]
            if (read.name != "item" or earlier) and all(each.finite for each in earlier):
                return value
    return None


def detect_in_outputs(trace: Trace, ended: bool) -> Iterator[Diagnosis]:
    """Where no gradient was computed at all, the damage is in the values that nothing uses.

    Until the code has `ended`, those of the latest ops may still be cleaned up.
    """
    ops = trace.latest.ops
    consumers, masks = flow.consumers(ops), Masks()
    settled = ops if ended else ops[:-_OPS_TO_CLEAN_UP]
    has_model = any(value.variable for op in ops for value in op.inputs)
    for value in (value for op in reversed(settled) for value in op.outputs):
        used = any(result.floating for op in consumers[value] for result in op.outputs)
        if value.finite or used or masks.is_mask(value) or _was_rejected(value, ops, consumers):
            continue
        # Beside a model, what comes from it only through counts and comparisons is a metric.
        sources = flow.ancestors([value], lambda source: source.floating)
        if has_model and not any(source.variable for source in sources):
            continue
        diagnosis = blame_value(trace, value, "output")
        uninitialised = diagnosis.name.startswith("empty") and len(diagnosis.path) == 1
        if not uninitialised and (has_model or diagnosis.mechanism is Mechanism.VALUE):
            if not value.has_nan:
                diagnosis.severity = Severity.WARNING
            yield diagnosis
            return


def _was_rejected(value: Value, ops: list[Op], consumers: dict[Value, list[Op]]) -> bool:
    """An adaptive solver tests a bad step, drops it, and computes a good one at the same line."""
    maker = value.producer
    if maker is None or not any(op.name in vocabulary.DISCRETE for op in consumers[value]):
        return False
    latest = next(op for op in reversed(ops) if op.site is maker.site and op.name == maker.name)
    return all(result.finite for result in latest.outputs)


def _in_pass(trace: Trace, call: Pass, trust_scaler: bool) -> Iterator[Diagnosis]:
    if call.light:
        return
    masks = Masks()
    for root in call.roots:
        if not root.finite and (root.size == 1 or not masks.is_mask(root)):
            diagnosis = blame_value(trace, root, "loss")
            if call.scale and diagnosis.op is root.producer and diagnosis.name == "mul":
                continue  # the scale itself overflowed it
            diagnosis.call = call
            spoiled = (target for target, gradient in call.gradients if backflow.is_bad(gradient))
            diagnosis.reached = diagnosis.reached or [wording.plain_name(v) for v in spoiled]
            yield diagnosis
            return
    scaled = trust_scaler and losses.is_scaled(call)
    places = set()
    for birth in backflow.find_births(call):
        place = birth.backward.forward.site.span, birth.backward.forward.name
        if place not in places and not (scaled and backflow.is_mere_overflow(birth.backward)):
            yield blame_gradient(trace, call, birth)
        places.add(place)
    if call.reduced and not (places or scaled):
        yield arrivals.in_reduction(trace, call.reduced, call)


def _in_unused_losses(trace: Trace) -> Iterator[Diagnosis]:
    """A loop that skips or leaves on a NaN loss never asks for its gradient."""
    bad = [(op, value) for op in trace.latest.ops for value in op.outputs if not value.finite]
    if not bad:
        return
    roots = {root for course in trace.courses.values() for root in course.recent[-1].call.roots}
    known = roots | {_before_scaling(root) for root in roots}
    sites = {(loss.producer.site, loss.producer.name) for loss in known if loss.producer}
    known.update(_before_scaling(root) for call in trace.latest.passes for root in call.roots)
    for op, value in bad:
        is_loss = (op.site, op.name) in sites and value.tracked and value.size == 1
        if is_loss and value not in known:
            yield blame_value(trace, value, "loss")
            return


def _before_scaling(loss: Value) -> Value:
    """The loss before a loss scaler, or the count of accumulated batches, multiplies it."""
    while (op := loss.producer) and op.name in ("mul", "div"):
        tracked = [value for value in op.inputs if value.tracked]
        if len(tracked) != 1:
            break
        loss = tracked[0]
    return loss


def _in_buffers(trace: Trace) -> Iterator[Diagnosis]:
    for op in trace.latest.ops:
        for value in op.outputs:
            if value.variable is None or value.variable.trainable or value.finite:
                continue
            before = [old for old in op.inputs if old.variable is value.variable]
            if all(old.finite for old in before) and not Masks().is_mask(value):
                diagnosis = blame_value(trace, value, f"in {value.variable.name}")
                diagnosis.reached = [value.variable.name]
                diagnosis.spoiled_at = trace.latest.moment
                yield diagnosis
                return


def spoiled_by(update: Update) -> list[Change]:
    if type(update.changes) is LightChanges:
        return []
    return [
        change
        for change in update.changes
        if change.after and not (change.after.finite and _has_finite_state(change))
        if change.before is None or change.before.finite
    ]


def _has_finite_state(change: Change) -> bool:
    return not change.state or all(value.finite for value in change.state.values())


def _in_update(trace: Trace, update: Update) -> Iterator[Diagnosis]:
    spoiled = spoiled_by(update)
    if not spoiled:
        return
    change = spoiled[0]
    carrier = change.gradient if update.optimizer else change.after
    if carrier is None or carrier.finite:
        yield _blame_optimizer(trace, update, spoiled)
        return
    calls = (call for segment in list(trace.segments)[-2:] for call in segment.passes)
    earlier = [found for call in calls for found in _in_pass(trace, call, trust_scaler=False)]
    diagnosis = earlier[0] if earlier else blame_value(trace, carrier, "weights")
    if not earlier and diagnosis.mechanism is Mechanism.DATA and update.shared:
        diagnosis = arrivals.in_reduction(trace, [Gradient(carrier, carrier)])
    elif not earlier and diagnosis.mechanism is Mechanism.DATA:
        diagnosis.site, diagnosis.name = update.site, update.optimizer or diagnosis.name
        diagnosis.evidence = LeftOver(change.variable.name, carrier)
    if not earlier:
        diagnosis.phase, diagnosis.update = Phase.UPDATE, update
        diagnosis.reached = [change.variable.name for change in spoiled]
    yield diagnosis


def _blame_optimizer(trace: Trace, update: Update, spoiled: list[Change]) -> Diagnosis:
    return Diagnosis(
        Kind.NONFINITE,
        Severity.ERROR,
        Phase.UPDATE,
        Mechanism.OPTIMIZER,
        trace.latest.moment,
        update.source,
        update.optimizer or "the update",
        SpoiledByOptimizer(update, spoiled[0]),
        update=update,
        reached=[change.variable.name for change in spoiled],
    )


def _in_failure(trace: Trace, failure: Failure) -> Iterator[Diagnosis]:
    last = trace.latest.ops[-_OPS_BEFORE_AN_EXCEPTION:][::-1]
    kind = failure.error.partition(": ")[0]
    masks = Masks()
    numerical = _NUMERICAL_ERROR.search(failure.error) is not None
    raised = last[0] if last and last[0].error else None
    if numerical and raised:
        suspects = [raised]
    elif numerical:
        suspects = [op for op in last if op.name in vocabulary.DISCRETE | vocabulary.ESCAPES]
    else:  # the user's own `assert`, or `raise`, after a test
        by_user = failure.site.library is None and kind in (
            "AssertionError",
            "ValueError",
            "RuntimeError",
            "Exception",
        )
        suspects = [op for op in last[:4] if op.name in _TESTS_FOR_NAN and by_user and not raised]
    bad = [v for op in suspects for v in op.inputs if not (v.finite or masks.is_mask(v))]
    if bad:
        diagnosis = blame_value(trace, bad[0], "value")
        diagnosis.evidence = RaisedOn(kind, diagnosis.evidence)
    elif numerical and raised:
        diagnosis = diagnose_op(
            trace, raised, Phase.FORWARD, Mechanism.VALUE, RaisedBy(kind, raised)
        )
    elif numerical and (maker := _maker_of_rejected(suspects)):
        diagnosis = diagnose_op(
            trace, maker, Phase.FORWARD, Mechanism.VALUE, OutOfRange(kind, maker)
        )
    else:
        return
    yield diagnosis


def _maker_of_rejected(tests: list[Op]) -> Op | None:
    """The op behind the value that a library has just compared with a bound, such as a scale."""
    bounds = (op for op in tests if op.name in ("lt", "le", "gt", "ge") and op.site.library)
    compared = (value for op in bounds for value in op.inputs if value.tracked)
    value = next(compared, None)
    return flow.before_moves(value).producer if value else None
