"""What has happened to each parameter over the whole run, in a few counts."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from . import probe
from .graph import Change, Variable
from .light import LightChanges
from .segments import Moment, Pass, Update

#: A model that is built anew in every step must not fill the memory.
MAX_PARAMETERS = 100_000
#: Comparing a larger weight with its old self is not worth the copy from its device.
MAX_COMPARED = 2**20
#: A gradient has faded below the first share of its peak, and is back above the second.
FADED, REVIVED = 1e-4, 1e-2


@dataclass(slots=True)
class Account:
    """One parameter. Only the traced steps count."""

    #: Gradient calls that gave it a gradient, and those in which that was not all 0.
    gradients: int = 0
    nonzero_gradients: int = 0
    #: Updates that held it, and those among them that had a gradient for it. A hand-written
    #: update does not say what it applies, and counts as both.
    held: int = 0
    applied: int = 0
    #: The class of the optimizer that held it last; None for none, or a hand-written update.
    optimizer: str | None = None
    #: Whether any update changed it; None if its numbers were never there to compare.
    moved: bool | None = None
    #: The largest norm of its gradient so far, and since when it has been next to nothing.
    peak: float = 0.0
    faded_at: Moment | None = None


@dataclass(slots=True)
class Ledger:
    accounts: dict[Variable, Account] = field(default_factory=dict)
    #: When the gradient of a matrix first faded. That of a bias may be mere rounding.
    first_fading: Moment | None = None

    def of(self, variable: Variable) -> Account:
        """An empty account for a parameter that no gradient call or update has met."""
        return self.accounts.get(variable) or Account()

    def add_call(self, moment: Moment, call: Pass, norms: list[float]) -> None:
        """`norms` are the call's, with any loss scale divided out."""
        accounts, faded = self.accounts, set()
        for variable, size in zip(call.variables, norms, strict=True):
            if variable is None:
                continue
            account = accounts.get(variable) or self._open(variable)
            account.gradients += 1
            if size:
                account.nonzero_gradients += 1
            if size > REVIVED * account.peak:
                account.faded_at = None
                if account.peak < size < math.inf:
                    account.peak = size
            elif size < FADED * account.peak and not account.faded_at:
                account.faded_at = moment
                faded.add(variable)
        if faded and any(t.variable in faded and len(t.shape) > 1 for t, _ in call.gradients):
            self.first_fading = self.first_fading or moment

    def add_update(self, update: Update) -> None:
        changes, accounts, optimizer = update.changes, self.accounts, update.optimizer
        if type(changes) is LightChanges:
            rows = zip(changes.variables, changes.gradients, changes.sizes, strict=True)
            for variable, gradient, size in rows:
                account = accounts.get(variable) or self._open(variable)
                account.held += 1
                account.optimizer = optimizer
                if gradient is not None or not optimizer:
                    account.applied += 1
                account.moved = account.moved or size != 0
            return
        for change in changes:
            account = accounts.get(change.variable) or self._open(change.variable)
            account.held += 1
            account.optimizer = optimizer
            if change.gradient or not optimizer:
                account.applied += 1
            if not account.moved:
                moved = _has_moved(change, closely=account.held.bit_count() == 1)
                account.moved = account.moved if moved is None else moved

    def _open(self, variable: Variable) -> Account:
        account = Account()
        if len(self.accounts) < MAX_PARAMETERS:
            self.accounts[variable] = account
        return account


def _has_moved(change: Change, closely: bool) -> bool | None:
    before, after = change.before, change.after
    if after is None or after is before:
        return False
    if change.size is not None:
        return change.size != 0
    if before is None:
        return None
    if (before.low, before.high) != (after.low, after.high):
        return True
    if not closely or after.size > MAX_COMPARED:
        return None
    old, new = probe.array(before), probe.array(after)
    return None if old is None or new is None else not np.array_equal(old, new)
