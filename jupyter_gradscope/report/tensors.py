"""The statistics of every tensor that a gradient passed through."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from ..trace import Statistics
from .findings import Location
from .modules import enclosing


@dataclass(frozen=True, slots=True)
class Measurement:
    """One tensor in one gradient call. Statistics are None where there were no numbers."""

    step: int
    shape: tuple[int, ...]
    dtype: str
    value: Statistics | None
    gradient: Statistics | None
    #: Largest magnitude that the op's backward sent on, over the largest that it received.
    gain: float | None


@dataclass(frozen=True, slots=True, repr=False)
class Tensor:
    """A tensor over the steps. The fields of one of its measurements are attributes too:
    those of the first finding's step or, in a healthy run, of the last step."""

    name: str
    #: The op that made it, or `parameter` or `input`.
    op: str
    #: Path of the module or layer that made it or, for a parameter, that holds it.
    module: str
    location: Location | None
    history: tuple[Measurement, ...]
    _shown: Measurement
    #: Other names that find it.
    _aliases: tuple[str, ...] = field(default=())

    @property
    def step(self) -> int:
        return self._shown.step

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shown.shape

    @property
    def dtype(self) -> str:
        return self._shown.dtype

    @property
    def value(self) -> Statistics | None:
        return self._shown.value

    @property
    def gradient(self) -> Statistics | None:
        return self._shown.gradient

    @property
    def gain(self) -> float | None:
        return self._shown.gain

    def __repr__(self) -> str:
        from ..views.table import describe

        return describe(self)


class Tensors(Mapping[str, Tensor]):
    """Tensors by name, in backward order: from the loss to the inputs, then the parameters."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._by_name = {tensor.name: tensor for tensor in tensors}
        self._by_alias: dict[str, Tensor] = {}
        for tensor in self._by_name.values():
            for alias in tensor._aliases:
                # The first in backward order is the last that the variable held.
                self._by_alias.setdefault(alias, tensor)

    def __getitem__(self, name: str) -> Tensor:
        if tensor := self._by_name.get(name) or self._by_alias.get(name):
            return tensor
        if not isinstance(name, str):
            raise KeyError(f"tensors are looked up by name, not by {name!r}")
        # A parameter's path may be given without the variable that holds the model.
        close = [known for known in self._by_name if known.endswith((f".{name}", f"/{name}"))]
        if len(close) == 1:
            return self._by_name[close[0]]
        close = close[:5] or difflib.get_close_matches(name, {**self._by_name, **self._by_alias})
        hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise KeyError(f"no gradient passed through a tensor named {name!r}{hint}")

    def within(self, module: str) -> Tensors:
        """The tensors of a module and of those inside it. Its path may lack its first parts."""
        if not isinstance(module, str):
            raise TypeError(f"modules are looked up by path, as in 'model.fc', not by {module!r}")
        known = dict.fromkeys(path for t in self.values() for path in enclosing(t.module))
        ends = [path for path in known if path.endswith((f".{module}", f"/{module}"))]
        wanted = {module} if module in known else set(ends)
        if not wanted:
            close = difflib.get_close_matches(module, known)
            hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise KeyError(f"no gradient passed through a module named {module!r}{hint}")
        return Tensors(t for t in self.values() if not wanted.isdisjoint(enclosing(t.module)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        from ..views.table import overview

        return overview(self)
