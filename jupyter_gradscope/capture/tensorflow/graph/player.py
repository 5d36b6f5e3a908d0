"""Plays a plan into the recorder, with the tensors that a run of its graph sent out."""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ....trace import Value
from ..engine import COMPILED, PLAIN
from ..internals import Graph
from ..light.deferred_work import Later, resolved
from ..record.measuring import Summary, set_norm
from ..record.variables import Store
from ..record.writer import Origin, RecordedOp
from ..stage import Stage
from . import lists
from .notes import Definition, Node, Seen
from .plan import (
    Act,
    Assign,
    Begin,
    Chunk,
    Compute,
    Enter,
    Fallback,
    Keep,
    ListOp,
    Load,
    Outside,
    Overwrite,
    Plan,
    Pull,
    Read,
    Ref,
    Route,
    Slices,
    Step,
)
from .planner import Planner

BUFFER_FULL = (
    "A loop or branch under XLA made more numbers than its buffer holds, so the rest of it was "
    "seen as one op. Without `jit_compile` it is traced in full."
)
#: By name, since a replay's own bound methods would tie it and its tensors into a cycle.
_PLAYERS = {
    Compute: "_compute",
    Fallback: "_fallback",
    Load: "_load",
    Assign: "_assign",
    Overwrite: "_overwrite",
    ListOp: "_list_op",
    Pull: "_pull",
    Act: "_act",
    Begin: "_begin",
    Keep: "_keep",
}

#: The tensors of one chunk, in the order of its fetches. No chunk: the XLA buffer ran out here.
Arrival = tuple[Chunk | None, Sequence[Any]]
#: It pauses whenever it needs an arrival that has not come yet.
Playing = Generator[None, None, Any]


class _BufferFull(Exception):
    pass


@dataclass(slots=True, eq=False)
class Frame:
    """One run of one graph."""

    plan: Plan
    parent: Frame | None
    #: For a backward graph, the run of the forward graph.
    partner: Frame | None
    #: By key: values, variables and lists.
    things: dict[int, Any] = field(default_factory=dict)
    #: By key: tensors that have arrived and are not measured yet.
    raw: dict[int, Any] = field(default_factory=dict)
    #: What each node became, kept for its backward: an op, or the frames that it ran.
    done: dict[Node, RecordedOp | list[Frame]] = field(default_factory=dict)

    @property
    def in_step(self) -> bool:
        """Whether a gradient may pass through its ops."""
        return self.plan.differentiates or self.plan.recording or self.partner is not None

    def find(self, node: Node | Later | None) -> RecordedOp | list[Frame] | None:
        if not isinstance(node, Node):
            return resolved(node)  # type: ignore[no-any-return]
        found = self.done.get(node)
        if found is None and self.partner:
            found = self.partner.find(node)
        return self.parent.find(node) if found is None and self.parent else found


