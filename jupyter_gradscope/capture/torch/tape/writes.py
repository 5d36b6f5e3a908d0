"""Writes in place to tensors from outside the tape: to data, gradients, buffers and weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ....source import Site
from ....trace import Change, Update
from .. import internals, norms
from ..hooks.layer import Hooks
from ..rollback.undo_log import has_room, is_plain
from .ops import OpTape
from .replayer import Replayer, Spoiled
from .tape import Entry
from .weights import Weight, Weights

#: Data up to this size is copied before it is overwritten, up to a total for each section.
COPIED_DATA = 2**20
MAX_COPIED_DATA = 16 * 2**20


class _Written(NamedTuple):
    tensor: Tensor
    weight: Weight
    before: Tensor | None
    site: Site


class Writes:
    """Keeps what a replay and a rescue need of the old content, and finds hand-written updates."""

    def __init__(self, hooks: Hooks, ops: OpTape, weights: Weights, replayer: Replayer) -> None:
        self._hooks = hooks
        self._recorder = hooks.recorder
        self._rollback = hooks.rollback
        self._ops = ops
        self._weights = weights
        self._replayer = replayer
        #: Hands over the previous update, if that is still to be done.
        self.catch_up: Callable[[], None] = lambda: None
        #: The hand-written update that has begun.
        self._update: dict[int, _Written] = ops.update
        #: What is known of it, if it is made of optimizers' steps inside a gradient call.
        self.description: Update | None = None
        #: What has happened to the gradients since they were measured.
        self.gradients_changed = self.clipped = self.scaled = False
        #: The ids of the gradients that the user's code has asked for.
        self.gradients: set[int] = set()
        self._copied = 0

    def before_write(self, target: Tensor, entry: Entry) -> None:
        tape, site = self._ops.tape, entry.site
        for slot in tape.sharing_memory_with(target):
            if (tensor := slot()) is None:
                continue
            copy = None
            if self._ops.reporting and id(tensor) not in self.gradients and slot.is_leaf:
                copy = self._rollback.before_write(tensor, site, bool(entry.scope))
            if not slot.overwritten:
                tape.overwrite(slot, self._copy(tensor, entry) if copy is None else copy)
            if slot.tracked and slot.is_leaf and self._rollback.gradient_waits:
                self._add_to_update(tensor, slot.copy, site)

    def before_step_in_backward(self, tensors: list[Tensor], site: Site) -> None:
        """Such steps are taken together, as one hand-written update is."""
        for tensor in tensors:
            copy = self._rollback.undo_log.copy_of(tensor)
            if copy is None and has_room([tensor]):
                copy = tensor.detach().clone()
            for slot in self._ops.tape.sharing_memory_with(tensor):
                if slot() is tensor and not slot.overwritten:
                    self._ops.tape.overwrite(slot, copy)
            self._add_to_update(tensor, copy, site)

    def after_call(self) -> None:
        """A gradient call has ended."""
        self.gradients.clear()
        self._copied = 0

    def after_update(self) -> None:
        self.gradients_changed = self.clipped = self.scaled = False
        self.description = None
        self._update.clear()
        self._ops.end_section()

    def end_update(self) -> None:
        """Record the hand-written update, if there is one. Raises if it stops the run."""
        if self._update and self._recorder.live and not self._hooks.in_gradient_call:
            self.record_update()
            self._recorder.raise_if_stopped()

    def record_update(self) -> None:
        if self._update and not self._ops.reporting:
            self._weights.forget_norms()
            self.after_update()
        elif self._update:
            with self._recorder.guard, internals.unobserved():
                self._record(list(self._update.values()))
            if not self._recorder.stopped:
                self._rollback.after_healthy_update()

    def _add_to_update(self, tensor: Tensor, copy: Tensor | None, site: Site) -> None:
        if (
            id(tensor) not in self._update
            and (weight := self._weights.of(tensor))
            and weight.variable
        ):
            self._update[id(tensor)] = _Written(tensor, weight, copy, site)

    def _copy(self, tensor: Tensor, entry: Entry) -> Tensor | None:
        if id(tensor) in self.gradients:
            library = entry.site.library
            if library and library.filename.endswith("clip_grad.py"):
                self.clipped = True
                return None
            self.gradients_changed = True
            return tensor.detach().clone() if has_room([tensor]) else None
        if not is_plain(tensor):
            return None
        in_step = entry.scope or self._rollback.gradient_waits
        if in_step and self._hooks.variables.known(tensor):
            return tensor.detach().clone() if has_room([tensor]) else None
        if tensor.nbytes > COPIED_DATA or self._copied > MAX_COPIED_DATA:
            return None
        self._copied += tensor.nbytes
        return tensor.detach().clone()

    def _record(self, written: list[_Written]) -> None:
        self._update.clear()
        self.catch_up()
        with torch.no_grad():
            befores = [w.tensor if w.before is None else w.before for w in written]
            pairs = zip(written, befores, strict=True)
            sizes = [
                torch.dist(w.tensor, old) if is_plain(old) else old.new_zeros(())
                for w, old in pairs
            ]
        count = len(written)
        numbers = norms.read_norms([*befores, *(each.tensor for each in written), *sizes])
        update, spoiled = self.description or Update(written[0].site), []
        update.changes = changes = list[Change]()
        for n, (tensor, weight, before, site) in enumerate(written):
            old, new, size = numbers[n::count]
            variable = weight.variable
            assert variable is not None
            known = update.optimizer and weight.gradient is not None
            applied = weight.with_norm(weight.gradient or 0.0) if known else None
            values = weight.with_norm(old, variable), applied, weight.with_norm(new, variable)
            changes.append(Change(variable, *values, size=None if before is None else size))
            weight.latest = weight.gradient = None
            if not math.isfinite(new):
                spoiled.append(Spoiled(variable, tensor, site))
        if spoiled:
            # The recorder makes its own update of the writes that it is given.
            self._replayer.at_end(
                spoiled=[each for each in spoiled if not norms.is_finite(each.tensor)]
            )
        if self._recorder.updating:
            self._recorder.end_segment()
        else:
            self._recorder.add_update(update)
        self.after_update()
