"""Records what goes into an optimizer's step and what comes out; its own ops are not traced."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...trace import Change, Value
from ..recorder import Recorder
from .backward import Backward
from .forward import ForwardMode
from .stepping import Stepping, gradient_of, state_of, trained_by
from .values import Values
from .variables import Variables


class Updates(Stepping):
    def __init__(
        self,
        recorder: Recorder,
        mode: ForwardMode,
        values: Values,
        variables: Variables,
        backward: Backward,
    ) -> None:
        super().__init__(recorder, mode)
        self._values = values
        self._variables = variables
        self._backward = backward
        self._before: dict[int, Value] = {}

    def _note_scaler(self, scaler: Any) -> None:
        self._backward.scale = scaler.get_scale() if scaler.is_enabled() else None

    def _prepare(self, optimizer: Optimizer, closure_next: bool) -> None:
        if self._recorder.tracing:
            self._before = {id(p): self._values.read(p) for p in trained_by(optimizer)}
            for value in self._before.values():
                self._values.holdings.preserve(value, state=True)

    def _record(self, optimizer: Optimizer, skipped: bool) -> None:
        update, values = self._describe(optimizer, skipped), self._values
        states: list[tuple[Change, str, Tensor]] = []
        for parameter in trained_by(optimizer) if self._recorder.tracing and not skipped else ():
            variable = self._variables.known(parameter)
            if variable is None:
                continue
            change = Change(variable, self._before.get(id(parameter)), None, None)
            if (gradient := gradient_of(optimizer, parameter)) is not None:
                known = values.find(gradient)
                fresh = known is None or known.producer is None
                change.gradient = values.measure(gradient, shared=True) if fresh else known
                change.after = values.written(parameter)
                states += ((change, *item) for item in state_of(optimizer, parameter).items())
            update.changes.append(change)
        measured = values.bound([tensor for *_, tensor in states])
        for (change, name, _), value in zip(states, measured, strict=True):
            change.state[name] = value
        self._before = {}
        self._recorder.add_update(update)
        for change in update.changes:
            if change.gradient:
                values.holdings.let_go(change.gradient)
