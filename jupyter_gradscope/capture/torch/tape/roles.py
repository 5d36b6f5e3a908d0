"""What taping each of PyTorch's functions takes, worked out once."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....trace import vocabulary
from ..calls import tensors_in
from ..catalogue import Kind, kind_of

_MAY_DRAW = re.compile(
    r"attention|lstm|gru|rnn|fractional|init|kaiming|xavier|orthogonal|_like$|"
    r"gamma|binomial|cauchy|geometric|normal(?!ize)|uniform|lowrank|sparse$"
)


class Role(Enum):
    UNTAPED = auto()
    OP = auto()
    READ_GRADIENT = auto()
    SET_GRADIENT = auto()
    HOOK = auto()
    #: A replay must not talk to other processes.
    COLLECTIVE = auto()
    #: Makes a tensor from data, which may be an array that the user goes on to change.
    WRAP = auto()
    #: Allocates memory, which a kernel that we cannot see may fill.
    ALLOCATE = auto()


class Plan(NamedTuple):
    role: Role
    kind: Kind
    draws: bool = False
    keeps_statistics: bool = False
    #: An op that neither draws nor writes, unless a keyword tells it to.
    is_pure: bool = False


HOOK = Kind("hook", "register_hook")
_NOTHING = Kind("", "")


@functools.lru_cache(maxsize=4096)
def plan_of(function: Callable[..., Any]) -> Plan:
    name = getattr(function, "__name__", "")
    if function is Tensor.register_hook:
        return Plan(Role.HOOK, HOOK)
    if name in ("__set__", "__delete__") and getattr(function, "__self__", None) is _GRAD:
        return Plan(Role.SET_GRADIENT, _NOTHING)
    kind = kind_of(function)
    if kind is None:
        return Plan(Role.UNTAPED, _NOTHING)
    module = getattr(function, "__module__", None) or ""
    if module.startswith("torch.distributed") or "c10d" in module:
        role = Role.COLLECTIVE
    elif kind.name == vocabulary.READ_GRADIENT:
        role = Role.READ_GRADIENT
    elif kind.name == "rewrap":
        role = Role.WRAP
    elif kind.name.startswith("empty"):
        role = Role.ALLOCATE
    else:
        role = Role.OP
    draws = not kind.repeatable or _MAY_DRAW.search(kind.spelling) is not None
    keeps_statistics = kind.name.endswith(("batch_norm", "instance_norm"))
    is_pure = role is Role.OP and not (draws or keeps_statistics or kind.in_place)
    return Plan(role, kind, draws and role is Role.OP, keeps_statistics, is_pure)


_GRAD = vars(torch.Tensor.__base__)["grad"]
UNKNOWN = Plan(Role.OP, Kind("call", "call", repeatable=False), draws=True)


def targets_of(plan: Plan, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call will write to."""
    if plan.kind.in_place or kwargs.get("inplace") is True:
        return tensors_in(args[0] if args else next(iter(kwargs.values()), None))
    if plan.keeps_statistics:
        if kwargs.get("training", kwargs.get("use_input_stats")) is False:
            return []
        running = (*args[1:5], kwargs.get("running_mean"), kwargs.get("running_var"))
        return [tensor for tensor in tensors_in(running) if not tensor.requires_grad]
    return tensors_in(kwargs.get("out"))
