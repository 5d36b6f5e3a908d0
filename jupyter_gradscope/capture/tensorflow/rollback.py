"""Keeps what each variable held when the step began, and puts it back at a stop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from ..core.recorder import Recorder
from . import internals
from .hooks import muted
from .internals import Tensor
from .record.variables import Store, read_contents


class Rollback:
    """A read shares the variable's buffer, so the copy is made only by the write that follows."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._priors: dict[Store, Tensor] = {}
        #: Those of the latest function, which may be dear to look at.
        self._latest: Mapping[Store, Tensor] | None = None
        #: Whether a write has spoiled a variable, and has not been examined yet.
        self.suspect = False
        #: From a stop's diagnosis until it is raised. What runs meanwhile is undone too.
        self.halted = False
        #: The one that the priors are of.
        self.step = self._steps_done()
        self._updates = recorder.trace.now.updates

    @property
    def priors(self) -> dict[Store, Tensor]:
        if self._latest is not None:
            self._priors, self._latest = {**self._latest, **self._priors}, None
        return self._priors

    def adopt(self, priors: Mapping[Store, Tensor]) -> None:
        """Those of a function that is about to run."""
        if self._latest is None or not priors.keys() <= self._latest.keys():
            self._priors, self._latest = self.priors, priors

    def keep(self, stores: Iterable[Store]) -> None:
        """Called before these are written."""
        if new := [store for store in stores if store not in self.priors]:
            self.priors.update(read_contents(new))

    def begin_step(self) -> None:
        """If a step has ended well, all that was written so far is here to stay.

        A running statistic that has been spoiled since belongs to the step that begins.
        """
        if (step := self._steps_done()) == self.step or self.halted:
            return
        spoiled = self._spoiled() if self.suspect else []
        if any(store.variable and store.variable.trainable for store in spoiled):
            return  # by a hand-written update, which has yet to be examined
        self._priors, self._latest = {store: self.priors[store] for store in spoiled}, None
        self.step = step
        self._updates = self._recorder.trace.now.updates + self._recorder.updating

    def _spoiled(self) -> list[Store]:
        floating = (store for store in self.priors if store.variable)
        with muted, internals.detached_eager_mode():
            contents = read_contents(floating).items()
            return [store for store, content in contents if not np.isfinite(content.numpy()).all()]

    def shortfall(self) -> str:
        undone = self._recorder.trace.latest.moment.updates - self._updates
        if undone <= 0:
            return ""
        updates = "1 healthy update" if undone == 1 else f"{undone:,} healthy updates"
        return (
            f"The {updates} before it could not be kept apart from the "
            f"failing one, so the model is as it was before step {self._updates:,}."
        )

    def restore(self) -> None:
        with muted, internals.detached_eager_mode():
            for store, prior in self.priors.items():
                store.content = None
                if (handle := store.handle) is not None:
                    tf.raw_ops.AssignVariableOp(resource=handle, value=prior)

    def resume(self) -> None:
        self.restore()
        self.priors.clear()
        self.suspect = self.halted = False
        self.step, self._updates = self._steps_done(), self._recorder.trace.now.updates

    def _steps_done(self) -> tuple[int, int]:
        """Until the first update, each gradient call is a step."""
        now = self._recorder.trace.now
        updates = now.updates + self._recorder.updating
        return updates, 0 if updates else now.rounds
