"""What a watch knows of each weight, so that a step costs a look-up and not a search."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor

from ....trace import Value, Variable
from ...core.recorder import Recorder
from .. import measure, norms
from ..identity import ByIdentity
from ..variables import Variables

#: A step has one for each gradient call and each optimizer, unless its tensors are new each time.
_MAX_LISTS = 32
_FORM = operator.attrgetter("dtype", "shape")


@dataclass(slots=True, eq=False)
class Weight:
    dtype: torch.dtype
    variable: Variable | None
    #: As the target of a gradient, with no numbers.
    target: Value
    #: Its norm after the last update.
    latest: float | None = None
    #: The norm of its `.grad`, while that is known.
    gradient: float | None = None

    def with_norm(self, norm: float, variable: Variable | None = None) -> Value:
        return Value.of_norm(self.target.shape, self.target.dtype, norm, variable)


class WeightList:
    """The weights that a gradient call or an optimizer has in step after step."""

    def __init__(self, tensors: Sequence[Tensor], weights: list[Any]) -> None:
        self.weights: list[Weight] = weights
        self.targets: list[Value] = [weight and weight.target for weight in weights]
        self.variables: list[Any] = [weight and weight.variable for weight in weights]
        self._references = [*map(weakref.ref, tensors)]
        self._forms = [*map(_FORM, tensors)] if all(weights) else None

    def is_of(self, tensors: Sequence[Tensor]) -> bool:
        """Given that they have the same ids."""
        is_alive = all(map(operator.is_, map(operator.call, self._references), tensors))
        return is_alive and self._forms is not None and self._forms == [*map(_FORM, tensors)]


class Weights:
    def __init__(self, recorder: Recorder, variables: Variables) -> None:
        self._recorder = recorder
        self._variables = variables
        self._known = ByIdentity[Tensor, Weight]()
        self._lists: dict[tuple[int, ...], WeightList] = {}
        # PyTorch cannot move a sharded weight while it has a weak reference.
        recorder.on_release(self._known.clear)
        recorder.on_release(self._lists.clear)

    def of(self, tensor: Tensor) -> Weight | None:
        """None where its numbers cannot be read."""
        weight: Weight | None = self._known.get(tensor)
        if weight and weight.dtype is tensor.dtype and weight.target.shape == tensor.shape:
            return weight
        if not norms.is_measurable(tensor):
            kind = measure.why_unreadable(tensor) or "integer"
            self._recorder.add_blind_spot(f"The numbers in {kind} tensors cannot be read.")
            return None
        if weight:
            self._lists.clear()
        variable = self._variables.of(tensor)
        dtype = measure.DTYPE_NAMES[tensor.dtype]
        target = Value(tuple(tensor.shape), dtype, tracked=True, variable=variable)
        weight = self._known[tensor] = Weight(tensor.dtype, variable, target)
        return weight

    def select(
        self, tensors: list[Tensor], gradients: list[Any], stepped: bool = False
    ) -> tuple[WeightList, list[Tensor], list[Any]]:
        """Those that can be read, with their gradients; of `stepped` ones, only variables."""
        found = self._lists.get(key := tuple(map(id, tensors)))
        if found is None or not found.is_of(tensors):
            found = WeightList(tensors, [*map(self.of, tensors)])
            if len(self._lists) >= _MAX_LISTS:
                self._lists.clear()
            self._lists[key] = found
        if all(kept := found.variables if stepped else found.weights):
            return found, tensors, gradients
        return self.select([*compress(tensors, kept)], [*compress(gradients, kept)], stepped)

    def forget_norms(self) -> None:
        for _, weight in self._known.items():
            weight.latest = weight.gradient = None

    def forget_gradients(self) -> None:
        for _, weight in self._known.items():
            weight.gradient = None


def with_gradients(tensors: list[Tensor], gradients: list[Any]) -> tuple[list[Tensor], list[Any]]:
    """Less those whose gradient is None."""
    kept = [*map(operator.is_not, gradients, repeat(None))]
    if all(kept):
        return tensors, gradients
    return [*compress(tensors, kept)], [*compress(gradients, kept)]
