"""Records every op, every node of the backward pass and every update."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ....trace import Update
from ...core.patches import Around, surround
from .. import internals
from ..hooks.layer import Hooks
from ..hooks.tracer import Args, Keywords, Proceed
from ..optimizers import skipped_itself
from .backward import Backward
from .forward import Forward
from .updates import Updates


class FullTracer(Forward):
    def __init__(self, hooks: Hooks) -> None:
        super().__init__(hooks)
        self._backward = Backward(hooks, self.values, self._marks)
        self._updates = Updates(self.values, hooks.variables)
        #: Steps taken inside the running gradient call, which the trace gets after it, as one.
        self._early: Update | None = None

    def attach(self, undo: ExitStack) -> None:
        undo.callback(self.values.clear)
        surround(undo, self._recorder, nn.Parameter, "__new__", self._wrapping)

    def call_backward(self, proceed: Proceed, engine: Any, args: Args, kwargs: Keywords) -> Any:
        outermost = not internals.in_backward()
        if outermost:
            self._early = None
        result = self._backward.run(proceed, engine, args, kwargs)
        if outermost and self._early and not self._recorder.stopped:
            self._hooks.guarded(self._add_update, self._early)
            if not self._recorder.stopped:
                self._hooks.rollback.after_healthy_update()
        return result

    def before_step(self, optimizer: Optimizer, closure_next: bool, begins: bool) -> None:
        if self._recorder.tracing:
            self._updates.before_step(optimizer)
        if self._recorder.stopping:
            self._hooks.rollback.before_step(optimizer, closure_next)

    def after_step(self, optimizer: Optimizer, update: Update) -> None:
        update.skipped = update.skipped or skipped_itself(optimizer)
        if self._recorder.tracing and not update.skipped:
            self._updates.add_changes(optimizer, update)
        if not self._hooks.in_gradient_call:
            self._add_update(update)
        elif self._early:
            self._early.extend(update.changes)
        else:
            self._early = update

    def _add_update(self, update: Update) -> None:
        self._early = None
        self._recorder.add_update(update)
        for change in update.changes:
            if change.gradient:
                self.values.budget.let_go(change.gradient)

    def _wrapping(self, kind: type, data: object = None, *_: Any, **__: Any) -> Around:
        if isinstance(data, Tensor) and not internals.other_tracer():
            with internals.unobserved():
                self.values.note_wrapping(data)
        yield
