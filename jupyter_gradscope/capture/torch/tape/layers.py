"""PyTorch's standard layers, whose calls are taped whole and made with the mode off.

They draw nothing, write to nothing and run none of the user's code, so a replay may call them.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import internals
from ..catalogue import Kind
from ..variables import Variables
from .tape import Slot

LAYERS = Kind("module", "forward")
#: Those that may be a chain, which has a weight.
HEADS: frozenset[type[nn.Module]] = frozenset(
    {nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm, nn.Sequential}
)
_STANDARD = (HEADS - {nn.Sequential}) | {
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


class Chain:
    """A standard layer with weights, or a plain sequence that has one.

    It has no reference to that module, so that a table of chains lets the module go.
    """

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
        modules = module, *members
        self._children = dict(internals.children_of(module))
        self._places = [
            (weights, name, type(None) if weight is None else weakref.ref(weight))
            for weights in map(internals.parameters_of, members)
            for name, weight in weights.items()
        ]
        self._kinds = set(map(type, modules))
        self._code = self._code_of(module)
        self._readers = [
            operator.attrgetter("__class__", *getattr(each, "__constants__", ()))
            for each in modules
        ]
        self._settings = self._settings_of(module, path)

    @property
    def weights(self) -> list[Tensor | None]:
        """In order; None for a bias that is left out."""
        return [weights[name] for weights, name, _ in self._places]

    def is_of(self, module: nn.Module) -> bool:
        """Whether a call would run the same code on the same weights."""
        for weights, name, reference in self._places:
            if weights.get(name) is not reference():  # as under `functional_call`
                return False
        is_same = internals.children_of(module) == self._children
        return is_same and self._code_of(module) == self._code

    def has_settings_of(self, module: nn.Module, path: str) -> bool:
        """Only a replay depends on these, so once in a section is enough."""
        return self._settings_of(module, path) == self._settings

    def _code_of(self, module: nn.Module) -> list[object]:
        modules = module, *self._children.values()
        attributes = [*map(vars, modules)]
        return [
            internals.has_hooks(attributes),
            *map(type, modules),
            *map(internals.functions_in_call, self._kinds),
            # A module that is given a `forward` of its own, or is compiled, has one more.
            *map(len, attributes),
        ]

    def _settings_of(self, module: nn.Module, path: str) -> list[object]:
        modules = module, *_members_of(module)
        weights = map(id, map(internals.parameters_of, modules))
        return [path, *map(operator.call, self._readers, modules), *weights]


def is_chain(module: nn.Module) -> bool:
    has_weight = False
    for member in _members_of(module):
        if type(member) not in _STANDARD or internals.children_of(member):
            return False
        if vars(member).get("inplace") and not has_weight:
            return False  # it would write to the input
        if vars(member).get("dim", 0) is None:
            return False  # it would warn from its caller's line
        for name, weight in internals.parameters_of(member).items():
            if name in vars(member) or type(weight) not in (nn.Parameter, type(None)):
                return False
            has_weight |= weight is not None
    return has_weight and all(map(internals.runs_only_forward, (module, *_members_of(module))))


def run(module: nn.Module, args: Sequence[Tensor], kwargs: object) -> Any:
    """All that the call of a chain does. What that saves pays for taping it."""
    (x,) = args
    try:
        for member in internals.children_of(module).values() or (module,):
            if type(member) is nn.Linear:  # whose `forward` is slow to find the weights
                weights = internals.parameters_of(member)
                x = nn.functional.linear(x, weights["weight"], weights["bias"])
            else:
                x = member.forward(x)
        return x
    except RuntimeError as error:
        if type(error) is RuntimeError:
            _give_usual_frames(error, module, args)
        raise


def _give_usual_frames(error: RuntimeError, module: nn.Module, args: Sequence[Tensor]) -> None:
    """A wrong shape or dtype raises again. Without gradients, no hook of autograd's runs twice."""
    try:
        with torch.no_grad():
            module(*args)
    except RuntimeError as again:
        if again.args == error.args:
            error.__traceback__ = again.__traceback__


def _members_of(module: nn.Module) -> Sequence[nn.Module]:
    is_sequence = type(module) is nn.Sequential
    return [*internals.children_of(module).values()] if is_sequence else (module,)
