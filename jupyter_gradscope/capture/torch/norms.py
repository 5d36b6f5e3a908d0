"""The norms of many tensors, in a few kernels and one read-back for each device."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from . import internals, measure

#: Scalars and vectors on one device, and how many numbers they hold together.
Part = tuple[Sequence[Tensor], int]
#: There a read-back waits for nothing, and joining tensors for it takes longer than it saves.
is_on_host = operator.attrgetter("is_cpu")
_FLOATING = {d for d in measure.DTYPE_NAMES if d.is_floating_point or d.is_complex}


class Pending:
    """Numbers that are still on their devices. `read` fills in `numbers`."""

    __slots__ = ("numbers", "parts", "positions")

    def __init__(self, parts: list[Part], positions: Sequence[int] = ()) -> None:
        self.numbers: list[float] = []
        self.parts = parts
        #: Where each of the parts' numbers belongs, unless they are in order.
        self.positions = positions


def norms_of(tensors: Sequence[Tensor]) -> Pending:
    """Of floating tensors. A norm is NaN if an element is, and inf also where squares overflow."""
    dense = [
        t
        if type(t) is Tensor and not t.requires_grad and t.layout is torch.strided
        else measure.stored(internals.shard_of(t).detach())
        for t in tensors
    ]
    parts: list[Part] = []
    order: list[int] = []
    with internals.no_autocast():
        for group, positions in internals.by_device_and_dtype(dense):
            parts.append((internals.norms(group), len(group)))
            order += positions
    return Pending(parts, order if len(parts) > 1 else ())


def norm_of(tensor: Tensor) -> Tensor:
    """As a tensor on the same device."""
    with internals.no_autocast():
        return internals.norms([measure.stored(internals.shard_of(tensor).detach())])[0]


def numbers_of(tensors: Sequence[Tensor]) -> Pending:
    """Of real tensors with one element each."""
    return Pending([([t.detach().view(1) if t.dim() else t.detach()], 1) for t in tensors])


def read(*pending: Pending) -> None:
    by_device: dict[torch.device, list[Tensor]] = {}
    asked = []
    for each in pending:
        for tensors, count in each.parts:
            by_device.setdefault(device := tensors[0].device, []).extend(tensors)
            asked.append((each, device, count))
        each.parts = []
    arrived = {device: iter(_numbers_in(tensors)) for device, tensors in by_device.items()}
    for each, device, count in asked:
        each.numbers += islice(arrived[device], count)
        if each.positions and len(each.numbers) == len(each.positions):
            each.numbers = [n for _, n in sorted(zip(each.positions, each.numbers, strict=True))]


def _numbers_in(tensors: list[Tensor]) -> list[float]:
    if not is_on_host(tensors[0]):
        with internals.no_autocast():
            return torch.hstack(tensors).tolist()
    numbers: list[float] = []
    for tensor in tensors:
        part: Any = tensor.tolist()
        numbers += part if type(part) is list else (part,)
    return numbers


def read_norms(tensors: Sequence[Tensor]) -> list[float]:
    pending = norms_of(tensors)
    read(pending)
    return pending.numbers


def is_measurable(tensor: Tensor) -> bool:
    if measure.is_ordinary(tensor):
        return tensor.dtype in _FLOATING
    tensor = internals.shard_of(tensor)
    floating = tensor.is_floating_point() or tensor.is_complex()
    return floating and not (torch.nn.parameter.is_lazy(tensor) or measure.why_unreadable(tensor))


def is_finite(tensor: Tensor) -> bool:
    """Exact, at the cost of a read-back. What cannot be measured counts as finite."""
    tensor = internals.shard_of(tensor)
    return not is_measurable(tensor) or bool(measure.stored(tensor.detach()).isfinite().all())


def has_nan(tensor: Tensor) -> bool:
    return bool(measure.stored(internals.shard_of(tensor).detach()).isnan().any())
