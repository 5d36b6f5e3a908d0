"""Each weight's norm after a step, and how far it has moved.

The move is measured on a sample: all of a small weight, or evenly spaced elements of a large one.
The samples lie in one vector, each filled up to whole blocks, and the norm of every block takes one
kernel. So a step costs a few kernels however many weights there are.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor

from .. import internals, measure
from ..norms import Part, Pending

#: The length of a sample, which is the less the more weights there are.
LONGEST, BLOCK, ELEMENTS = 4096, 512, 2**19
_PARAMETERS = frozenset({torch.nn.Parameter})


class _Group(NamedTuple):
    """The weights of one device and dtype."""

    positions: list[int]
    #: Detached: all, and those that are more than their sample.
    wholes: list[Tensor]
    large: list[Tensor]
    #: The samples as views, with zeros between them.
    pieces: list[Tensor]
    #: The two halves of `blocks`. In the end `after` is subtracted from `before`.
    before: Tensor
    after: Tensor
    blocks: Tensor


class Sample:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._key = _key(tensors)
        longest = max(BLOCK, min(LONGEST, ELEMENTS // max(len(tensors), 1)))
        self._groups: list[_Group] = []
        #: For each weight: where among the numbers that are read are its own, and its move's.
        self._own, self._moves = [slice(0)] * len(tensors), [slice(0)] * len(tensors)
        self._factors = [1.0] * len(tensors)
        self._count = 0
        #: Where the whole weights are copied to before each step, if anywhere.
        self.copies: list[Tensor] = []
        shards = [internals.shard_of(tensor).detach() for tensor in tensors]
        with torch.inference_mode(False):
            for group, positions in internals.by_device_and_dtype(shards):
                self._add_group(group, positions, longest)

    def is_of(self, tensors: Sequence[Tensor]) -> bool:
        return self._key == _key(tensors)

    def take(self) -> None:
        """Before the step."""
        for group in self._groups:
            torch.cat(group.pieces, out=group.before)
            if self.copies:
                internals.copy_alike([self.copies[n] for n in group.positions], group.wholes)

    def measure(self, tensors: Sequence[Tensor], in_place: bool) -> Pending:
        """After it: what `norms_and_sizes` takes."""
        # An unknown optimizer may have assigned new `.data`.
        now = self if in_place or self.is_of(tensors) else Sample(tensors)
        parts: list[Part] = []
        with internals.no_autocast():
            for group, later in zip(self._groups, now._groups, strict=True):
                group.before.sub_(torch.cat(later.pieces, out=group.after))
                numbers = [internals.row_norms(group.blocks)]
                if later.large:
                    numbers += internals.norms([*map(measure.stored, later.large)])
                parts.append((numbers, group.blocks.shape[0] + len(later.large)))
        return Pending(parts)

    def norms_and_sizes(self, numbers: list[float]) -> tuple[list[float], list[float]]:
        norms = starmap(math.hypot, map(numbers.__getitem__, self._own))
        moves = starmap(math.hypot, map(numbers.__getitem__, self._moves))
        return [*norms], [*map(operator.mul, moves, self._factors)]

    def _add_group(self, tensors: list[Tensor], positions: list[int], longest: int) -> None:
        samples = [_spaced(tensor, longest) for tensor in tensors]
        half = sum(math.ceil(len(sample) / BLOCK) for sample in samples)
        blocks, zeros = samples[0].new_empty(2 * half, BLOCK), samples[0].new_zeros(BLOCK)
        before, after = blocks.view(2, half * BLOCK)
        group = _Group(positions, tensors, [], [], before, after, blocks)
        start, end = self._count, self._count + 2 * half
        for position, sample, tensor in zip(positions, samples, tensors, strict=True):
            gap = -len(sample) % BLOCK
            group.pieces.extend([sample, zeros[:gap]] if gap else [sample])
            move = slice(start, start := start + math.ceil(len(sample) / BLOCK))
            own = slice(move.start + half, move.stop + half)
            if len(sample) < tensor.numel():
                group.large.append(tensor)
                own = slice(end, end := end + 1)
            self._own[position], self._moves[position] = own, move
            self._factors[position] = math.sqrt(tensor.numel() / max(len(sample), 1))
        self._groups.append(group)
        self._count = end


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
