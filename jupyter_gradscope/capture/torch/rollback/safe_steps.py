"""Optimizer steps that cannot make a NaN or an inf, and so need no copy or probe of their state.

Each of these optimizers moves a weight by at most `lr / (1 - beta)` times a running mean of the
gradient over `eps`. Within the bounds below that stays under float32's largest number.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

#: For the norms of weights and gradients. State holds their squares.
LARGEST = 1e12
_BOUNDED = {optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.RMSprop, optim.Adagrad}
_WIDE = {torch.float32, torch.float64, torch.bfloat16}
_RANGES = {
    "lr": (0, 100),
    "eps": (1e-15, 1e3),
    "weight_decay": (0, 100),
    "lr_decay": (0, 100),
    "dampening": (0, 1),
    **dict.fromkeys(("momentum", "alpha", "betas"), (0, 0.9999)),
}


def is_bounded(optimizer: Optimizer) -> bool:
    """Whether it is one of those that call a closure once, before they change anything."""
    return type(optimizer) in _BOUNDED


def has_safe_settings(optimizer: Optimizer) -> bool:
    return is_bounded(optimizer) and all(map(_is_safe, optimizer.param_groups))


def _is_safe(group: dict[str, Any]) -> bool:
    # A centred variance can round to below 0; momentum on top of a quotient compounds it.
    if group.get("centered") or (group.get("momentum") and group.get("eps", 1) < 1e-10):
        return False
    for name in _RANGES.keys() & group.keys():
        (low, high), setting = _RANGES[name], group[name]
        for number in setting if isinstance(setting, (tuple, list)) else (setting,):
            if not (isinstance(number, (float, int, Tensor)) and low <= number <= high):
                return False
    return _WIDE.issuperset([p.dtype for p in group["params"] if p.requires_grad])
