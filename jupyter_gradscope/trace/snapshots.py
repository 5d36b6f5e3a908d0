"""Full statistics of every tensor that one gradient call passed through."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..source import NOWHERE, Site
from . import probe
from .graph import Value, Variable
from .segments import Moment, Pass, Segment
from .statistics import Statistics

#: A snapshot of a longer pass keeps evenly spaced intermediates.
MAX_TENSORS = 20_000


class TensorKey(NamedTuple):
    """What makes a tensor the same one in another step."""

    #: Set for a parameter; an input whose gradient was asked for has the op `input`.
    variable: Variable | None = None
    site: Site = NOWHERE
    op: str = ""
    scope: str = ""
    output: int = 0
    #: Counts the calls that agree in all of the above, in forward order.
    call: int = 0


class Reading(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    value: Statistics | None
    gradient: Statistics | None
    #: Largest magnitude that the producing op's backward sent on, over the largest that it got.
    gain: float | None = None


@dataclass(slots=True, eq=False)
class Snapshot:
    moment: Moment
    #: In backward order, from the loss to the inputs, and then the parameters.
    readings: dict[TensorKey, Reading]
    #: Whether it was taken for a finding, and so is never thinned away.
    pinned: bool = False


def take_snapshot(segment: Segment, call: Pass) -> Snapshot:
    stride = -(-len(call.ops) // MAX_TENSORS) or 1
    tensors = [*list(_intermediates(call))[::-stride], *_leaves(call)]
    found = probe.statistics_of(each for _, *pair, _ in tensors for each in pair)
    readings = {
        key: Reading(value.shape, value.dtype, found.get(value), found.get(gradient), gain)
        for key, value, gradient, gain in tensors
    }
    return Snapshot(segment.moment, readings)


_Tensor = tuple[TensorKey, Value, Value | None, float | None]


def _intermediates(call: Pass) -> Iterator[_Tensor]:
    calls: Counter[TensorKey] = Counter()
    for backward in reversed(call.ops):
        op = backward.forward
        sent = [gradient.largest for gradient in backward.outgoing if gradient]
        for output, (value, gradient) in enumerate(
            zip(op.outputs, backward.incoming, strict=False)
        ):
            if gradient is not None:
                key = TensorKey(None, op.site, op.name, op.scope, output)
                gain = max(sent) / gradient.largest if sent and gradient.largest else None
                yield key._replace(call=calls[key]), value, gradient, gain
                calls[key] += 1


def _leaves(call: Pass) -> Iterator[_Tensor]:
    for position, (target, gradient) in enumerate(call.gradients):
        if target.variable:
            yield TensorKey(target.variable), target, gradient, None
        else:
            yield TensorKey(None, call.site, "input", "", position), target, gradient, None