class Replay:
    def __init__(self, stage: Stage, name_data: Callable[[Any, Value], str | None]) -> None:
        self.arrivals: deque[Arrival] = deque()
        self._stage, self._writer, self._recorder = stage, stage.writer, stage.recorder
        self._name_data = name_data
        self._awaited: tuple[Frame, Chunk] | None = None
        #: The tensors of the current chunk that were beyond the budget.
        self._unheld: dict[Value, Any] = {}

    def play(self, frame: Frame, arguments: Sequence[Any]) -> Playing:
        """Play one run of a graph; the result is what its outputs are."""
        plan = frame.plan
        frame.things.update(zip(plan.inputs, arguments, strict=False))
        for chunk in plan.chunks:
            self._awaited = frame, chunk
            frame.raw.update(zip(chunk.fetches, (yield from self._take(plan, chunk)), strict=True))
            last = chunk.steps[-1] if chunk.steps else None
            if isinstance(last, Enter):
                self._play_steps(frame, chunk, chunk.steps[:-1])
                yield from self._enter(frame, last)
            else:
                self._play_steps(frame, chunk, chunk.steps)
        outputs = self._hand_over(frame, plan.outputs)
        self._leave(frame)
        return outputs

    def failed(self, message: str) -> None:
        """The run raised. If the op that was waited for did, record it."""
        self._writer.call = None
        frame, chunk = self._awaited or (None, None)
        step = chunk.steps[0] if chunk and chunk.steps else None
        if frame and isinstance(step, Compute) and step.node.op.name in message:
            inputs = [self._value(frame, ref) for ref in step.inputs]
            origin = self._origin(frame, step.node)
            if self._recorder.tracing:
                self._writer.kernel_op(step.kernel, step.attrs, origin, inputs, (), message)

    def _play_steps(self, frame: Frame, chunk: Chunk, steps: Sequence[Step]) -> None:
        rollback = self._stage.rollback
        on_device = self._stage.backlog and self._recorder.tracing
        with self._stage.meter.together(list(frame.raw.values()) if on_device else ()):
            for step in steps:
                if not rollback.halted or type(step) is Keep:
                    getattr(self, _PLAYERS[type(step)])(frame, step)
        self._unheld.clear()

    def _hand_over(self, frame: Frame, refs: Sequence[Ref]) -> list[Any]:
        """What goes into a body, or comes out of it."""
        return [self._thing(frame, ref) for ref in refs]

    def _leave(self, frame: Frame) -> None:
        frame.raw.clear()
        frame.things.clear()

    def _begin(self, frame: Frame, step: Begin) -> None:
        self._stage.begin_step(in_graph=True, commits=step.commits)

    def _keep(self, frame: Frame, step: Keep) -> None:
        priors = self._stage.rollback.priors
        for key, read in step.reads.items():
            prior, store = frame.raw.pop(id(read)), frame.things.get(key)
            if type(store) is Store and store not in priors:
                priors[store] = prior

    def _peek(self) -> Generator[None, None, Chunk]:
        while not self.arrivals:
            yield
        if (chunk := self.arrivals[0][0]) is None:
            self.arrivals.popleft()
            raise _BufferFull
        return chunk

    def _take(self, plan: Plan, chunk: Chunk) -> Playing:
        if plan.route is Route.NONE:
            return list(chunk.fetches.values())
        if (yield from self._peek()) is not chunk:
            raise RuntimeError(f"tensors of {plan.name} arrived out of order")
        return self.arrivals.popleft()[1]

    def _enter(self, frame: Frame, step: Enter) -> Playing:
        node = step.node
        forward = frame.find(node.forward)
        partners = list(forward) if isinstance(forward, list) else []
        keep = node.differentiated or frame.plan.recording
        frames: list[Frame] = []
        things = self._hand_over(frame, step.arguments)
        outputs = things
        try:
            while body := (yield from self._next_body(step, again=outputs is not things)):
                inner = Frame(body, frame, partners.pop() if partners else None)
                outputs = yield from self.play(inner, things)
                if keep:
                    frames.append(inner)
                if step.carried is None:
                    break
                things[: step.carried] = outputs[: step.carried]
        except _BufferFull:
            if frame.plan.route is Route.STREAM:
                raise
            self._recorder.add_blind_spot(BUFFER_FULL)
            self._stage.later(self._overwrite, frame, Overwrite(step.arguments))
            return
        frame.done[node] = frames
        for key, thing in zip(step.outputs, outputs, strict=False):
            if key is not None and thing is not None:
                frame.things[key] = thing

    def _next_body(self, step: Enter, again: bool) -> Generator[None, None, Plan | None]:
        if step.bodies[0].route is Route.NONE:
            return None if again else step.bodies[0]
        chunk = yield from self._peek()
        return next((body for body in step.bodies if body.chunks[0] is chunk), None)

    def _origin(self, frame: Frame, node: Node) -> Origin:
        engine = COMPILED if frame.plan.route in (Route.RESULTS, Route.STREAM) else PLAIN
        forward = frame.find(node.forward) if node.in_backward else None
        derived_from = forward.op if isinstance(forward, RecordedOp) else None
        return Origin(node.site, node.scope, engine, derived_from)

    def _is_taped(self, frame: Frame, node: Node) -> bool:
        return node.taped or node.differentiated or frame.plan.recording

    def _compute(self, frame: Frame, step: Compute) -> None:
        if not self._recorder.tracing:
            return
        node, kind = step.node, step.kernel
        inputs = [self._value(frame, ref, step.reads.get(i)) for i, ref in enumerate(step.inputs)]
        tracked = (
            self._is_taped(frame, node)
            and kind.name != "detach"
            and any(value.tracked for value in inputs if value)
        )
        if step.blind_spot:
            self._recorder.add_blind_spot(step.blind_spot)
        if not any(inputs) or (node.in_backward and not tracked):
            return
        origin = self._origin(frame, node)
        if custom := node.custom:
            count = custom.results
            operands = [*[None] * count, *inputs[count:]]
            written = self._writer.custom_op(
                custom.name, origin, operands, inputs[:count], tracked, custom.function
            )
            for position, value in zip(written.outputs, written.op.outputs, strict=True):
                frame.things[step.outputs[position] or 0] = value
        else:
            outputs = [self._value(frame, key) for key in step.outputs]
            for value in filter(None, outputs):
                value.tracked = tracked and value.floating
                if not value.finite:
                    self._hold_operands(inputs)
            if not any(outputs) or kind.makes_literal(inputs, outputs):
                return
            written = self._writer.kernel_op(kind, step.attrs, origin, inputs, outputs)
        frame.done[node] = written

    def _hold_operands(self, inputs: Sequence[Value | None]) -> None:
        for value in inputs:
            if value and (tensor := self._unheld.pop(value, None)) is not None:
                self._stage.meter.hold_again(value, tensor, suspect=True)

    def _fallback(self, frame: Frame, step: Fallback) -> None:
        if step.whole.node not in frame.done:
            self._compute(frame, step.whole)

    def _load(self, frame: Frame, step: Load) -> None:
        store = self._thing(frame, step.handle)
        if isinstance(store, Store) and self._recorder.tracing:
            read = functools.partial(self._measure, frame, step.output)
            frame.things[step.output] = self._writer.content(store, read)

    def _assign(self, frame: Frame, step: Assign) -> None:
        store = self._thing(frame, step.inputs[0])
        if not isinstance(store, Store):
            return
        origin = self._origin(frame, step.node)
        if not self._recorder.tracing:
            self._writer.count_write(store, origin)
            return
        operands = [self._value(frame, ref) for ref in step.inputs[1:]]
        after = self._measure(frame, id(step.after)) if step.after else operands[0]
        old = self._value(frame, step.inputs[0], step.before)
        if old is None and after is not None:
            old = Value(after.shape, after.dtype, variable=store.variable)
        self._writer.write(step.kernel, origin, store, [old, *operands], after)

    def _overwrite(self, frame: Frame, step: Overwrite) -> None:
        for ref in step.handles:
            if isinstance(store := self._thing(frame, ref), Store):
                store.content = None

    def _list_op(self, frame: Frame, step: ListOp) -> None:
        if self._recorder.tracing:
            frame.things[step.output], written = lists.play(
                self._writer,
                step.kind,
                self._origin(frame, step.node),
                [self._thing(frame, ref) for ref in step.inputs],
                functools.partial(self._measure, frame, step.output),
                self._is_taped(frame, step.node),
            )
            if written:
                frame.done[step.node] = written

    def _pull(self, frame: Frame, step: Pull) -> None:
        forward = frame.find(step.forward)
        if not isinstance(forward, RecordedOp) or not self._recorder.tracing:
            return
        op = forward.op
        if not any(value.tracked for value in op.outputs):
            return
        incoming: Sequence[Any] = [self._value(frame, ref) for ref in step.incoming]
        outgoing: Sequence[Any] = [self._value(frame, ref) for ref in step.outgoing]
        if isinstance(step.forward, Node) and (kind := step.forward.op.type) in lists.KINDS:
            incoming, outgoing = lists.pulled(self._writer, kind, incoming, outgoing)
        self._writer.backward(forward, incoming, outgoing, step.vectorized)

    def _act(self, frame: Frame, step: Act) -> None:
        tracing = self._recorder.tracing
        for ref in step.gradients if tracing else ():
            raw = frame.raw.get(ref) if isinstance(ref, int) else None
            if gradient := self._value(frame, ref):
                set_norm(gradient, raw)
        values = [self._value(frame, ref) if tracing else None for ref in step.tensors]
        reads: list[tuple[Any, Callable[[], Value | None]]] = []
        for ref, read in step.reads:
            store = self._thing(frame, ref)
            if read is None:
                reads.append((store, functools.partial(self._stage.read, store)))
            else:
                reads.append((store, functools.partial(self._measure, frame, id(read))))
        step.mark.act(Seen(values, reads, frame.plan.recording))

    def _value(self, frame: Frame, ref: Ref, read: Read | None = None) -> Value | None:
        """The value of a tensor, or the content of a variable."""
        thing = self._thing(frame, ref)
        if type(thing) is Store:
            return self._writer.content(thing, functools.partial(self._content, frame, thing, read))
        return thing if type(thing) is Value else None

    def _content(self, frame: Frame, store: Store, read: Read | None) -> Value | None:
        if read is not None:
            return self._measure(frame, id(read))
        # A variable that the graph leaves alone still holds what it held then.
        return None if store in self._stage.changing else self._stage.read(store)

    def _thing(self, frame: Frame, ref: Ref) -> Any:
        if type(ref) is int:
            thing = frame.things.get(ref)
            if type(thing) is Later:
                if thing.thing is None and thing.tensor is not None:
                    thing.thing = self._stage.meter.measure(thing.tensor)
                thing = thing.thing
            if thing is None:
                thing = frame.things[ref] = self._first_sight(frame, ref)
            return thing
        if isinstance(ref, Outside):
            return self._stage.stores.of_handle(ref.tensor) or self._stage.value(ref.tensor)
        return self._slices(frame, ref) if isinstance(ref, Slices) else None

    def _first_sight(self, frame: Frame, key: int) -> Any:
        plan = frame.plan
        if key in plan.constants:
            return copy.copy(plan.constants[key])  # an old segment drops the numbers of its own
        if key not in frame.raw:
            outer = frame.parent and self._thing(frame.parent, key)
            return outer or self._stage.stores.by_id(key)
        measured = self._measure(frame, key) if self._recorder.tracing else None
        if measured and not measured.finite and key in plan.data:
            measured.name = self._name_data(plan.data[key], measured)
        return measured

    def _measure(self, frame: Frame, key: int) -> Value | None:
        tensor = frame.raw.pop(key, None)
        if frame.plan.route is Route.NONE:
            return self._stage.meter.without_numbers(tensor)
        value = None if tensor is None else self._stage.meter.measure(tensor)
        if value and isinstance(value.held, Summary):
            self._unheld[value] = tensor
        return value

    def _slices(self, frame: Frame, ref: Slices) -> Value | None:
        key = hash(ref[:2])
        if key not in frame.things:
            rows, indices, shape = (self._value(frame, part) for part in ref)
            dims = shape.held.array() if shape and shape.held else None
            frame.things[key] = (
                rows
                and indices
                and self._stage.meter.of_slices(
                    rows, indices, None if dims is None else dims.tolist()
                )
            )
        found: Value | None = frame.things[key]
        return found


def finish(playing: Playing) -> list[Any] | None:
    """Play what has arrived; the result is the graph's outputs if it was played to its end."""
    try:
        next(playing)
    except StopIteration as end:
        return list(end.value or ())
    return None


def replay_without_numbers(stage: Stage, graph: Graph) -> None:
    """Hand over a graph that raised while it was traced, with its gradients that are None."""
    definition = Definition.of(graph)
    definition.inputs = [op.outputs[0] for op in graph.get_operations() if op.type == "Placeholder"]
    definition.must_run = definition.ops
    plan = Plan(graph.name, graph, definition, Route.NONE, recording=False)
    own = range(len(definition.inputs))
    Planner(stage, stage.library.open(graph), plan, own_inputs=own).finish()
    captured = {id(inner): stage.stores.of_handle(outer) for outer, inner in graph.captures}
    replay = Replay(stage, lambda tensor, value: None)
    finish(replay.play(Frame(plan, None, None), [captured.get(key) for key in plan.inputs]))
