"""A plan says which tensors of a graph to fetch, and what to record once they arrive."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ....source import Site
from ....trace import Value
from ..internals import Graph, Operation, Tensor
from ..light.deferred_work import Later
from ..light.gauges import Gauges, Reading
from ..record.kernels import Kernel
from .notes import Definition, Mark, Node


class Route(Enum):
    """How tensors leave a running graph."""

    #: Handed to Python by sink ops while it runs.
    SINKS = auto()
    #: As further results: XLA can call no Python.
    RESULTS = auto()
    #: Through a buffer: inside XLA's loops and branches, whose results are fixed in number.
    STREAM = auto()
    #: As further fetches of `Session.run`.
    SESSION = auto()
    #: Not at all: the graph raised before it could run.
    NONE = auto()


class Slices(NamedTuple):
    values: Ref
    indices: Ref
    shape: Ref


class Outside(NamedTuple):
    """An eager tensor."""

    tensor: Tensor


#: What a step refers to. A number is the key of a graph's tensor.
Ref = int | Slices | Outside | None


@dataclass(slots=True, eq=False)
class Read:
    """A read of a variable that the graph itself does not make, placed between two writes."""

    handle: Tensor
    dtype: Any
    after: Operation | None
    before: Operation | None
    shape: Any = None


@dataclass(slots=True, eq=False)
class Compute:
    node: Node
    kernel: Kernel
    attrs: Mapping[str, Any]
    inputs: Sequence[Ref]
    outputs: Sequence[int | None]
    #: For inputs that are variables, by position.
    reads: Mapping[int, Read] = field(default_factory=dict)
    #: What to say if it runs, being a function whose inside is not seen.
    blind_spot: str | None = None


@dataclass(slots=True, eq=False)
class Load:
    handle: Ref
    output: int


@dataclass(slots=True, eq=False)
class Assign:
    node: Node
    kernel: Kernel
    inputs: Sequence[Ref]
    before: Read | None
    #: None where the new content is the operand itself.
    after: Read | None


@dataclass(slots=True, eq=False)
class Overwrite:
    """Variables that something unrecorded may have changed."""

    handles: Sequence[Ref]


@dataclass(slots=True, eq=False)
class Enter:
    """A call, a loop or a branch."""

    node: Node
    #: One plan, or one for each branch.
    bodies: Sequence[Plan]
    #: One for each input of a body.
    arguments: Sequence[Ref]
    outputs: Sequence[int | None]
    #: For a loop: how many of the body's first outputs are the next iteration's first inputs.
    carried: int | None = None
    #: The op that names the body, where another one drives it.
    owner: Operation | None = None


@dataclass(slots=True, eq=False)
class Fallback:
    """A loop or branch under XLA as one op, in case its buffer was too small for its inside."""

    whole: Compute


@dataclass(slots=True, eq=False)
class ListOp:
    node: Node
    kind: str
    inputs: Sequence[Ref]
    output: int


@dataclass(slots=True, eq=False)
class Pull:
    """One op's backward."""

    forward: Node | Later
    incoming: Sequence[Ref]
    outgoing: Sequence[Ref]
    vectorized: bool


@dataclass(slots=True, eq=False)
class Act:
    mark: Mark
    tensors: Sequence[Ref]
    gradients: Sequence[Ref]
    reads: Sequence[tuple[Ref, Read | None]]


@dataclass(slots=True, eq=False)
class Begin:
    """A training step may begin here."""

    #: False where the variables' contents at this point cannot be kept.
    commits: bool


@dataclass(slots=True, eq=False)
class Keep:
    """What variables hold before the ops that follow write to them, by the key of the handle."""

    reads: dict[int, Read]


@dataclass(slots=True, eq=False)
class Given:
    """An input of a call. It is fetched under its own id; a variable only if the call writes it."""

    ref: Ref


@dataclass(slots=True, eq=False)
class Prime:
    """What it takes to run the call that follows a second time."""

    body: Plan
    inputs: list[Given]


@dataclass(slots=True, eq=False)
class Glimpse:
    """A watch's look at a mark."""

    mark: Mark
    tensors: Sequence[Reading | Ref]
    #: The variables that it reads, and what they hold.
    handles: Sequence[Ref]
    contents: Sequence[Reading | None]
    #: For each variable of `Mark.since`: its norm then, and that of its change.
    priors: Sequence[Reading | None]
    moves: Sequence[Reading | None]


@dataclass(slots=True, eq=False)
class Wrote:
    """A watch's look at a write that is not an optimizer's."""

    handle: Ref
    site: Site
    before: Reading
    after: Reading
    size: Reading | None


Step = (Compute | Load | Assign | Overwrite | Enter | Fallback | ListOp | Pull | Act) | (
    Begin | Keep | Prime | Glimpse | Wrote
)
Fetch = Tensor | Read | Gauges


@dataclass(eq=False)
class Chunk:
    """Steps whose tensors arrive together. Only the last one can be an `Enter`."""

    #: By key: a tensor, or a read or gauges to be made.
    fetches: dict[int, Fetch] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    #: An op that must wait until these have left, since it runs other chunks or may raise.
    holds_back: Operation | None = None
    gauges: Gauges | None = None
    #: Writes that must be over before these leave, so that a watch finds the step complete.
    waits_for: list[Operation] = field(default_factory=list)

    @functools.cached_property
    def updates(self) -> list[Glimpse]:
        return [step for step in self.steps if type(step) is Glimpse and step.mark.is_update]


@dataclass(eq=False)
class Plan:
    name: str
    graph: Graph
    definition: Definition
    route: Route
    #: Whether a tape around the call is recording.
    recording: bool
    #: For a loop's body: how many of its first outputs are the next iteration's first inputs.
    carried: int = 0
    chunks: list[Chunk] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    #: Positions of the inputs whose values the caller must supply.
    wanted: set[int] = field(default_factory=set)
    constants: dict[int, Value] = field(default_factory=dict)
    #: Tensors that come from an iterator or a feed, by key.
    data: dict[int, Tensor] = field(default_factory=dict)
    #: Whether anything in it is worth recording.
    matters: bool = False
    #: The rest is known only in a run that may be stopped. Whether it makes a gradient call, and
    #: whether it does so in a loop.
    differentiates: bool = False
    trains_in_loop: bool = False
    #: Whether it sends out the old contents of the variables that it writes.
    keeps: bool = False
    #: The keys of the variables that it writes.
    written: list[int] = field(default_factory=list)
    #: Whether it sends out a watch's norms and nothing else.
    light: bool = False
    #: The instrumented functions, by their route. They live as long as the plan.
    copies: dict[object, Any] = field(default_factory=dict)
    #: How its calls save the variables that they write (`light/priors.py`).
    saving: Any = None
    #: Kept for a second run, since TensorFlow forgets a function once nothing refers to it.
    function: object = None
