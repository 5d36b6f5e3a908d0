"""Records what goes into an optimizer's step and what comes out; its own ops are not traced."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torch import Tensor
from torch.optim import Optimizer

from ....trace import Change, Update, Value
from ..identity import ByIdentity
from ..optimizers import gradients_of, group_numbers, state_of, trained_by
from ..rollback import safe_steps
from ..variables import Variables
from .values import Values


class Updates:
    def __init__(self, values: Values, variables: Variables) -> None:
        self._values = values
        self._variables = variables
        self._before: dict[int, Value] = {}
        #: The state, by identity and size, that each optimizer is known to keep within bounds.
        self._sound = ByIdentity[Optimizer, tuple[int, int] | None]()

    def before_step(self, optimizer: Optimizer) -> None:
        self._before = {id(p): self._values.read(p) for p in trained_by(optimizer)}
        for value in self._before.values():
            self._values.budget.preserve(value, state=True)

    def add_changes(self, optimizer: Optimizer, update: Update) -> None:
        values, groups = self._values, group_numbers(optimizer)
        moved: dict[Change, Tensor] = {}
        update.changes = changes = list[Change]()
        held = trained_by(optimizer)
        for parameter, gradient in zip(held, gradients_of(optimizer, held), strict=True):
            variable = self._variables.known(parameter)
            if variable is None:
                continue
            change = Change(variable, self._before.get(id(parameter)), None, None)
            change.group = groups.get(id(parameter), 0)
            if gradient is not None:
                known = values.find(gradient)
                fresh = known is None or known.producer is None
                change.gradient = values.measure(gradient, shared=True) if fresh else known
                change.after = values.written(parameter)
                moved[change] = parameter
            changes.append(change)
        if moved and not self._stays_sound(optimizer, moved):
            self._measure_state(optimizer, moved)
        self._before = {}

    def _stays_sound(self, optimizer: Optimizer, changes: Collection[Change]) -> bool:
        """Whether the optimizer's state was within bounds, and this step has kept it so."""
        known = self._sound.get(optimizer) == (id(optimizer.state), len(changes))
        if not (known and safe_steps.has_safe_settings(optimizer)):
            return False
        return _are_modest(v for change in changes for v in (change.gradient, change.after))

    def _measure_state(self, optimizer: Optimizer, moved: dict[Change, Tensor]) -> None:
        states = [(c, *item) for c, p in moved.items() for item in state_of(optimizer, p).items()]
        measured = self._values.bound([tensor for *_, tensor in states])
        for (change, name, _), value in zip(states, measured, strict=True):
            change.state[name] = value
        self._sound[optimizer] = (
            (id(optimizer.state), len(moved)) if _are_modest(measured) else None
        )


def _are_modest(values: Iterable[Value | None]) -> bool:
    return all(v.low >= -safe_steps.LARGEST and v.high <= safe_steps.LARGEST for v in values if v)
