"""PyTorch's standard layers, whose calls are taped whole, with the mode off.

They draw nothing, write to nothing and run none of the user's code, so a replay may call them.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import internals
from ..catalogue import Kind
from ..variables import Variables
from .tape import Slot

LAYERS = Kind("module", "forward")
#: Those at which a chain may begin: it has a weight.
HEADS: frozenset[type[nn.Module]] = frozenset(
    {nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm, nn.Sequential}
)
_STANDARD = HEADS | {
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Softplus),
    *(nn.Softmax, nn.LogSoftmax, nn.Identity, nn.Flatten),
}


class Layer(NamedTuple):
    """A layer as it was called, without its weights."""

    kind: type[nn.Module]
    attributes: dict[str, Any]
    weights: tuple[str, ...]
    path: str

    def rebuilt(self, weights: Iterator[Tensor | None]) -> Any:
        return internals.module_like(
            self.kind, self.attributes, dict(zip(self.weights, weights, strict=False))
        )


def standard_kinds() -> frozenset[type[nn.Module]]:
    """Less those whose `forward` a library has replaced."""
    own = (kind for kind in _STANDARD if kind.forward.__globals__["__name__"] == kind.__module__)
    return frozenset(own)


class Chain:
    """A standard layer with weights, or a plain sequence that has one. It keeps neither alive."""

    def __init__(self, module: nn.Module, path: str, variables: Variables) -> None:
        members = _members_of(module)
        self.layers = [
            Layer(
                type(member),
                internals.without_parameters(member),
                tuple(internals.parameters_of(member)),
                path if member is module else variables.path_of(member, path),
            )
            for member in members
        ]
        #: The section that it was last called in, and the slots of its weights there.
        self.section = -1
        self.slots: list[Slot | None] = []
        self._path = path
        self._parts: list[Callable[[], object]] = [
            type(None) if part is None else weakref.ref(part) for part in _parts_of(members)
        ]
        self._attributes = _attributes_of(members)
        self._hooks = internals.hooks_on([module, *members])

    def has_parts_of(self, module: nn.Module) -> bool:
        """`functional_call` lends a module other weights."""
        parts = _parts_of(_members_of(module))
        return (
            len(parts) == len(self._parts)
            and all(map(operator.is_, parts, map(operator.call, self._parts)))
            and not any(self._hooks)
        )

    def has_settings_of(self, module: nn.Module, path: str) -> bool:
        """The slower half of the test, which once in a section is enough for."""
        is_same = path == self._path and _attributes_of(_members_of(module)) == self._attributes
        return is_same and internals.runs_only_forward(module)


def is_chain(module: nn.Module, kinds: frozenset[type]) -> bool:
    has_weight = False
    for member in _members_of(module):
        kind = type(member)
        if kind not in kinds or kind is nn.Sequential or not internals.runs_only_forward(member):
            return False
        if vars(member).get("inplace") and not has_weight:
            return False  # it would write to the input
        for weight in internals.parameters_of(member).values():
            if weight is not None and type(weight) is not nn.Parameter:
                return False
            has_weight |= weight is not None
    return has_weight and internals.runs_only_forward(module)


def weights_of(module: nn.Module) -> list[Tensor | None]:
    """In order; None for a bias that is left out."""
    members = _members_of(module)
    return _parts_of(members)[len(members) :]


def _parts_of(members: Sequence[nn.Module]) -> list[Any]:
    return [*members, *chain(*map(dict.values, map(internals.parameters_of, members)))]


def _attributes_of(members: Sequence[nn.Module]) -> list[int]:
    """By their ids, which the layers' copies keep taken."""
    return [*map(id, chain(*map(dict.values, map(vars, members))))]


def _members_of(module: nn.Module) -> Sequence[nn.Module]:
    is_sequence = type(module) is nn.Sequential
    return [*internals.children_of(module).values()] if is_sequence else (module,)
