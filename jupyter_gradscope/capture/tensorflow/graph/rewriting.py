"""Makes the copy of a function that sends out its plan's tensors. The original stays as it is."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from .. import internals
from ..internals import Tensor
from ..light.gauges import Gauge, Gauges, working_dtype
from ..record.variables import Store
from . import streams
from .drafts import Draft
from .plan import Chunk, Enter, Fetch, Plan, Read, Route
from .player import Arrival

_copies = itertools.count()
_STATEFUL = {
    "PartitionedCall": "StatefulPartitionedCall",
    "StatelessWhile": "While",
    "StatelessIf": "If",
    "StatelessCase": "Case",
}


@dataclass(eq=False)
class Copy:
    name: str
    #: The dtypes of its further results.
    extras: list[int] = field(default_factory=list)
    #: Those results in order: a chunk's tensors, the records of one loop or branch, or a
    #: nested copy's. A buffer and its cursor come last, if there is a loop or branch.
    layout: list[Chunk | Enter | Copy] = field(default_factory=list)
    #: TensorFlow holds them only weakly.
    sinks: list[object] = field(default_factory=list)

    def arrivals(self, extras: Sequence[Tensor], chunks: Sequence[Chunk]) -> list[Arrival]:
        has_buffer = any(isinstance(part, Enter) for part in self.layout)
        reader = streams.Reader(extras[-2], extras[-1], chunks) if has_buffer else None
        found: list[Arrival] = []
        start = 0
        for part in self.layout:
            if isinstance(part, Enter):
                assert reader is not None
                found += reader.records_of(part)
            elif isinstance(part, Copy):
                found += part.arrivals(extras[start : (start := start + len(part.extras))], chunks)
            else:
                found.append((part, extras[start : (start := start + len(part.fetches))]))
        return found


class Rewriter:
    def __init__(self, receive: Callable[[list[Arrival]], None]) -> None:
        #: Ends the name of every copy, and is taken out of error messages.
        self.suffix = f"_gradscope{next(_copies)}"
        #: The chunks that travel through a buffer; a record names its chunk by position here.
        self.streamed: list[Chunk] = []
        self._receive = receive
        self._packing = streams.Packing()
        self._removals: list[Any] = []
        self._serial = itertools.count()

    def close(self) -> None:
        for remove in self._removals:
            remove()

    def copy_of(self, plan: Plan, outermost: bool = False) -> Copy:
        # Results cost less than a sink, and serve as well where all tensors leave at the end.
        route = Route.RESULTS if outermost and len(plan.chunks) == 1 else plan.route
        if route not in plan.copies:
            plan.copies[route] = self._build(plan, route)
        copy: Copy = plan.copies[route]
        return copy

    def saving_copy_of(self, plan: Plan, written: Mapping[int, Store]) -> Copy:
        """For an outermost call with one chunk. It takes a `SavedPriors`'s arguments too."""
        key = tuple((n, store.type_number, store.device) for n, store in written.items())
        if key not in plan.copies:
            plan.copies[key] = self._build(plan, Route.RESULTS, written)
        copy: Copy = plan.copies[key]
        return copy

    def _register(self, plan: Plan, draft: Draft) -> str:
        name = draft.proto.signature.name = f"{draft.name}{self.suffix}_{next(self._serial)}_"
        internals.add_function(draft.proto)
        removal = weakref.finalize(plan, internals.remove_function, name)
        removal.atexit = False
        self._removals = [*(r for r in self._removals if r.alive), removal]
        return name

    def _build(self, plan: Plan, route: Route, saved: Mapping[int, Store] | None = None) -> Copy:
        draft = Draft(plan.name, plan.definition)
        if saved:
            _add_saving(draft, saved)
        copy = Copy("")
        sinks = copy.sinks
        #: The last node that the next one to send tensors must wait for.
        previous: str | None = None
        stream = draft.add_arguments(streams.STATE) if route is Route.STREAM else None
        extras: list[tuple[str, int]] = []
        for chunk in plan.chunks:
            tensors = [_fetched(draft, fetch) for fetch in chunk.fetches.values()]
            if route is Route.SINKS:
                previous = self._add_sink(draft, tensors, previous, sinks, _one_arrival(chunk))
                writes = [f"^{draft.node_of(op).name}" for op in chunk.waits_for]
                draft.proto.node_def[-1].input.extend(writes)
                if chunk.holds_back is not None:
                    draft.node_of(chunk.holds_back).input.append(f"^{previous}")
            elif route is Route.RESULTS:
                extras += tensors
                copy.layout.append(chunk)
            else:
                assert stream is not None
                self.streamed.append(chunk)
                stream = self._packing.append(draft, stream, len(self.streamed) - 1, tensors)
            step = chunk.steps[-1] if chunk.steps else None
            if not isinstance(step, Enter):
                continue
            inner = self._redirect(draft, step)
            node = draft.node_of(step.node.op)
            if step.bodies[0].route is Route.STREAM:
                stream = self._thread(plan, draft, node, stream or self._packing.start(draft))
                copy.layout.append(step)
            elif step.bodies[0].route is Route.RESULTS:
                results = draft.extend_outputs(node, inner[0].extras)
                if route is Route.RESULTS:
                    extras += results
                    copy.layout.append(inner[0])
                else:
                    split = self._splitter(inner[0])
                    previous = self._add_sink(draft, results, node.name, sinks, split)
            else:
                node.op, previous = _STATEFUL.get(node.op, node.op), node.name
        if route is Route.SINKS:
            draft.must_run(previous)
        extras += zip(stream or (), streams.STATE, strict=False)
        draft.add_results(extras)
        copy.extras = [dtype for _, dtype in extras]
        copy.name = self._register(plan, draft)
        return copy

    def _redirect(self, draft: Draft, step: Enter) -> list[Copy]:
        """Make a node run the copies of its functions."""
        node = draft.node_of(step.owner or step.node.op)
        copies = [self.copy_of(body) for body in step.bodies]
        for function, copy in zip(draft.bodies_of(node), copies, strict=True):
            function.name = copy.name
        if node.op in internals.LOOPS:
            node.attr["parallel_iterations"].i = 1  # so that iterations arrive in order
        return copies

    def _thread(self, plan: Plan, draft: Draft, node: Any, stream: Sequence[str]) -> list[str]:
        """Pass the buffer through a call, loop or branch."""
        if node.op in internals.LOOPS:
            condition = Draft(node.attr["cond"].func.name)
            condition.add_arguments(streams.STATE)
            node.attr["cond"].func.name = self._register(plan, condition)
        return draft.pass_through(node, stream, streams.STATE, streams.SHAPES)

    def _splitter(self, copy: Copy) -> Callable[[Sequence[Tensor]], list[Arrival]]:
        return lambda tensors: copy.arrivals(tensors, self.streamed)

    def _add_sink(
        self,
        draft: Draft,
        tensors: Sequence[tuple[str, int]],
        previous: str | None,
        sinks: list[object],
        split: Callable[[Sequence[Tensor]], list[Arrival]],
    ) -> str:
        receive = self._receive
        token, sink = internals.register_sink(lambda received: receive(split(received)))
        sinks.append(sink)
        node = draft.add_node("EagerPyFunc", [name for name, _ in tensors], after=previous)
        node.attr["token"].s = token.encode()
        node.attr["Tin"].list.type[:] = [dtype for _, dtype in tensors]
        node.attr["Tout"].list.SetInParent()
        node.attr["is_async"].b = False
        return str(node.name)


