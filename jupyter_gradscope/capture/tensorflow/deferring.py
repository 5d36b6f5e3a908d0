"""Plays a plan under a watch: the norms at once, and the ops only if the step is replayed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...trace import Value
from . import internals
from .gauges import Reading
from .guarding import RerunPlanner
from .internals import Tensor
from .journal import Later, Lost
from .notes import Move, Seen
from .plan import Begin, Chunk, Glimpse, Keep, Outside, Plan, Prime, Ref, Route, Step, Wrote
from .planning import plan_function
from .replay import Arrival, Frame, Playing, Replay, finish
from .rewriting import Rewriter
from .stage import Stage
from .variables import Store

NOT_REPRODUCED = "a second run of its graph gave other numbers"
BEYOND_BUFFER = "it lies beyond what can be sent out of a loop under XLA"
#: Two runs of a step differ by rounding, which in half precision is coarse.
_TOLERANCE = 0.05

NameData = Callable[[Any, Value], str | None]


class Deferring(Replay):
    def __init__(self, stage: Stage, name_data: NameData, reruns: Reruns) -> None:
        super().__init__(stage, name_data)
        self._reruns = reruns
        #: The second run of the function whose light copy is being played.
        self.rerun: Rerun | None = None
        self._numbers: list[float] = []
        self._updates: list[Glimpse] = []
        self._at_once: dict[type, Callable[[Frame, Any], None]] = {
            Begin: self._begin,
            Keep: self._keep,
            Prime: self._prime,
            Glimpse: self._glimpse,
            Wrote: self._wrote,
        }

    def play(self, frame: Frame, arguments: Sequence[Any]) -> Playing:
        outputs = yield from super().play(frame, arguments)
        if self.rerun and self.rerun.plan is frame.plan and frame.parent:
            self.rerun.put_off_rest()
            self.rerun = None
        return outputs

    def failed(self, message: str) -> None:
        if self.rerun:
            self.rerun.put_off_rest()
        else:
            self._put_off(super().failed, message)

    def _put_off(self, act: Callable[..., object], *arguments: Any, idle: Any = None) -> None:
        self._stage.later(act, *arguments, idle=idle)

    def _play_steps(self, frame: Frame, chunk: Chunk, steps: Sequence[Step]) -> None:
        plan = frame.plan
        self._updates = chunk.updates
        if chunk.gauges:
            self._numbers = np.asarray(frame.raw.pop(id(chunk.gauges))).tolist()
        for at_once, run in itertools.groupby(steps, lambda step: type(step) in self._at_once):
            if at_once:
                for step in run:
                    if type(step) in (Keep, Prime) or not self._stage.rollback.halted:
                        self._at_once[type(step)](frame, step)
            elif not (plan.light or self._stage.rollback.halted):
                idle = None if frame.in_step else list(frame.raw.values())
                self._put_off(super()._play_steps, frame, chunk, list(run), idle=idle)

    def _hand_over(self, frame: Frame, refs: Sequence[Ref]) -> list[Any]:
        things = [self._store(frame, ref) for ref in refs]
        if frame.plan.light:
            return things
        owed = []
        for position, ref in enumerate(refs):
            if things[position] is None and ref is not None:
                thing = frame.things.get(ref) if type(ref) is int else None
                if thing is None:
                    thing = Later(frame.raw.get(ref) if type(ref) is int else None)
                    owed.append((thing, ref))
                    if type(ref) is int and ref in frame.plan.constants:
                        thing.thing = self._thing(frame, ref)
                things[position] = thing
        if owed:
            self._put_off(self._fill, frame, owed, idle=None if frame.in_step else ())
        return things

    def _fill(self, frame: Frame, owed: Sequence[tuple[Later, Ref]]) -> None:
        for later, ref in owed:
            later.thing = self._thing(frame, ref)

    def _leave(self, frame: Frame) -> None:
        """The frame's tensors live as long as the journal refers to it."""

    def _store(self, frame: Frame | None, ref: Ref) -> Store | None:
        if isinstance(ref, Outside):
            return self._stage.stores.of_handle(ref.tensor)
        thing = frame.things.get(ref) if frame and type(ref) is int else None
        return thing if type(thing) is Store else None

    def _prime(self, frame: Frame, step: Prime) -> None:
        stores = [self._store(frame, given.ref) for given in step.inputs]
        tensors = [frame.raw.pop(id(given), None) for given in step.inputs]
        pairs = list(zip(stores, tensors, strict=True))
        priors = {store: tensor for store, tensor in pairs if store and tensor is not None}
        for store, prior in priors.items():
            self._stage.rollback.priors.setdefault(store, prior)
        inputs = [store.handle if store else tensor for store, tensor in pairs]
        arguments = self._hand_over(frame, [given.ref for given in step.inputs])
        for argument, tensor in zip(arguments, tensors, strict=True):
            if type(argument) is Later and argument.tensor is None:
                argument.tensor = tensor
        self.rerun = self._reruns.of(step.body, self._name_data, inputs, priors, arguments)

    def _glimpse(self, frame: Frame, step: Glimpse) -> None:
        tensors = [t if type(t) is Reading else self._store(frame, t) for t in step.tensors]
        reads = [(self._store(frame, ref), reading) for ref, reading in step.reads]
        seen = Seen.of_numbers(self._numbers, tensors, reads, step.moves, frame.plan.recording)
        if self.rerun and (step.mark.is_pass or step.mark.is_update):
            self.rerun.put_off_next(seen.values)
        if step.mark.is_update:
            later = (chunk for chunk, _ in self.arrivals if chunk and chunk.updates)
            self._stage.recorder.lagging = step is not self._updates[-1] or any(later)
        assert step.mark.glance
        step.mark.glance(seen)

    def _wrote(self, frame: Frame, step: Wrote) -> None:
        store, watcher = self._store(frame, step.handle), self._stage.watcher
        if store and store.variable and watcher:
            numbers = self._numbers
            move = Move(step.before.value(numbers), step.size.number(numbers))
            watcher.moved(store, step.site, step.after.value(numbers), move)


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
        self._count = 0
        self._collected: _Collecting | None = None
        self._outputs: list[Any] = []
        self._error: str | None = None

    def put_off_next(self, shown: Sequence[Value | None]) -> None:
        """All up to the gradient call or update that has just been reached."""
        self._stage.later(self._play_next, self._count, shown)
        self._count += 1

    def put_off_rest(self, results: Sequence[Tensor] | None = None) -> None:
        """`results` are those that an eager caller got."""
        held = [*self._priors.values(), *(t for t in self._inputs if t.dtype != tf.resource)]
        idle = None if self.plan.differentiates else [*held, *(results or ())]
        self._stage.later(self._play_rest, self._count, results, idle=idle)

    def _play_next(self, piece: int, shown: Sequence[Value | None]) -> None:
        collected = self._collect()
        if piece >= len(collected.shown):
            raise Lost(NOT_REPRODUCED if self._error else BEYOND_BUFFER)
        if not all(map(_agree, shown, collected.shown[piece])):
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
            stage.watcher.contents.update(dict.fromkeys(self._priors))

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
    if first is None or second is None or first.variable:
        return True
    if not (first.finite and second.finite):
        return first.finite == second.finite
    return first.size != 1 or abs(first.high - second.high) <= _TOLERANCE * max(first.largest, 1)
