"""Hooks optimizer steps, and the schedulers and loss scalers around them."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ....source import NOWHERE, Site, is_own, is_users
from ....source.scopes import frames_from
from ....trace import Update
from ...core.patches import Around, hide_own_frames, patch, surround
from .. import internals, state
from ..identity import ByIdentity
from ..optimizers import KerasOptimizer, settings_of, trained_by
from ..rollback.rollback import Rollback
from .layer import Hooks


class StepHooks:
    """Takes the mode off for an optimizer's own ops, and says when a step begins and ends."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._recorder = hooks.recorder
        #: Called before a step that has no closure. It may raise a stop.
        self.before_plain_step: Callable[[], None] = lambda: None
        self._built_at = ByIdentity[Any, Site]()
        self._schedulers = ByIdentity[LRScheduler, None]()
        #: The frame of the running step; an optimizer that wraps another runs two.
        self._step: FrameType | None = None
        self._mode_was_on = False
        self._step_count = 0

    def attach(self, undo: ExitStack) -> None:
        recorder, hooks = self._recorder, self._hooks
        hooks.resume = self._resume_after_exception
        undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        undo.callback(register_optimizer_step_post_hook(self._after_step).remove)
        undo.callback(setattr, self, "_step", None)
        surround(undo, recorder, Optimizer, "__init__", self.building)
        surround(undo, recorder, Optimizer, "zero_grad", self._clearing)
        surround(undo, recorder, torch.nn.Module, "zero_grad", self._clearing)
        scaler = torch.amp.GradScaler
        surround(undo, recorder, scaler, "scale", self._scaling)
        surround(undo, recorder, scaler, "step", self._stepping_if_finite)
        surround(undo, recorder, scaler, "unscale_", self._unscaling)
        surround(undo, recorder, scaler, "update", hooks.untraced)

        def set_attribute(scheduler: LRScheduler, name: str, value: object) -> None:
            if scheduler not in self._schedulers and recorder.in_users_thread:
                hooks.guarded(self._before_scheduling, scheduler)
            super(LRScheduler, scheduler).__setattr__(name, value)

        ours = StepHooks._before_step, StepHooks._after_step, StepHooks._clearing, Rollback.note
        internals.never_inline(set_attribute, Hooks.guarded, *ours)
        patch(undo, LRScheduler, "__setattr__", set_attribute)

    def enter(self, frame: FrameType) -> bool:
        """Take the mode off for the step that `frame` runs; false inside another step."""
        self._resume_after_exception()
        if self._step is not None:
            return False
        if not self._hooks.in_gradient_call:
            self._hooks.tracer.end_update()
        self._step, self._mode_was_on = frame, internals.remove_mode(self._hooks)
        return True

    def prepare(self, optimizer: Any, closure_next: bool = False, begins: bool = True) -> None:
        self._hooks.guarded(self._hooks.tracer.before_step, optimizer, closure_next, begins)

    def leave(self, frame: FrameType, optimizer: Any, skipped: bool = False) -> None:
        """`optimizer` is None where the call has turned out to be no update."""
        if self._step is frame:
            self._put_mode_back()
            if optimizer is not None:
                self._step_count += 1
                self._finish(optimizer, skipped, frame)
            self._recorder.raise_if_stopped()

    def building(self, optimizer: object, *_: Any, **__: Any) -> Around:
        self._built_at[optimizer] = self._recorder.sites.of(_past_constructors(optimizer))
        yield

    def _finish(self, optimizer: Optimizer, skipped: bool, frame: FrameType) -> None:
        hooks = self._hooks
        hooks.guarded(
            lambda: hooks.tracer.after_step(optimizer, self._describe(optimizer, skipped, frame))
        )
        if self._recorder.stops.pending is None and not hooks.in_gradient_call:
            hooks.rollback.after_healthy_update()

    def _put_mode_back(self) -> None:
        self._step = None
        if self._mode_was_on:
            internals.push_mode(self._hooks)

    def _resume_after_exception(self) -> None:
        """A step that raises never reaches its second hook, which would turn tracing back on."""
        if self._step is not None and self._step not in frames_from(sys._getframe()):
            self._put_mode_back()

    def _clearing(self, owner: object, *_: Any, **__: Any) -> Around:
        self._hooks.rollback.note(owner)
        return self._hooks.untraced()

    def _before_scheduling(self, scheduler: LRScheduler) -> None:
        """Whichever method changes it, since many override `step`."""
        optimizer = vars(scheduler).get("optimizer")
        if optimizer is not None and not state.is_being_built(LRScheduler):
            self._schedulers[scheduler] = None
            self._hooks.rollback.note(optimizer)
            self._hooks.rollback.note(scheduler)

    def _scaling(self, scaler: Any, *_: Any, **__: Any) -> Around:
        self._hooks.rollback.note_scaler(scaler)
        self._hooks.scaler = scaler if scaler.is_enabled() else None
        yield

    def _unscaling(self, scaler: Any, optimizer: Optimizer, *_: Any, **__: Any) -> Around:
        """Its kernel writes to the gradients without counting a version."""
        yield from self._hooks.untraced()
        with internals.unobserved():
            for parameter in trained_by(optimizer):
                if parameter.grad is not None:
                    self._hooks.tracer.forget(parameter.grad)

    def _stepping_if_finite(self, scaler: Any, optimizer: Optimizer, *_: Any, **__: Any) -> Around:
        count = self._step_count
        yield
        if self._step_count == count:
            self._finish(optimizer, True, sys._getframe(1))

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if not any(map(callable, (*args[1:], kwargs.get("closure")))):
            self.before_plain_step()
        if not (self._recorder.live and self._recorder.in_users_thread):
            return None
        if internals.other_tracer() or not self.enter(sys._getframe(1)):
            return None
        changed = None
        if callable(kwargs.get("closure")):
            changed = args, {**kwargs, "closure": self._traced(kwargs["closure"], optimizer)}
        elif len(args) > 1 and callable(args[1]):
            changed = (args[0], self._traced(args[1], optimizer), *args[2:]), kwargs
        self._hooks.rollback.note(optimizer)
        self.prepare(optimizer, closure_next=changed is not None)
        return changed

    def _traced(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        trace, calls = self._recorder.trace, itertools.count()

        def note_repeat() -> None:
            trace.unfinished = self._describe(optimizer, False, sys._getframe(1))
            trace.searching = bool(optimizer.param_groups[0].get("line_search_fn"))

        def traced_closure(*args: Any, **kwargs: Any) -> Any:
            if next(calls):
                self._hooks.guarded(note_repeat)
            internals.push_mode(self._hooks)
            try:
                loss = closure(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                trace.unfinished, trace.searching = None, False
            internals.remove_mode(self._hooks)
            self.prepare(optimizer, begins=False)
            return loss

        return traced_closure

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.leave(sys._getframe(1), optimizer)

    def _describe(self, optimizer: Optimizer, skipped: bool, frame: FrameType) -> Update:
        groups = [settings_of(group) for group in optimizer.param_groups]
        original = optimizer.original if isinstance(optimizer, KerasOptimizer) else optimizer
        return Update(
            self._hooks.position.site_of(frame),
            optimizer=type(original).__name__,
            built_at=self._built_at.get(original, NOWHERE),
            settings=groups[0],
            groups=groups,
            skipped=skipped,
        )


def _past_constructors(optimizer: object) -> FrameType | None:
    """The frame that builds an optimizer, which says more than its chain of `__init__`s."""
    for frame in frames_from(sys._getframe()):
        name = frame.f_code.co_filename
        inside = frame.f_code.co_name == "__init__" and not is_users(name)
        if not (is_own(name) or (inside and frame.f_locals.get("self") is optimizer)):
            return frame
    return None
