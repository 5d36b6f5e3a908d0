"""PyTorch's standard layers, whose calls are taped whole and made with the mode off.

They draw nothing, write to nothing and run none of the user's code, so a replay may call them.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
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
    """Less those whose call a library has changed."""
    return frozenset(filter(internals.is_called_as_shipped, _STANDARD))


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
        self._children = dict(internals.children_of(module))
        self._weights = [internals.parameters_of(member) for member in members]
        self._places = [
            (weights, name, type(None) if weight is None else weakref.ref(weight))
            for weights in self._weights
            for name, weight in weights.items()
        ]
        self._hooks = internals.hooks_on([module, *members])
        self._readers = [_reader_for(type(member)) for member in (module, *members)]
        self._settings = self._settings_of(module, path)

    @property
    def weights(self) -> list[Tensor | None]:
        """In order; None for a bias that is left out."""
        return [weights[name] for weights, name, _ in self._places]

    def has_parts_of(self, module: nn.Module) -> bool:
        for weights, name, reference in self._places:
            if weights.get(name) is not reference():  # as under `functional_call`
                return False
        return internals.children_of(module) == self._children and not any(self._hooks)

    def has_settings_of(self, module: nn.Module, path: str) -> bool:
        """The other half of the test, for which once in a section is enough."""
        weights = map(internals.parameters_of, _members_of(module))
        is_same = all(map(operator.is_, weights, self._weights))
        return is_same and self._settings_of(module, path) == self._settings

    def _settings_of(self, module: nn.Module, path: str) -> list[object]:
        modules = module, *_members_of(module)
        # A module that is given a `forward` of its own, or is compiled, has one more attribute.
        counts = map(len, map(vars, modules))
        return [path, *map(operator.call, self._readers, modules), *counts]


def run(module: nn.Module, args: Sequence[Tensor], kwargs: object) -> Tensor:
    """Call a chain. It has no hooks, so this is all that the calls of its modules would do."""
    (x,) = args
    try:
        for member in internals.children_of(module).values() or (module,):
            x = member.forward(x)
        return x
    except Exception:
        del x
    return module(*args)  # type: ignore[no-any-return]  # which raises from its usual frames


def is_chain(module: nn.Module, kinds: frozenset[type]) -> bool:
    has_weight = False
    for member in _members_of(module):
        kind = type(member)
        is_plain = kind in kinds and not (kind is nn.Sequential or internals.children_of(member))
        if not (is_plain and internals.runs_only_forward(member)):
            return False
        if vars(member).get("inplace") and not has_weight:
            return False  # it would write to the input
        if vars(member).get("dim", 0) is None:
            return False  # it would warn from its caller's line
        for weight in internals.parameters_of(member).values():
            if weight is not None and type(weight) is not nn.Parameter:
                return False
            has_weight |= weight is not None
    return has_weight and internals.runs_only_forward(module)


def _reader_for(kind: Any) -> Callable[[nn.Module], object]:
    """Of its class, which a parametrization changes, and the settings that its `forward` reads."""
    return operator.attrgetter("__class__", *getattr(kind, "__constants__", ()))


def _members_of(module: nn.Module) -> Sequence[nn.Module]:
    is_sequence = type(module) is nn.Sequential
    return [*internals.children_of(module).values()] if is_sequence else (module,)
