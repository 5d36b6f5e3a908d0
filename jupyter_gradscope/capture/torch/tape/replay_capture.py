"""The full capture, set up for a replay: it is told each op's site, and keeps what it records."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from torch import Tensor

from ....source import NOWHERE, Site, Sites, Span, is_own
from ....trace import Op, Pass, Value, Variable
from ...core.recorder import Recorder
from .. import internals
from ..full.tracer import FullTracer
from ..hooks.layer import Hooks
from ..hooks.position import Position
from ..hooks.tracer import Tracer
from ..rollback.rollback import Rollback
from ..variables import Variables
from .tape import Outside, Slot


class _GivenSites(Sites):
    site = NOWHERE
    #: While standard layers run: the run's own sites, for the layers' lines.
    original: Sites | None = None

    def of(self, frame: FrameType | None) -> Site:
        if self.original is None or frame is None or is_own(frame.f_code.co_filename):
            return self.site
        line = Span.at(frame.f_code, frame.f_lasti, frame.f_globals)
        return self.original.from_spans([line, *self.site.stack])


class _GivenPosition(Position):
    def site_of(self, caller: FrameType) -> Site:
        return self._sites.of(caller)


class _Collector(Recorder):
    """Nothing reaches the trace until the replay is known to have come out the same."""

    sites: _GivenSites

    def __init__(self) -> None:
        super().__init__(lambda trace: None, lambda framework, thing: None)
        self.sites = _GivenSites()
        self.ops: list[Op] = []
        self.passes: list[Pass] = []
        self._plain: set[Value] = set()

    def add_op(self, op: Op) -> None:
        self.ops.append(op)
        self._plain.update(value for value in op.outputs if value.variable is None)

    def hand_over(self, recorder: Recorder) -> None:
        """A result that has become a leaf since is no write to a weight, and so no update."""
        for op in self.ops:
            leaves = {value: value.variable for value in op.outputs if value in self._plain}
            for value in leaves:
                value.variable = None
            recorder.add_op(op)
            for value, variable in leaves.items():
                value.variable = variable

    def add_pass(self, call: Pass) -> None:
        self.passes.append(call)


class _StandInVariables(Variables):
    """A stand-in is the same variable as the tensor that it stands for."""

    def __init__(self, recorder: Recorder, variables: Variables) -> None:
        super().__init__(recorder)
        self._real = variables
        self.noted: dict[Slot, Variable] = {}
        self._slots: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}

    def assign(self, stand_in: Tensor, slot: Slot) -> None:
        self._slots[id(stand_in)] = weakref.ref(stand_in), slot

    def find_holder(self, tensor: Tensor) -> None:
        """No model holds a stand-in."""

    def known(self, tensor: Tensor) -> Variable | None:
        return self._look_up(tensor, self._real.known)

    def of(self, tensor: Tensor) -> Variable | None:
        return self._look_up(tensor, self._real.of)

    def _look_up(
        self, tensor: Tensor, find: Callable[[Tensor], Variable | None]
    ) -> Variable | None:
        stand_in, slot = self._slots.get(id(tensor), (None, None))
        if stand_in is None or slot is None or stand_in() is not tensor:
            return None
        if variable := self.noted.get(slot):
            return variable
        original = slot() if isinstance(slot, Outside) or tensor.requires_grad else None
        return None if original is None else find(original)


class ReplayCapture:
    """Its hooks patch nothing. It records the calls that it is handed, not the replay's own."""

    def __init__(self, run: Hooks) -> None:
        self._run = run
        self.recorder = _Collector()
        self.variables = _StandInVariables(self.recorder, run.variables)
        self.hooks = Hooks(self.recorder, self.variables, Rollback(self.recorder, self.variables))
        self.hooks.position = _GivenPosition(self.recorder.sites)
        self.tracer = FullTracer(self.hooks)
        self.values = self.tracer.values

    @contextmanager
    def every_op(self) -> Iterator[None]:
        self.hooks.tracer, self.recorder.sites.original = self.tracer, self._run.recorder.sites
        pushed = internals.push_mode(self.hooks)
        try:
            yield
        finally:
            self.hooks.tracer, self.recorder.sites.original = Tracer(), None
            if pushed:
                internals.remove_mode(self.hooks)
