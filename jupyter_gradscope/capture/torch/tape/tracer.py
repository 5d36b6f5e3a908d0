"""Connects the parts of the light path."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ...core.patches import Around, surround
from .. import internals, norms
from ..hooks.layer import Hooks
from ..hooks.tracer import Args, Keywords, Proceed, Tracer
from . import layers
from .callbacks import Callbacks
from .gradients import Gradients
from .ops import OpTape
from .replayer import Replayer
from .side_checks import SideChecks
from .tape import Entry
from .updates import Updates
from .weights import Weights
from .writes import Writes


class TapeTracer(Tracer):
    whole = layers.HEADS

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._recorder = hooks.recorder
        self.ops = ops = OpTape(hooks, self)
        self.tape = ops.tape
        self.replayer = replayer = Replayer(hooks, ops.tape)
        self._weights = weights = Weights(hooks.recorder, hooks.variables)
        self._callbacks = callbacks = Callbacks(hooks, ops)
        self._side_checks = side_checks = SideChecks(hooks, ops)
        self._writes = writes = Writes(hooks, ops, weights, replayer)
        self.updates = updates = Updates(hooks, ops, weights, writes, replayer)
        self.gradients = Gradients(
            hooks, ops, callbacks, weights, writes, updates, side_checks, replayer
        )
        writes.catch_up = updates.catch_up
        # The hooks call these for every op, so they go to their parts without a stop here.
        vars(self).update(
            call_op=ops.call_op,
            call_module=ops.call_module,
            call_rule=callbacks.call_rule,
            call_backward=self.gradients.run,
            end_update=writes.end_update,
            before_step=updates.before_step,
            after_step=updates.after_step,
            forget=ops.tape.forget,
        )

    def attach(self, undo: ExitStack) -> None:
        recorder = self._recorder
        for owner, name in internals.clipping_functions():
            surround(undo, recorder, owner, name, self._clipping)
        recorder.on_failure(undo, self._after_exception)
        undo.callback(self.clear)
        undo.callback(self.hand_over)

    def hand_over(self) -> None:
        """What the trace has not got yet. A stop that comes of it is left to be raised."""
        recorder = self._recorder
        if recorder.live and self._hooks.tracer is self:
            with recorder.guard:
                self.replayer.fill_in()
            self._writes.record_update()
            if not recorder.stopped:
                if self.tape.section.entries:
                    self._look_for_damage()
                self._hooks.guarded(self.updates.catch_up)

    def clear(self) -> None:
        self._weights.forget_norms()
        self._writes.after_update()
        self.ops.clear()

    def call_fused(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Keywords) -> Any:
        self.note_unseen(f"the fused kernels of {type(module).__name__}")
        return proceed(module, args, kwargs)

    def call_function(
        self, proceed: Proceed, function: type, args: Args, kwargs: Keywords, caller: FrameType
    ) -> Any:
        self.end_update()
        return self._callbacks.call_function(proceed, function, args, kwargs, caller)

    def before_model(self) -> None:
        if self.ops.update:
            self.end_update()
        if self._side_checks.is_full and self.ops.reporting:
            self._look_for_damage()
            self._recorder.raise_if_stopped()

    def note_unseen(self, code: str) -> None:
        self.tape.unseen = code

    def before_write(self, target: Tensor, entry: Entry) -> None:
        self._writes.before_write(target, entry)

    def after_outer_op(self, entry: Entry, args: Sequence[Any], result: Tensor) -> None:
        with internals.no_overrides():
            if not (entry.scope or self.tape.in_body):
                self._hooks.rollback.note_operands(args, entry.site)
            if entry.site in self.ops.loss_sites and result.numel() == 1:
                self._side_checks.note_loss(result, entry)

    def note_gradient(self, gradient: Tensor | None, replaced: bool) -> None:
        self._writes.gradients_changed |= replaced
        if gradient is not None:
            self._writes.gradients.add(id(gradient))

    def tape_hook(self, entry: Entry, hook: Callable[..., Any]) -> Callable[..., Any]:
        return self._callbacks.tape_hook(entry, hook)

    def _clipping(self, *_: Any, **__: Any) -> Around:
        if self._hooks.tracer is self:
            self._writes.clipped = True
            yield from self._hooks.untraced()
        else:
            yield

    def _look_for_damage(self) -> None:
        recorder = self._recorder
        with recorder.guard:
            with internals.unobserved():
                norms.read(*self._side_checks.measure(differentiated=False), *self.updates.unread)
                damage = self._side_checks.damage(recorder.sites.of(sys._getframe()))
                self.updates.catch_up()
            if any(damage):
                self.replayer.at_end(*damage)
                recorder.end_segment()

    def _after_exception(self) -> None:
        if self._hooks.tracer is self:
            self._hooks.guarded(self.updates.catch_up)
            if not isinstance(sys.exception(), torch.OutOfMemoryError):
                self.replayer.fill_in()
                self.replayer.at_exception()
            self.tape.clear()
