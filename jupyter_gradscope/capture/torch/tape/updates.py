"""Measures each optimizer step: the norm of every weight, and how far it has moved."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ....trace import Change, LightChanges, Update
from ...core.protocols import Lost
from .. import norms
from ..hooks.layer import Hooks
from ..identity import ByIdentity
from ..norms import Pending
from ..optimizers import gradients_of, group_numbers, skipped_itself, state_of, trained_by
from ..rollback import safe_steps
from ..rollback.undo_log import has_room
from .ops import OpTape
from .replayer import Replayer
from .sampling import Sample
from .weights import WeightList, Weights, with_gradients
from .writes import Writes

#: The numbers of a step that cannot fail are read with the next gradient's. One in so many is read
#: at once, because the snapshot for `restore` is only taken between steps.
PROMPT_EVERY = 12
_LATEST, _GRADIENT = operator.attrgetter("latest"), operator.attrgetter("gradient")


@dataclass(slots=True)
class _Step:
    optimizer: Any
    tensors: list[Tensor]
    found: WeightList
    #: Norms.
    before: list[float]
    gradients: Sequence[float | None]
    sample: Sample
    safe: bool
    groups: Sequence[int] = ()
    #: The parameters that it held and had no gradient for.
    idle: Sequence[Change] = ()
    update: Update = field(init=False)
    numbers: Pending = field(init=False)


class Updates:
    def __init__(
        self, hooks: Hooks, ops: OpTape, weights: Weights, writes: Writes, replayer: Replayer
    ) -> None:
        self._hooks = hooks
        self._recorder = hooks.recorder
        self._rollback = hooks.rollback
        self._ops = ops
        self._weights = weights
        self._writes = writes
        self._replayer = replayer
        self._samples = ByIdentity[Optimizer, Sample]()
        self._running: _Step | None = None
        self._unread: _Step | None = None
        self._count = 0
        #: Whether a step has left no way to replay the gradient call before it.
        self.left_no_copy = False

    @property
    def unread(self) -> Sequence[Pending]:
        return (self._unread.numbers,) if self._unread else ()

    def catch_up(self) -> None:
        """Hand over the last update, if that has waited for a read-back."""
        step, self._unread = self._unread, None
        if step is not None:
            if step.numbers.parts:
                norms.read(step.numbers)
            with self._recorder.lag():
                self._hand_over(step)

    def before_step(self, optimizer: Optimizer, closure_next: bool, begins: bool) -> None:
        if closure_next and safe_steps.is_bounded(optimizer):
            return
        if self._hooks.in_gradient_call:
            if self._ops.reporting:
                self._rollback.before_step(optimizer, closure_next)
            site = self._recorder.sites.of(sys._getframe())
            self._writes.before_step_in_backward(trained_by(optimizer), site)
        elif not self._ops.reporting:
            self.left_no_copy |= closure_next
            self._sample(optimizer, trained_by(optimizer))
        elif begins or self._running is None:
            self.left_no_copy |= closure_next
            self._begin(optimizer, closure_next)

    def after_step(self, optimizer: Optimizer, update: Update) -> None:
        step, self._running = self._running, None
        if self._hooks.in_gradient_call:
            self._writes.description = self._writes.description or update
            return
        if not self._ops.reporting:
            self._weights.forget_norms()
        else:
            self.catch_up()
            # A safe step had finite gradients.
            update.skipped = update.skipped or (
                not (step and step.safe) and skipped_itself(optimizer)
            )
            if step is None or update.skipped:
                self._recorder.add_update(update)
            else:
                self._measure(step, update)
        self._writes.after_update()

    def _begin(self, optimizer: Optimizer, closure_next: bool) -> None:
        self.catch_up()
        writes = self._writes
        if writes.gradients_changed:
            self._weights.forget_gradients()
        tensors = trained_by(optimizer)
        gradients = gradients_of(optimizer, tensors)
        if not closure_next:
            tensors, gradients = with_gradients(tensors, gradients)
        found, tensors, gradients = self._weights.select(tensors, gradients, stepped=True)
        before, applied = _norms_of(found, tensors, gradients)
        # A sum, unlike `max`, passes a NaN on.
        largest = sum(before) + sum(filter(None, applied))
        safe = self._rollback.before_step(optimizer, closure_next, largest)
        if not writes.gradients_changed and (writes.clipped or writes.scaled or closure_next):
            applied = [None] * len(applied)
        sample = self._sample(optimizer, tensors)
        self._running = _Step(optimizer, tensors, found, before, applied, sample, safe)

    def _sample(self, optimizer: Optimizer, tensors: list[Tensor]) -> Sample:
        sample: Sample | None = self._samples.get(optimizer)
        if sample is None or not sample.is_of(tensors):
            sample = self._samples[optimizer] = Sample(tensors)
            if not self._recorder.light and has_room(tensors):
                with torch.inference_mode(False):
                    sample.copies = [torch.empty_like(tensor.detach()) for tensor in tensors]
        sample.take()
        if not self._recorder.light:  # a check replays its last step when that is long over
            self.left_no_copy |= len(sample.copies) < len(tensors)
            copies: Sequence[Tensor | None] = sample.copies or [None] * len(tensors)
            self._ops.tape.overwrite_in_held(tensors, copies)
        return sample

    def _measure(self, step: _Step, update: Update) -> None:
        step.update, step.numbers = update, step.sample.measure(step.tensors, in_place=step.safe)
        for weight in step.found.weights:
            weight.gradient = None
        if groups := group_numbers(step.optimizer):
            step.groups = [groups.get(id(tensor), 0) for tensor in step.tensors]
        if not self._recorder.light:
            step.idle = self._idle_in(step, groups)
        self._count += 1
        # Ranks confer after each update, so all must hand it over at the same point.
        if step.safe and self._count % PROMPT_EVERY and not self._recorder.peers:
            # It cannot have failed, and must not keep the model alive.
            self._unread, step.optimizer, step.tensors = step, None, []
        else:
            state = norms.norms_of([] if step.safe else self._state(step))
            norms.read(step.numbers, state)
            self._hand_over(step, state.numbers)

    def _idle_in(self, step: _Step, groups: dict[int, int]) -> list[Change]:
        held, known = trained_by(step.optimizer), self._hooks.variables.known
        if len(held) == len(step.tensors):
            return []
        moved = set(map(id, step.tensors))
        return [
            Change(variable, None, None, None, group=groups.get(id(tensor), 0))
            for tensor in held
            if id(tensor) not in moved and (variable := known(tensor))
        ]

    def _state(self, step: _Step) -> list[Tensor]:
        tensors = (t for p in step.tensors for t in state_of(step.optimizer, p).values())
        return [tensor for tensor in tensors if norms.is_measurable(tensor)]

    def _hand_over(self, step: _Step, state: Sequence[float] = ()) -> None:
        found, update = step.found, step.update
        after, sizes = step.sample.norms_and_sizes(step.numbers.numbers)
        for weight, norm in zip(found.weights, after, strict=True):
            weight.latest = norm
        numbers = step.before, step.gradients, after, sizes
        update.changes = LightChanges(found.variables, found.targets, *numbers, step.groups)
        is_finite = math.isfinite(sum(step.numbers.numbers) + sum(state))
        if step.tensors and not is_finite:
            self._in_full(step)
        if step.idle or not is_finite:  # either way the columns become a list
            update.extend(step.idle)
        self._recorder.add_update(update)

    def _in_full(self, step: _Step) -> None:
        """What a full check would have recorded, with the ops that went into a bad gradient."""
        find = self._ops.tape.find
        gradients = gradients_of(step.optimizer, step.tensors)
        slots = [None if g is None or norms.is_finite(g) else find(g) for g in gradients]
        ops = []
        with self._replayer.replaying() as replay:
            if any(slots):
                try:
                    replay.run([slot for slot in slots if slot])
                    ops = replay.capture.recorder.ops
                except Lost as reason:
                    self._recorder.add_blind_spot(f"The update could not be replayed: {reason}.")
            values = replay.capture.values
            rows = zip(step.update.changes, step.tensors, gradients, slots, strict=True)
            copies = dict(zip(map(id, step.tensors), step.sample.copies, strict=False))
            for change, tensor, gradient, slot in rows:
                copy = copies.get(id(tensor), self._rollback.undo_log.copy_of(tensor))
                if copy is not None:
                    change.before = values.measure(copy, shared=True)
                    change.before.variable = change.variable
                if gradient is not None:
                    again = replay.value_of(slot) if ops else None
                    explained = again is not None and again.producer and not again.finite
                    change.gradient = again if explained else values.measure(gradient, shared=True)
                change.after = values.measure(tensor, shared=True)
                change.after.variable = change.variable
                state = state_of(step.optimizer, tensor)
                change.state = {key: values.measure(t, shared=True) for key, t in state.items()}
        if ops:
            replay.capture.recorder.hand_over(self._recorder)


def _norms_of(
    found: WeightList, tensors: list[Tensor], gradients: list[Any]
) -> tuple[list[float], list[float | None]]:
    """Of weights and of their gradients. Only those that are not known yet are measured."""
    weights = found.weights
    before, applied = [*map(_LATEST, weights)], [*map(_GRADIENT, weights)]
    if None in before or None in applied:
        known, given = [*before, *applied], [*tensors, *gradients]
        unknown = [n for n, norm in enumerate(known) if norm is None and given[n] is not None]
        for n, norm in zip(unknown, norms.read_norms([given[n] for n in unknown]), strict=True):
            known[n] = norm
        before, applied = known[: len(weights)], known[len(weights) :]
    return before, applied
