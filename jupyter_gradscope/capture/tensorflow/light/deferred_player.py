"""Plays a plan under a watch: the norms at once, and the ops only if the step is replayed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ....trace import Value
from .. import internals
from ..graph.notes import Glance, Move
from ..graph.plan import Begin, Chunk, Glimpse, Keep, Outside, Plan, Prime, Ref, Step, Wrote
from ..graph.player import Frame, Playing, Replay
from ..internals import Tensor
from ..record.variables import Store
from ..stage import Stage
from .deferred_work import Later
from .gauges import Reading

NameData = Callable[[Any, Value], str | None]
#: The methods for the steps that are not put off.
_AT_ONCE = {Begin: "_begin", Keep: "_keep", Prime: "_prime", Glimpse: "_glimpse", Wrote: "_wrote"}


class SecondRun(Protocol):
    """A call of a pure function, which is run again in full if its work is ever asked for."""

    plan: Plan

    def put_off_next(self, shown: Glance) -> None: ...

    def put_off_rest(self, results: Sequence[Tensor] | None = None) -> None: ...


class SecondRuns(Protocol):
    def of(
        self,
        plan: Plan,
        name_data: NameData,
        inputs: Sequence[Tensor],
        priors: Mapping[Store, Tensor],
        arguments: Sequence[Any],
    ) -> SecondRun: ...


class Deferring(Replay):
    def __init__(self, stage: Stage, name_data: NameData, reruns: SecondRuns) -> None:
        super().__init__(stage, name_data)
        self._reruns = reruns
        #: The second run of the function whose light copy is being played.
        self.rerun: SecondRun | None = None
        self._numbers: list[float] = []
        self._updates: list[Glimpse] = []
        #: Whether the function has made more updates after the latest that was played.
        self._is_behind = False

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
            self._numbers = chunk.gauges.numbers_in(_listed(frame.raw.pop(id(chunk.gauges))))
        for at_once, run in itertools.groupby(steps, lambda step: type(step) in _AT_ONCE):
            if at_once:
                for step in run:
                    if type(step) in (Keep, Prime) or not self._stage.rollback.halted:
                        self._play_at_once(frame, step)
            elif not (plan.light or self._stage.rollback.halted):
                idle = None if frame.in_step else list(frame.raw.values())
                self._put_off(super()._play_steps, frame, chunk, list(run), idle=idle)

    def _play_at_once(self, frame: Frame, step: Step) -> None:
        if type(step) is Glimpse and step.mark.is_update:
            later = (chunk for chunk, _ in self.arrivals if chunk and chunk.updates)
            self._is_behind = step is not self._updates[-1] or any(later)
        play = getattr(self, _AT_ONCE[type(step)])
        if self._is_behind:
            with self._stage.recorder.lag():
                play(frame, step)
        else:
            play(frame, step)

    def _hand_over(self, frame: Frame, refs: Sequence[Ref]) -> list[Any]:
        things: list[Any] = [self._store(frame, ref) for ref in refs]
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
        """The frame's tensors live as long as the deferred refers to it."""

    def _store(self, frame: Frame | None, ref: Ref) -> Store | None:
        if isinstance(ref, Outside):
            return self._stage.stores.of_handle(ref.tensor)
        thing = frame.things.get(ref) if frame and type(ref) is int else None
        return thing if type(thing) is Store else None

    def _stores(self, frame: Frame, refs: Sequence[Any]) -> list[Store | None]:
        if {Outside}.issuperset(map(type, refs)):  # as the variables of a model are
            return self._stage.stores.of_handles(itertools.chain(*refs))
        return [self._store(frame, ref) for ref in refs]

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
        tensors = [t if isinstance(t, Reading) else self._store(frame, t) for t in step.tensors]
        readings = step.contents, step.priors, step.moves
        stores = self._stores(frame, step.handles)
        glance = Glance(self._numbers, tensors, stores, *readings, frame.plan.recording)
        if self.rerun and (step.mark.is_pass or step.mark.is_update):
            self.rerun.put_off_next(glance)
        assert step.mark.glance
        step.mark.glance(glance)

    def _wrote(self, frame: Frame, step: Wrote) -> None:
        store, watcher = self._store(frame, step.handle), self._stage.watcher
        if store and store.variable and watcher:
            numbers = self._numbers
            size = numbers[step.size.position] if step.size else None
            move = Move(step.before.value(numbers), size)
            watcher.moved(store, step.site, step.after.value(numbers), move)


def _listed(vector: Any) -> list[float]:
    """What comes out of a loop under XLA is on the host already."""
    array = vector if isinstance(vector, np.ndarray) else internals.host_array(vector)
    return list(array.tolist())
