"""What happens between two points at which the trace is examined."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..source import NOWHERE, Site
from ..source.constructors import built_at
from .graph import BackwardOp, Change, Gradient, Op, Value, Variable
from .light import LightGradients
from .ranks import Alarm


class Moment(NamedTuple):
    """A time in the run, on both clocks: whether it has updates is known only at its end."""

    #: Finished steps that ended in a parameter update.
    updates: int
    #: Finished gradient calls that freed their graph.
    rounds: int


@dataclass(slots=True, eq=False)
class Pass:
    """One gradient call."""

    site: Site
    #: What was differentiated: as a rule, the loss.
    roots: list[Value] = field(default_factory=list)
    #: In the order in which they ran.
    ops: list[BackwardOp] = field(default_factory=list)
    #: This call's result for each parameter or input; not the sum over earlier calls.
    gradients: Sequence[Gradient] = ()
    #: The factor by which a loss scaler multiplied the roots, and so every gradient.
    scale: float | None = None
    #: False where the graph is kept for more: a gradient penalty, `retain_graph`.
    final: bool = True
    #: From a watch: it has no ops, and of each gradient only the norm (`Value.of_norm`).
    light: bool = False
    #: Why a light call could not be replayed, as a clause.
    lost: str = ""
    #: Which replica made it, where one process runs several.
    replica: int | None = None
    #: The gradients that were not finite once they had been summed over the ranks.
    reduced: Sequence[Gradient] = ()

    @property
    def finite(self) -> bool:
        """Whether every gradient that it returned is."""
        if type(self.gradients) is LightGradients:
            return math.isfinite(sum(self.norms))
        return all(gradient.finite for _, gradient in self.gradients if gradient)

    @property
    def norms(self) -> list[float]:
        """Of those gradients; the largest element of one whose norm is unknown or not finite."""
        if type(self.gradients) is LightGradients:
            return self.gradients.norms
        values = (gradient for _, gradient in self.gradients if gradient)
        return [g.norm if g.finite and g.norm is not None else g.largest for g in values]

    @property
    def variables(self) -> list[Variable | None]:
        """One for each of `norms`."""
        if type(self.gradients) is LightGradients:
            return self.gradients.variables
        return [target.variable for target, gradient in self.gradients if gradient]

    @property
    def parameters(self) -> set[Variable]:
        return {target.variable for target, _ in self.gradients if target.variable}


@dataclass(slots=True, eq=False)
class Update:
    """An optimizer's step, or a run of hand-written writes to parameters."""

    site: Site
    changes: Sequence[Change] = ()
    #: The class name, such as `Adam`; None for a hand-written update.
    optimizer: str | None = None
    #: Where the optimizer was built, if that was seen.
    built_at: Site = NOWHERE
    #: Those of `lr`, `eps`, `momentum`, `beta1` and `beta2` that it has.
    settings: Mapping[str, float] = field(default_factory=dict)
    #: A loss scaler found the gradients not finite and left the parameters alone.
    skipped: bool = False
    #: Its results have not reached the user's variables yet, as with any pure function.
    pending: bool = False
    #: Whether other ranks had a share in its gradients.
    shared: bool = False
    #: The settings of each parameter group, where the optimizer has groups.
    groups: Sequence[Mapping[str, float]] = ()

    def extend(self, changes: Iterable[Change]) -> None:
        own = self.changes = self.changes if isinstance(self.changes, list) else list(self.changes)
        own.extend(changes)

    def settings_of(self, variable: Variable | None) -> Mapping[str, float]:
        group = next((c.group for c in self.changes if c.variable is variable), 0)
        return self.groups[group] if self.groups else self.settings

    @property
    def source(self) -> Site:
        """The line to change: the one with the settings, where that is known."""
        if self.built_at.span:
            return self.built_at
        earlier = built_at(self.site, self.optimizer) if self.optimizer else NOWHERE
        return earlier if earlier.span else self.site


@dataclass(slots=True, eq=False)
class Failure:
    """The exception that ended the checked code."""

    site: Site
    #: `Type: message`.
    error: str


@dataclass(slots=True, eq=False)
class Segment:
    """The ops up to a final gradient call, an update or the end of the check.

    A training step is usually two: forward and backward, then the update. Ending one before the
    update means that it is examined while the parameters are still those that its ops read.
    """

    moment: Moment
    #: In an order in which every op follows its producers.
    ops: list[Op] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    update: Update | None = None
    failure: Failure | None = None
    alarm: Alarm | None = None
