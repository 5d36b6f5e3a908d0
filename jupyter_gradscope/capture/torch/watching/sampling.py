"""How far a step moves each weight, judged from evenly spaced elements of a large one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import internals

#: A weight up to this size is compared in full.
SAMPLE_SIZE = 4096


class Sample:
    """For one list of weights. It keeps views of them, and room for two samples of each."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._key = _key(tensors)
        tensors = list(map(internals.shard_of, tensors))
        self._factors = [1.0] * len(tensors)
        self._changes: list[Tensor] = [torch.empty(0)] * len(tensors)
        #: For each device and dtype: the views, their sample before the step, and its change.
        self._groups: list[tuple[list[Tensor], Tensor, Tensor]] = []
        with torch.inference_mode(False):
            for group, positions in internals.by_device_and_dtype(list(tensors)):
                views = [_spaced(tensor) for tensor in group]
                change = torch.cat(views)
                pieces = change.split([len(view) for view in views])
                self._groups.append((views, torch.empty_like(change), change))
                for position, piece, tensor in zip(positions, pieces, group, strict=True):
                    self._changes[position] = piece
                    self._factors[position] = math.sqrt(tensor.numel() / max(len(piece), 1))

    def is_of(self, tensors: Sequence[Tensor]) -> bool:
        return self._key == _key(tensors)

    def take(self) -> None:
        for views, before, _ in self._groups:
            torch.cat(views, out=before)

    def changes(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Since `take`, for each weight. An optimizer may have assigned new `.data`."""
        moved = None if self.is_of(tensors) else Sample(tensors)
        for (_, before, change), (views, *_) in zip(
            self._groups, (moved or self)._groups, strict=True
        ):
            torch.cat(views, out=change).sub_(before)
        return self._changes

    def sizes(self, norms: Sequence[float]) -> list[float]:
        """From the norms of the `changes`."""
        return [norm * factor for norm, factor in zip(norms, self._factors, strict=False)]


def _key(tensors: Sequence[Tensor]) -> list[int]:
    own = (t if type(t) is torch.nn.Parameter else internals.shard_of(t) for t in tensors)
    return [t.data_ptr() if t.layout is torch.strided else id(t) for t in own]


def _spaced(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        return torch.zeros(0, dtype=tensor.dtype, device=tensor.device)
    tensor = tensor.detach()
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    flat = in_memory_order.reshape(-1)
    stride = math.ceil(len(flat) / SAMPLE_SIZE) or 1
    while math.gcd(stride, len(flat)) > 1:  # or it would take the same few columns of every row
        stride += 1
    return flat[::stride]
