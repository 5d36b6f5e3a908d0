"""What is noted about a graph while it is traced. The graph itself is left as it is."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....source import Site
from ....trace import Value
from .. import internals
from ..hooks import Hooks
from ..internals import Graph, Operation, Tensor
from ..light.deferred_work import Later
from ..light.gauges import Reading
from ..record.variables import Store

_KEY = "_gradscope_notes"
_POSITION = operator.attrgetter("position")


class Custom(NamedTuple):
    """The `IdentityN` by which `custom_gradient` joins results to arguments, results first."""

    name: str
    results: int
    function: Callable[..., Any] | None


@dataclass(slots=True, eq=False)
class Node:
    op: Operation
    site: Site
    scope: str
    #: The op's outputs before a gradient call added any.
    outputs: list[Tensor]
    #: Whether a tape that was opened in this graph records it.
    taped: bool = False
    differentiated: bool = False
    #: Whether it is part of a gradient computation, and of which op's backward.
    in_backward: bool = False
    forward: Node | Later | None = None
    in_update: bool = False
    literal: bool = False
    #: The user's name for a constant made from data that is not finite.
    name: str | None = None
    custom: Custom | None = None
    #: For a call, loop or branch: whether the ops inside it are recorded in its place.
    entered: bool = False
    #: Whether they are under XLA, where that holds only as far as its buffer reaches.
    streamed: bool = False


@dataclass(slots=True, eq=False)
class Backward:
    forward: Node | Later
    #: Tensors, `IndexedSlices` or None.
    incoming: Sequence[Any]
    outgoing: Sequence[Any]
    #: Whether the gradients have a leading axis for the rows of a Jacobian.
    vectorized: bool = False


class Move(NamedTuple):
    before: Value
    #: The norm of the change.
    size: float | None


class Seen(NamedTuple):
    """What a mark is given when its place is reached."""

    #: One for each of its tensors; for a variable's handle, the content that ops have read.
    values: list[Value | None]
    #: The store behind each of its handles, and a way to measure what that holds now.
    reads: list[tuple[Any, Callable[[], Value | None]]]
    #: Whether a tape outside the graph is recording.
    recording: bool
    #: From a glance: how the variables that an earlier mark read have changed since.
    moves: Sequence[Move | None] = ()


class Glance(NamedTuple):
    """What a watch is given there: where among some numbers the norms are."""

    numbers: list[float]
    tensors: Sequence[Reading | Store | None]
    stores: Sequence[Store | None]
    contents: Sequence[Reading | None]
    #: For each variable that an earlier mark read: its content then, and its change since.
    priors: Sequence[Reading | None]
    moves: Sequence[Reading | None]
    recording: bool

    def norms(self, readings: Sequence[Any]) -> list[float]:
        return [*map(abs, map(self.numbers.__getitem__, map(_POSITION, readings)))]

    def value(self, thing: Reading | Store | None) -> Value | None:
        if isinstance(thing, Reading):
            return thing.value(self.numbers)
        return thing.outline if thing else None

    def values(self) -> list[Value | None]:
        return list(map(self.value, self.tensors))

    def seen(self) -> Seen:
        reads = zip(self.stores, self.contents, strict=True)
        return Seen(
            self.values(),
            [(store, functools.partial(self.value, content)) for store, content in reads],
            self.recording,
            [
                old and step and Move(old.value(self.numbers), self.numbers[step.position])
                for old, step in zip(self.priors, self.moves, strict=True)
            ],
        )


@dataclass(slots=True, eq=False)
class Mark:
    """Something to do at one place in the order of ops, such as ending a gradient call."""

    act: Callable[[Seen], None]
    tensors: Sequence[Any] = ()
    reads: Sequence[Tensor] = ()
    #: Those of `tensors` that need their exact norm.
    gradients: Sequence[Any] = ()
    #: Marks of one gradient call or update share this. They count only if one of its tensors or
    #: ops runs, or if it is empty.
    anchors: list[Any] = field(default_factory=list)
    #: Tensors worth computing for its sake even if nothing else uses them.
    roots: Sequence[Tensor] = ()
    is_pass: bool = False
    is_update: bool = False
    opens_tape: bool = False
    #: Under a watch `act` is put off, and this is called at once.
    glance: Callable[[Glance], None] | None = None
    #: An earlier mark that read the same variables first, for `Seen.moves`.
    since: Mark | None = None
    #: The positions of `reads` that a glance does without.
    unwatched: range = range(0)


@dataclass(slots=True, eq=False)
class Definition:
    """A graph as it was when a function was made from it. Gradient calls add to it later."""

    graph: Graph
    inputs: list[Tensor]
    outputs: list[Tensor]
    ops: list[Operation]
    must_run: list[Operation]
    #: For each call, loop and branch, the names of its functions.
    callees: dict[Operation, list[str]] = field(default_factory=dict)
    #: Whether XLA compiles it, and whether Grappler may swap it for a fused kernel.
    compiled: bool = False
    swappable: bool = False

    @classmethod
    def of(cls, graph: Graph) -> Definition:
        placeholders = {tensor.op for tensor in graph.inputs}
        ops = [op for op in graph.get_operations() if op not in placeholders]
        callees = {op: names for op in ops if (names := internals.callees(op))}
        outputs, must_run = list(graph.outputs), list(graph.control_outputs)
        return cls(graph, list(graph.inputs), outputs, ops, must_run, callees)


@dataclass(eq=False)
class Notes:
    steps: list[Node | Backward | Mark] = field(default_factory=list)
    nodes: dict[Operation, Node] = field(default_factory=dict)
    definitions: dict[str, Definition] = field(default_factory=dict)
    open_tapes: int = 0
    #: Whatever was derived from these notes and should live as long as the graph.
    derived: dict[Any, Any] = field(default_factory=dict)


class Library:
    """The notes of one check. Each hangs on its graph, so that neither keeps the other alive."""

    def __init__(self, hooks: Hooks) -> None:
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self.by_function: weakref.WeakValueDictionary[str, Notes] = weakref.WeakValueDictionary()
        #: Names of functions that already have their blind spot.
        self.explained: set[str] = set()
        self._barren: Graph | None = None
        hooks.undo.callback(self._forget)

    def note_barren(self, graph: Graph) -> None:
        """A gradient came back None in this graph, which is being traced."""
        self._barren = graph

    def take_barren(self) -> Graph | None:
        graph, self._barren = self._barren, None
        return graph

    def find(self, graph: Graph) -> Notes | None:
        return getattr(graph, _KEY, None)

    def open(self, graph: Graph) -> Notes:
        notes = self.find(graph)
        if notes is None:
            notes = Notes()
            setattr(graph, _KEY, notes)
            self._graphs.add(graph)
        return notes

    def node(self, op: Operation) -> Node | None:
        notes = self.find(op.graph)
        return notes.nodes.get(op) if notes else None

    def differentiates(self, name: str) -> bool:
        """Whether a function, or one that it runs, makes a gradient call."""
        notes = self.by_function.get(name)
        if notes is None:
            return False
        if (key := ("differentiates", name)) not in notes.derived:
            own = any(isinstance(step, Mark) and step.is_pass for step in notes.steps)
            callees = (n for names in notes.definitions[name].callees.values() for n in names)
            notes.derived[key] = own or any(map(self.differentiates, callees))
        return bool(notes.derived[key])

    def _forget(self) -> None:
        for graph in list(self._graphs):
            if hasattr(graph, _KEY):
                delattr(graph, _KEY)
