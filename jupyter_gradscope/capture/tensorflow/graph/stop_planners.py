"""Plans for a run that may be stopped: what to keep for a rollback, and a watch's numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from .. import internals
from ..internals import Operation, Tensor
from ..light.gauges import Gauges, Reading
from . import purity
from .notes import Backward, Mark, Node
from .plan import Begin, Chunk, Enter, Given, Glimpse, Keep, Plan, Prime, Read, Route, Wrote
from .planner import MAY_RAISE, Planner


class StoppingPlanner(Planner):
    """Every op, and what each variable held before a step wrote to it."""

    keeps = True

    def _start(self) -> None:
        #: The calls, loops and branches whose own plans look after what they write.
        self._entered: dict[Operation, Enter] = {}
        self._tapes = 0
        plan = self._plan
        plan.differentiates = self._stage.library.differentiates(plan.name)
        self._begin(plan.differentiates)

    def _begin(self, is_step: bool) -> None:
        plan = self._plan
        keeps = plan.keeps = self.keeps and plan.route is not Route.STREAM
        if is_step and not plan.recording:
            self._add(Begin(commits=keeps))
        self._keep = (Keep({}), plan.chunks[-1], self._position) if keeps else None
        if self._keep:
            self._add(self._keep[0])

    def _mark(self, mark: Mark) -> None:
        if mark.opens_tape:
            self._tapes += 1
            if self._tapes > 1:
                self._begin(is_step=True)
        super()._mark(mark)

    def _node(self, node: Node) -> None:
        self._plan_op(node)
        step = self._entered.get(node.op)
        if self._keep and not (step and (step.bodies[0].keeps or step.bodies[0].light)):
            keep, chunk, position = self._keep
            for handle in self._written(node.op):
                key = self._key(handle)
                if key not in keep.reads and (read := self._place_read(handle, position)):
                    keep.reads[key] = chunk.fetches[id(read)] = read

    def _plan_op(self, node: Node) -> None:
        super()._node(node)

    def _add_enter(self, step: Enter, outputs: Sequence[Tensor]) -> None:
        self._entered[step.node.op] = step
        for body in step.bodies:
            in_loop = step.carried is not None and body.differentiates
            self._plan.trains_in_loop |= body.trains_in_loop or in_loop
        super()._add_enter(step, outputs)


class WatchingPlanner(StoppingPlanner):
    """As well, the norms by which a watch judges a step. The ops' tensors are only held."""

    def _start(self) -> None:
        self._positions: dict[Mark, int] = {}
        super()._start()

    def _mark(self, mark: Mark) -> None:
        super()._mark(mark)
        self._positions[mark] = self._position
        if mark.glance is None or not self._live.counts(mark):
            return
        tensors = [self._reading(thing) for thing in mark.tensors]
        afters = [
            None if position in mark.unwatched else self._content(handle, self._position)
            for position, handle in enumerate(mark.reads)
        ]
        handles, contents = [*map(self._ref, mark.reads)], [*map(self._gauge, afters)]
        priors, moves = [], []
        if mark.since in self._positions:
            for handle, after in zip(mark.since.reads, afters, strict=False):
                before = self._content(handle, self._positions[mark.since])
                priors.append(self._gauge(before))
                moves.append(self._gauge(after, before) if before else None)
        self._plan.matters |= mark.is_pass or mark.is_update
        self._add(Glimpse(mark, tensors, handles, contents, priors, moves))

    def _node(self, node: Node) -> None:
        super()._node(node)
        written = [] if node.op in self._entered else self._written(node.op)
        if written and self._plan.differentiates:
            self._plan.chunks[-1].waits_for.append(node.op)
        for handle in () if node.in_update else written:
            before = self._place_read(handle, self._position - 1)
            after = self._place_read(handle, self._position)
            if self._may_be_model(handle) and (old := self._gauge(before)):
                new, step = self._gauge(after), self._gauge(after, before)
                assert new
                self._plan.matters = True
                self._add(Wrote(self._key(handle), node.site, old, new, step))

    def _planner_for(self, node: Node, recording: bool) -> type[Planner]:
        """A step that can be run again needs to send out nothing but its norms."""
        op, library = node.op, self._stage.library
        if op.type in internals.CALLS and self._plan.route is Route.SINKS and not recording:
            name = self._plan.definition.callees[op][0]
            if self.keeps and purity.is_whole_step(library, name) and internals.can_nest_calls():
                inputs = (t for t in op.inputs if t.dtype in (tf.resource, tf.variant))
                if all(self._stored_type(tensor) is not None for tensor in inputs):
                    return LightPlanner
        return type(self)

    def _add_enter(self, step: Enter, outputs: Sequence[Tensor]) -> None:
        if step.bodies[0].light and not self._plan.light:
            self._prime(step.node.op, step.bodies[0])
        super()._add_enter(step, outputs)

    def _prime(self, op: Operation, body: Plan) -> None:
        written = set(map(id, self._written(op)))
        step = Prime(body, [])
        for tensor in op.inputs:
            fetch = tensor
            if tensor.dtype == tf.resource:
                before = self._place_read(tensor, self._position - 1)
                fetch = before if id(tensor) in written else None
            step.inputs.append(given := Given(self._ref(tensor)))
            if fetch is not None:
                self._plan.chunks[-1].fetches[id(given)] = fetch
        self._add(step)

    def _may_be_model(self, handle: Tensor) -> bool:
        """False for a metric's variable, where that shows while the graph is planned."""
        graph, tensor = self._plan.graph, self._source(handle)
        while tf.is_symbolic_tensor(tensor):
            captures = getattr(graph, "captures", ())
            tensor = next((outer for outer, inner in captures if inner is tensor), None)
            graph = getattr(tensor, "graph", None) if tf.is_symbolic_tensor(tensor) else None
        store = self._stage.stores.of_handle(tensor)
        return store is None or store.variable is not None

    def _reading(self, thing: Any) -> Any:
        """A variable is referred to, and any other tensor is measured."""
        if not isinstance(thing, tf.IndexedSlices | tf.Tensor):
            return None
        if thing.dtype == tf.resource:
            return self._ref(thing)
        tensor = thing.values if isinstance(thing, tf.IndexedSlices) else thing
        is_here = self._available(tensor) and tensor.graph is self._plan.graph
        return self._gauge(tensor) if is_here else None

    def _content(self, handle: Tensor, position: int) -> Read | None:
        local = self._local(handle)
        return None if local is None else self._place_read(local, position)

    def _gauge(self, source: Any, minus: Any = None) -> Reading | None:
        chunk: Chunk = self._plan.chunks[-1]
        gauges = chunk.gauges or Gauges()
        if reading := gauges.add(source, minus):
            chunk.gauges = chunk.fetches[id(gauges)] = gauges
        return reading


class RerunPlanner(WatchingPlanner):
    """For the second run of a function, on copies of its variables."""

    keeps = False


class LightPlanner(WatchingPlanner):
    """The norms alone."""

    keeps = False

    def _start(self) -> None:
        self._plan.light = True
        super()._start()

    def _plan_op(self, node: Node) -> None:
        entered = not node.in_update and not node.in_backward and self._enter(node)
        # A gradient call that has been made must be heard of, even if the run then raises.
        steps = self._plan.chunks[-1].steps if not entered and node.op.type in MAY_RAISE else ()
        if any(isinstance(step, Glimpse) for step in steps):
            self._cut(node.op)

    def _is_worth_entering(self, node: Node, bodies: Sequence[Plan]) -> bool:
        return any(body.matters for body in bodies)

    def _add_fallback(self, node: Node) -> None:
        pass

    def _backward(self, step: Backward) -> None:
        pass

    def _add_act(self, mark: Mark) -> None:
        pass

    def _need(self, thing: Any) -> Any:
        return self._ref(thing)
