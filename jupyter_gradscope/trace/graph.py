"""Ops and the values that flow between them, the same for every framework."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from ..source import Site
from .dtypes import LIMITS
from .protocols import Engine, Held
from .statistics import Array


class Phase(StrEnum):
    DATA = "data"
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


@dataclass(slots=True, eq=False)
class Variable:
    """A tensor that lasts from step to step: a parameter, frozen or not, or a layer's buffer."""

    name: str
    trainable: bool
    #: A parameter that no model lists among its own, so that no optimizer which is built from a
    #: model gets it: it was taken out, or it sits in a plain container.
    unlisted: bool = False


@dataclass(slots=True, eq=False)
class Value:
    """A tensor's content at one moment. A write in place makes a new value."""

    shape: tuple[int, ...]
    #: As NumPy spells it, plus `bfloat16`.
    dtype: str
    #: The cheap probe: the extremes, both NaN if any element is. They stay 0 for integers,
    #: booleans and empty tensors. Complex numbers count as their real and imaginary parts.
    low: float = 0.0
    high: float = 0.0
    #: None for data, literals and a variable as first read in a segment.
    producer: Op | None = field(default=None, repr=False)
    #: Whether the framework would pass a gradient to it.
    tracked: bool = False
    #: Set where this is a variable's content. With a producer too, it is a write.
    variable: Variable | None = None
    #: A number written in the source, or a tensor that the framework made from one.
    literal: bool = False
    #: The user's name for data from outside; looked up only where the data is not finite.
    #: For a part of what they hold it is a phrase, such as "a batch of `x`".
    name: str | None = None
    #: For a result of a custom op: the value that its body returned.
    inner: Value | None = None
    #: The exact Euclidean norm, which every gradient in `Pass.gradients` has.
    norm: float | None = None
    #: Under PyTorch's `vmap`: the levels that map over its first axes, which its ops do not see.
    mapped: tuple[int, ...] = ()
    #: The numbers, for the probe. They are dropped soon after the segment ends.
    held: Held | None = None

    @classmethod
    def of_number(cls, number: float) -> Value:
        """A Python number that was passed as an operand."""
        return cls((), "number", number, number, literal=True)

    @classmethod
    def of_norm(
        cls, shape: tuple[int, ...], dtype: str, norm: float, variable: Variable | None = None
    ) -> Value:
        """A tensor of which a watch has measured only the norm, which bounds its extremes."""
        value = cls(shape, dtype, -norm, norm)
        value.variable, value.norm = variable, norm
        return value

    @property
    def finite(self) -> bool:
        return -math.inf < self.low and self.high < math.inf

    @property
    def has_nan(self) -> bool:
        return self.low != self.low

    @property
    def largest(self) -> float:
        """The largest magnitude; NaN if any element is."""
        low, high = abs(self.low), abs(self.high)
        return high if high > low else low

    @property
    def floating(self) -> bool:
        return self.dtype in LIMITS

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(slots=True, eq=False)
class Op:
    """One forward call. `vocabulary` gives the names and the order of operands."""

    name: str
    site: Site
    engine: Engine
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...] = ()
    #: Path of the module or layer that it ran in, such as `encoder.fc`.
    scope: str = ""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    #: The op as a function of framework tensors, one for each input. None where it cannot be
    #: called again: it draws random numbers, or its segment is over.
    function: Callable[..., Any] | None = None
    #: For one that draws random numbers, under `--numeric`: the same, with the same draws.
    redraw: Callable[..., Any] | None = None
    #: Whether its backward rule was written by hand (`Function`, `custom_gradient`).
    custom: bool = False
    #: For a gradient that is differentiated again: the op whose backward computed it.
    derived_from: Op | None = None
    #: `Type: message`, if it raised.
    error: str | None = None
    #: Which replica ran it, where one process runs several.
    replica: int | None = None
    #: The iteration of each compiled loop that it ran in, outermost first.
    iterations: tuple[int, ...] = ()
    #: Whether it wrote its result into its first operand's memory.
    in_place: bool = False

    def produce(self, outputs: tuple[Value, ...]) -> Op:
        self.outputs = outputs
        for value in outputs:
            value.producer = self
        return self


class Use(NamedTuple):
    """One operand of one op."""

    op: Op
    position: int

    @property
    def value(self) -> Value:
        return self.op.inputs[self.position]


@dataclass(slots=True, eq=False)
class BackwardOp:
    """The backward of one op. Its edges are those of the forward op, reversed."""

    forward: Op
    #: The whole gradient of each of the forward op's outputs.
    incoming: list[Value | None]
    #: What this op contributes to the gradient of each of the forward op's inputs.
    outgoing: list[Value | None]


class Gradient(NamedTuple):
    target: Value
    #: None where it was asked for and the framework had none.
    value: Value | None


@dataclass(slots=True, eq=False)
class Change:
    """What an update did to one parameter."""

    variable: Variable
    before: Value | None
    #: As the optimizer got it: accumulated, unscaled and clipped. None if it had none.
    gradient: Value | None
    after: Value | None
    #: The optimizer's state for this parameter afterwards, under the optimizer's own names.
    state: dict[str, Value] = field(default_factory=dict)
    #: The norm of `after - before`, which only a watch measures.
    size: float | None = None
    #: The index of its parameter group, in `Update.groups`.
    group: int = 0
    #: What was meant to be added, from a back end that does not record the update's ops.
    intended: Array | None = None
