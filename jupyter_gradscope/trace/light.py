"""The gradients and changes of a light step, as columns of numbers.

Most light steps only add to the history, which reads the columns. The values are made if something
else asks for them.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from .graph import Change, Gradient, Value, Variable

T = TypeVar("T")


class Form(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...


class _Rows(Sequence[T]):
    @abstractmethod
    def _make(self) -> Iterator[T]: ...

    @functools.cached_property
    def _rows(self) -> list[T]:
        return list(self._make())

    def __getitem__(self, position: Any) -> Any:
        return self._rows[position]

    def __iter__(self) -> Iterator[T]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


@dataclass(eq=False)
class LightGradients(_Rows[Gradient]):
    """Every target has got a gradient."""

    targets: list[Value]
    variables: list[Variable | None]
    norms: list[float]

    def _make(self) -> Iterator[Gradient]:
        for target, norm in zip(self.targets, self.norms, strict=True):
            yield Gradient(target, Value.of_norm(target.shape, target.dtype, norm))


@dataclass(eq=False)
class LightChanges(_Rows[Change]):
    """Norms. An update that has left something not finite has a list of changes instead."""

    variables: list[Variable]
    forms: Sequence[Form]
    before: list[float]
    #: None where it is not known what the optimizer got.
    gradients: Sequence[float | None]
    after: list[float]
    sizes: list[float]
    #: Empty if all are in the first.
    groups: Sequence[int] = ()
    #: The optimizer's, from a back end that measures it.
    states: Sequence[dict[str, Value]] = ()

    def _make(self) -> Iterator[Change]:
        for n, (variable, form) in enumerate(zip(self.variables, self.forms, strict=True)):
            value = functools.partial(Value.of_norm, form.shape, form.dtype)
            gradient = self.gradients[n]
            yield Change(
                variable,
                value(self.before[n], variable),
                None if gradient is None else value(gradient),
                value(self.after[n], variable),
                self.states[n] if self.states else {},
                self.sizes[n],
                self.groups[n] if self.groups else 0,
            )
