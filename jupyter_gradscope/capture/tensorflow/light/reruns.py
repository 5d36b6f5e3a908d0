"""Runs a pure function again, fully instrumented, for a step that its light copy found failing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from ....trace import Value
from ...core.protocols import Lost
from ...core.replay_policy import values_agree
from .. import internals
from ..graph.notes import Glance
from ..graph.plan import Begin, Glimpse, Plan, Route, Wrote
from ..graph.planner import plan_function
from ..graph.player import Arrival, Frame, finish
from ..graph.rewriting import Rewriter
from ..graph.stop_planners import RerunPlanner
from ..internals import Tensor
from ..record.variables import Store
from ..stage import Stage
from .deferred_player import Deferring, NameData
from .deferred_work import Later
from .gauges import Reading

NOT_REPRODUCED = "a second run of its graph gave other numbers"
BEYOND_BUFFER = "it lies beyond what can be sent out of a loop under XLA"


class _Collecting(Deferring):
    """Cuts the work of recording a second run into pieces, at its gradient calls and updates."""

    def __init__(self, stage: Stage, name_data: NameData, reruns: Reruns) -> None:
        super().__init__(stage, name_data, reruns)
        self.pieces: list[list[tuple[Callable[..., object], Sequence[Any]]]] = [[]]
        #: What the gauges showed at the end of each piece.
        self.shown: list[list[Value | None]] = []

    def _put_off(self, act: Callable[..., object], *arguments: Any, idle: Any = None) -> None:
        self.pieces[-1].append((act, arguments))

    def _begin(self, frame: Frame, step: Begin) -> None:
        pass

    def _wrote(self, frame: Frame, step: Wrote) -> None:
        pass

    def _glimpse(self, frame: Frame, step: Glimpse) -> None:
        if step.mark.is_pass or step.mark.is_update:
            readings = (t if type(t) is Reading else None for t in step.tensors)
            self.shown.append([reading and reading.value(self._numbers) for reading in readings])
            self.pieces.append([])


class Reruns:
    """Runs the fully instrumented copy of a pure function, for which the light one stood in."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._arrivals: list[Arrival] = []
        self._rewriter = Rewriter(self._arrivals.extend)
        stage.hooks.undo.callback(self._rewriter.close)

    def of(
        self,
        plan: Plan,
        name_data: NameData,
        inputs: Sequence[Tensor],
        priors: Mapping[Store, Tensor],
        arguments: Sequence[Any],
    ) -> Rerun:
        return Rerun(self, plan, name_data, inputs, priors, arguments)

    def run(self, light: Plan, inputs: Sequence[Tensor]) -> tuple[Plan, list[Arrival], str | None]:
        """The full plan, what its run sent out, and the error that ended it if one did."""
        plan = plan_function(self.stage, light.name, Route.SINKS, False, planner=RerunPlanner)
        assert plan is not None
        copy, count, error = self._rewriter.copy_of(plan), len(plan.outputs), None
        try:
            outputs = internals.run_function(copy.name, inputs, count + len(copy.extras))
            if plan.route is Route.RESULTS:
                self._arrivals += copy.arrivals(outputs[count:], self._rewriter.streamed)
        except tf.errors.OpError as failure:
            error = internals.describe_status(failure)
        arrivals, self._arrivals[:] = list(self._arrivals), []
        return plan, arrivals, error


class Rerun:
    """One call of a light copy. It is run again, in full, when its first piece is asked for."""

    def __init__(
        self,
        reruns: Reruns,
        plan: Plan,
        name_data: NameData,
        inputs: Sequence[Tensor],
        priors: Mapping[Store, Tensor],
        arguments: Sequence[Any],
    ) -> None:
        self.plan = plan
        self._reruns, self._stage, self._name_data = reruns, reruns.stage, name_data
        self._inputs, self._priors, self._arguments = inputs, priors, arguments
        self._count, self._step = 0, reruns.stage.rollback.step
        self._collected: _Collecting | None = None
        self._outputs: list[Any] = []
        self._error: str | None = None

    def put_off_next(self, shown: Glance) -> None:
        """All up to the gradient call or update that has just been reached."""
        self._stage.later(self._play_next, self._count, shown)
        self._count += 1

    def put_off_rest(self, results: Sequence[Tensor] | None = None) -> None:
        """`results` are those that an eager caller got."""
        idle = None
        if not self.plan.differentiates:
            idle = [*self._priors.values(), *self._inputs, *(results or ())]
        self._stage.later(self._play_rest, self._count, results, idle=idle)

    def _play_next(self, piece: int, shown: Glance) -> None:
        collected = self._collect()
        if piece >= len(collected.shown):
            raise Lost(NOT_REPRODUCED if self._error else BEYOND_BUFFER)
        if not all(map(_agree, shown.values(), collected.shown[piece])):
            raise Lost(NOT_REPRODUCED)
        self._play(collected, piece)

    def _play_rest(self, piece: int, results: Sequence[Tensor] | None) -> None:
        stage = self._stage
        values = [stage.value(tensor) for tensor in results or ()]
        # A function that only prepares data or evaluates is not run again while it does no harm.
        harmless = results is not None and all(value.finite for value in values if value)
        if harmless and not self._priors and not self._count:
            return
        collected = self._collect()
        for rest in range(piece, len(collected.pieces)):
            self._play(collected, rest)
        for tensor, value, later in zip(results or (), values, self._outputs, strict=False):
            again = later.thing if type(later) is Later else None
            if type(again) is Value and value and again.finite == value.finite:
                stage.remember(tensor, again)
        if stage.watcher:
            stage.watcher.replay_writes(self._priors, self._step)

    def _play(self, collected: _Collecting, piece: int) -> None:
        for act, arguments in collected.pieces[piece]:
            act(*arguments)
        collected.pieces[piece] = []

    def _collect(self) -> _Collecting:
        if self._collected is None:
            with internals.detached_eager_mode(), internals.not_taping():
                inputs = [self._stand_in(tensor) for tensor in self._inputs]
                plan, arrivals, self._error = self._reruns.run(self.plan, inputs)
            self._collected = collected = _Collecting(self._stage, self._name_data, self._reruns)
            collected.arrivals += arrivals
            self._outputs = finish(collected.play(Frame(plan, None, None), self._arguments)) or []
            if self._error:
                collected.failed(self._error)
        return self._collected

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """A variable that has changed is replaced by a new one with its old content."""
        store = self._stage.stores.of_handle(tensor)
        if store is None:
            return tensor
        content = self._priors[store] if store in self._priors else self._stage.earlier(store)
        return tensor if content is None else internals.new_handle(content, tensor.device)


def _agree(first: Value | None, second: Value | None) -> bool:
    return first is None or second is None or bool(first.variable) or values_agree(first, second)
