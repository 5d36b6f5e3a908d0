"""What an optimizer holds: its parameters, their gradients, its settings and its state."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_SETTINGS = "lr", "eps", "momentum", "weight_decay", "beta1", "beta2"
grad_of = operator.attrgetter("grad")


class KerasOptimizer:
    """Shows a Keras optimizer, in its latest `apply`, under the attributes of PyTorch's."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        #: They are arguments, which need not be the parameters' `.grad`.
        self.gradients: dict[Tensor, Any] = {}


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def group_numbers(optimizer: Optimizer) -> dict[int, int]:
    """The index of each parameter's group, by the parameter's id; 0 is left out."""
    later = enumerate(optimizer.param_groups[1:], 1)
    return {id(p): number for number, group in later for p in group["params"]}


def settings_of(group: dict[str, Any]) -> dict[str, float]:
    numbers = map(group.get, _SETTINGS[:-2])
    given = zip(_SETTINGS, (*numbers, *(group.get("betas") or ())), strict=False)
    return {name: float(x) for name, x in given if x is not None and hasattr(x, "__float__")}


def gradients_of(optimizer: Optimizer, parameters: list[Tensor]) -> list[Tensor | None]:
    """As the step has applied them."""
    if isinstance(optimizer, KerasOptimizer):
        return [*map(optimizer.gradients.get, parameters)]
    return [*map(grad_of, parameters)]


def state_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """The tensors that an optimizer keeps for one parameter, its counter aside."""
    state = optimizer.state.get(parameter, {})
    return {str(k): v for k, v in state.items() if isinstance(v, Tensor) and k != "step"}


def skipped_itself(optimizer: Optimizer) -> bool:
    """A loss scaler steps a fused optimizer whatever it has found. Asking is a read-back."""
    return bool(getattr(optimizer, "found_inf", False))