def _add_saving(draft: Draft, written: Mapping[int, Store]) -> None:
    """Of the variables at these positions, before any op that may write to one."""
    names = [draft.proto.signature.input_arg[position].name for position in written]
    stores, handles = list(written.values()), set(names)
    users = [n for n in draft.proto.node_def if n.op != "ReadVariableOp" and handles & {*n.input}]
    target, stamp = draft.add_scalar(tf.resource), draft.add_scalar(tf.int32)
    reads = [
        draft.compute("ReadVariableOp", [name], dtype=store.dtype)
        for name, store in zip(names, stores, strict=True)
    ]
    pack = draft.add_node("OptionalFromValue", [stamp, *reads])
    types = [tf.int32.as_datatype_enum, *(store.type_number for store in stores)]
    pack.attr["Toutput_types"].list.type[:], pack.device = types, stores[0].device
    save = draft.add_node("AssignVariableOp", [target, f"{pack.name}:optional:0"])
    save.attr["dtype"].type = tf.variant.as_datatype_enum
    for node in users:
        node.input.append(f"^{save.name}")
    draft.must_run(save.name)


def _one_arrival(chunk: Chunk) -> Callable[[Sequence[Tensor]], list[Arrival]]:
    return lambda tensors: [(chunk, tensors)]


def _fetched(draft: Draft, fetch: Fetch) -> tuple[str, int]:
    if isinstance(fetch, Gauges):
        scalars = [_gauged(draft, gauge, fetch.dtype) for gauge in fetch.items]
        vector = draft.compute("Pack", scalars, T=fetch.dtype, N=len(scalars), axis=0)
        return vector, fetch.dtype.as_datatype_enum
    if not isinstance(fetch, Read):
        return draft.name_of(fetch), fetch.dtype.as_datatype_enum
    dtype = fetch.dtype.as_datatype_enum
    if fetch in draft.made:
        return draft.made[fetch], dtype
    after = draft.node_of(fetch.after).name if fetch.after else None
    node = draft.add_node("ReadVariableOp", [draft.name_of(fetch.handle)], after)
    node.attr["dtype"].type = dtype
    if fetch.before is not None:
        draft.node_of(fetch.before).input.append(f"^{node.name}")
    draft.made[fetch] = f"{node.name}:value:0"
    return draft.made[fetch], dtype


def _gauged(draft: Draft, gauge: Gauge, carrier: Any) -> str:
    tensor, dtype = _fetched(draft, gauge.source)[0], gauge.dtype
    if gauge.minus is not None:
        tensor = draft.compute("Sub", [tensor, _fetched(draft, gauge.minus)[0]], T=dtype)
    if dtype.is_complex:
        tensor = draft.compute("ComplexAbs", [tensor], T=dtype, Tout=dtype.real_dtype)
    wide = working_dtype(dtype)
    tensor = draft.cast(tensor, dtype.real_dtype, wide)
    if not gauge.exact:
        tensor = draft.compute("L2Loss", [tensor], T=wide)
    elif gauge.source.shape.rank != 0:
        flat = draft.compute("Reshape", [tensor, draft.constant([-1])], T=wide, Tshape=tf.int32)
        tensor = draft.compute("Sum", [flat, draft.constant(0)], T=wide, Tidx=tf.int32)
    return draft.cast(tensor, wide, carrier)
