"""Each weight's norm after a step, and how far it has moved, from one matrix of samples.

A row holds all of a small weight, padded with zeros, or evenly spaced elements of a large one. So
the cost of a step is a few kernels however many weights there are.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import internals, norms
from ..norms import Part, Pending

#: The length of a row, which is the less the more rows there are.
LONGEST_ROW, SHORTEST_ROW, ELEMENTS = 4096, 512, 2**19
_PARAMETERS = frozenset({torch.nn.Parameter})


class _Group(NamedTuple):
    """The weights of one device and dtype."""

    #: Views of the weights, with padding between them.
    pieces: list[Tensor]
    #: The samples after the step and those before it, and the two halves of that, flat.
    matrix: Tensor
    after: Tensor
    before: Tensor
    #: Where the norms of the rows belong among the numbers.
    positions: list[int]


class Sample:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._key = _key(tensors)
        count = len(tensors)
        longest = max(SHORTEST_ROW, min(LONGEST_ROW, ELEMENTS // max(count, 1)))
        self._factors = [1.0] * count
        #: The weights that their rows do not hold in full.
        self._large: list[int] = []
        self._groups: list[_Group] = []
        shards = list(map(internals.shard_of, tensors))
        with torch.inference_mode(False):
            for group, positions in internals.by_device_and_dtype(shards):
                self._add_group(group, positions, longest)

    def is_of(self, tensors: Sequence[Tensor]) -> bool:
        return self._key == _key(tensors)

    def take(self) -> None:
        """Before the step."""
        for group in self._groups:
            torch.cat(group.pieces, out=group.before)

    def measure(self, tensors: Sequence[Tensor], in_place: bool) -> Pending:
        """After it: the weights' norms, and then what `sizes` takes."""
        # An unknown optimizer may have assigned new `.data`.
        now = self if in_place or self.is_of(tensors) else Sample(tensors)
        parts = []
        for group, (pieces, *_) in zip(self._groups, now._groups, strict=True):
            group.before.sub_(torch.cat(pieces, out=group.after))
            wide = torch.float32 if group.matrix.element_size() < 4 else None
            parts.append(
                Part(group.positions, torch.linalg.vector_norm(group.matrix, 2, 1, dtype=wide))
            )
        if self._large:  # these come later, and so replace the norms of their samples
            for positions, exact in norms.norms_of([tensors[n] for n in self._large]).parts:
                parts.append(Part([self._large[n] for n in positions], exact))
        return Pending(2 * len(tensors), parts)

    def sizes(self, numbers: Sequence[float]) -> list[float]:
        changes = numbers[len(self._factors) :]
        return [norm * factor for norm, factor in zip(changes, self._factors, strict=True)]

    def _add_group(self, tensors: list[Tensor], positions: list[int], longest: int) -> None:
        views = [_spaced(tensor, longest) for tensor in tensors]
        width = max(map(len, views))
        padding = views[0].new_zeros(width)
        pieces = []
        for position, view, tensor in zip(positions, views, tensors, strict=True):
            pieces += [view, padding[len(view) :]] if len(view) < width else [view]
            if len(view) < tensor.numel():
                self._large.append(position)
                self._factors[position] = math.sqrt(tensor.numel() / max(len(view), 1))
        matrix = padding.new_empty(2 * len(views), width)
        after, before = matrix.view(2, len(views) * width)
        rows = [*positions, *(len(self._factors) + position for position in positions)]
        self._groups.append(_Group(pieces, matrix, after, before, rows))


def _key(tensors: Sequence[Tensor]) -> list[int]:
    if _PARAMETERS.issuperset(map(type, tensors)):
        with contextlib.suppress(RuntimeError):  # a sparse one has no address
            return list(map(Tensor.data_ptr, tensors))
    own = map(internals.shard_of, tensors)
    return [t.data_ptr() if t.layout is torch.strided else id(t) for t in own]


def _spaced(tensor: Tensor, most: int) -> Tensor:
    """A view, or nothing where the elements do not lie in one run of memory."""
    if tensor.layout is torch.strided:
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        if (in_order := tensor.detach().permute(order)).is_contiguous():
            stride = math.ceil(tensor.numel() / most) or 1
            while math.gcd(stride, tensor.numel() or 1) > 1:  # or it takes the same few columns
                stride += 1
            return in_order.view(-1)[::stride]
    return torch.zeros(0, dtype=tensor.dtype, device=tensor.device)
