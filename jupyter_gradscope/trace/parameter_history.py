"""The record of each parameter over the whole run."""

from __future__ import annotations

import math
import operator
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from . import probe
from .graph import Variable
from .history import WHOLE_END
from .light import LightChanges
from .segments import Moment, Segment, Update
from .statistics import Array, norm_of
from .thinning import outline

#: Entries for each parameter: the latest, and two for each stretch of the steps before.
MAX_ENTRIES = 2_000
STRETCHES = 512
#: A model that is built anew in every step must not fill the memory.
MAX_PARAMETERS = 20_000
#: The update of a larger weight is not worth two copies from its device.
MAX_COMPARED = 2**20
#: Rows wait until there are so many, and then go into their columns together.
_WAITING_ROWS = 64


class Column:
    def __init__(self) -> None:
        self.moments: list[Moment] = []
        self.numbers = array("d")

    def extend(self, moments: Sequence[Moment], numbers: Sequence[float]) -> None:
        self.moments += moments
        self.numbers.extend(numbers)
        if len(self.numbers) > MAX_ENTRIES:
            self._thin()

    def _thin(self) -> None:
        moments, numbers = self.moments[:-WHOLE_END], self.numbers[:-WHOLE_END]
        kept = sorted({0, *outline([sum(moment) for moment in moments], [numbers], STRETCHES)})
        self.moments[:-WHOLE_END] = [moments[at] for at in kept]
        self.numbers[:-WHOLE_END] = array("d", [numbers[at] for at in kept])


class Columns(Mapping[Variable, Column]):
    """It is written by rows, and read by columns."""

    def __init__(self) -> None:
        self._columns: dict[Variable, Column] = {}
        #: The waiting rows, which are all of these variables, one after the other.
        self._variables: list[Variable | None] = []
        self._moments: list[Moment] = []
        self._numbers = array("d")
        self._room = 1

    def add(self, moment: Moment, variables: list[Variable | None], numbers: list[float]) -> None:
        if variables != self._variables or len(self._moments) == self._room:
            self._filed()
            # A variable that a row has twice would get its entries out of order.
            self._room = _WAITING_ROWS if len(set(variables)) == len(variables) else 1
            self._variables = variables
        self._moments.append(moment)
        self._numbers.fromlist(numbers)

    def __getitem__(self, variable: Variable) -> Column:
        return self._filed()[variable]

    def __iter__(self) -> Iterator[Variable]:
        return iter(self._filed())

    def __len__(self) -> int:
        return len(self._filed())

    def _filed(self) -> dict[Variable, Column]:
        columns, width = self._columns, len(self._variables)
        if self._moments:
            for place, variable in enumerate(self._variables):
                if variable and (variable in columns or len(columns) < MAX_PARAMETERS):
                    column = columns.get(variable) or columns.setdefault(variable, Column())
                    column.extend(self._moments, self._numbers[place::width])
            del self._moments[:], self._numbers[:]
        return columns


class ParameterHistory:
    def __init__(self) -> None:
        #: Of each gradient call, with any loss scale divided out.
        self.gradient_norms = Columns()
        #: The norm of each update, and that over the norm of the weight before it.
        self.update_sizes = Columns()
        self.update_ratios = Columns()
        #: The identity and the moment of the last update that was worked out.
        self._worked_out: tuple[int, Moment] | None = None

    def add_update(self, moment: Moment, update: Update) -> None:
        """The changes that came with their size."""
        changes = update.changes
        if type(changes) is LightChanges:
            self._add_sizes(moment, changes.variables, changes.sizes, changes.before)
        elif sizes := {change: change.size for change in changes if change.size is not None}:
            weights = [(value := c.before or c.after) and value.norm for c in sizes]
            self._add_sizes(moment, [c.variable for c in sizes], [*sizes.values()], weights)

    def work_out_sizes(self, segment: Segment) -> None:
        """Of the changes that came without one, from their numbers; once for each update."""
        if segment.update is None or (id(segment), segment.moment) == self._worked_out:
            return
        _, moment = self._worked_out = id(segment), segment.moment
        changes = [change for change in segment.update.changes if change.size is None]
        pairs = {
            c: (c.before, c.after) for c in changes if c.after and c.after.size <= MAX_COMPARED
        }
        numbers = probe.arrays_of(value for pair in pairs.values() for value in pair)
        rows = []
        for change, pair in pairs.items():
            before, after = map(numbers.get, pair)
            if before is not None and after is not None and before.shape == after.shape:
                with np.errstate(all="ignore"):
                    rows.append((change.variable, _norm(after - before), _norm(before)))
        if rows:
            self._add_sizes(moment, *map(list, zip(*rows, strict=True)))

    def _add_sizes(
        self, moment: Moment, variables: list[Any], sizes: list[Any], weights: Sequence[Any]
    ) -> None:
        """`weights` are norms, where those are known."""
        self.update_sizes.add(moment, variables, sizes)
        ratios = map(operator.truediv, compress(sizes, weights), filter(None, weights))
        self.update_ratios.add(moment, [*compress(variables, weights)], [*ratios])


def _norm(numbers: Array) -> float:
    flat = np.abs(numbers).reshape(-1)
    largest = float(flat.max(initial=0))
    return norm_of(flat, largest) if math.isfinite(largest) else largest
