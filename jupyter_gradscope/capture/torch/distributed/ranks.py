"""Follows the process group, and makes its ranks stop at the same step.

Ranks meet only where they have just shown that they are in step: after a gradient call that held a
collective, before an update that follows one, and after the updates of such a step.
"""

from __future__ import annotations

import os
import sys
import uuid
from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from ....trace import Alarm, Gradient, Pass, Place, Update, Value
from ...core.patches import Around, patch, surround
from ...core.protocols import Rescue
from ...core.recorder import Recorder
from .. import internals as torch_internals
from .. import measure, norms
from ..hooks.layer import Hooks
from ..hooks.optimizers import StepHooks
from ..variables import Variables
from . import internals
from .internals import Group
from .meetings import PATIENCE, Absent, Meetings

UNGUARDED = (
    "In some steps not every rank was under a watch or a check that stops. Stopping this one "
    "would have left the others waiting, so it could not be stopped there."
)
NO_ANSWER = f"The other ranks did not come to the same point of a step within {PATIENCE} s."
RAN_ON = "The run went on from there, so as not to leave other ranks waiting; nothing was put back."

#: Each group's meetings so far, in all checks, which is what its ranks call the next one.
_meetings_held: WeakKeyDictionary[Group, int] = WeakKeyDictionary()


class Ranks:
    def __init__(self, recorder: Recorder, variables: Variables) -> None:
        self._recorder = recorder
        self._variables = variables
        self._hooks: Hooks
        #: Open while there are other ranks.
        self._joined = ExitStack()
        self._meetings: Meetings | None = None
        #: Each group's collectives up to the latest gradient call or meeting.
        self._counts: dict[Group, int] = {}
        #: The groups that have exchanged something since then, and those that did in this step.
        self._due: list[Group] = []
        self._met: list[Group] = []
        self._ran_on = False

    def attach(self, hooks: Hooks, steps: StepHooks, undo: ExitStack) -> None:
        recorder = self._recorder
        set_default_group = getattr(*internals.SET_DEFAULT_GROUP)

        def follow(*args: Any, **kwargs: Any) -> None:
            set_default_group(*args, **kwargs)
            self._leave()
            with recorder.guard:
                self._join()

        patch(undo, *internals.SET_DEFAULT_GROUP, follow)
        self._hooks = hooks
        surround(undo, recorder, *internals.SHADOW_OTHERS, self._out_of_data)
        for message in internals.MESSAGES:
            surround(undo, recorder, *message, self._in_message)
        if recorder.stopping:
            patch(undo, steps, "before_plain_step", self._before_update)
        undo.callback(self._leave)
        recorder.take_place(recorder.place or _place_by_launcher())
        self._join()

    def complete(self, event: Pass | Update) -> None:
        if isinstance(event, Update):
            event.shared = bool(self._met or self._exchanged())
            return
        for backward in event.ops:
            if backward.forward.custom:  # either of its rules may hold a collective
                backward.forward.function = None
        own = [*event.roots, *(gradient for _, gradient in event.gradients if gradient)]
        # A watch saves the second read-back: it is told by the other rank, or sees the update.
        if self._due and not event.light and all(value.finite for value in own):
            with self._recorder.guard, torch_internals.unobserved():
                event.reduced = self._spoiled_gradients(event)

    def confer(self, event: Pass | Update | None) -> None:
        """`event` is None for an update that is about to begin."""
        recorder, is_call = self._recorder, isinstance(event, Pass)
        groups, self._due = self._due if is_call else self._exchanged(), []
        if isinstance(event, Update):
            groups = [group for group in self._counts if group in groups or group in self._met]
        self._met += groups
        if not recorder.stopping:
            return
        if groups:
            self._agree(groups)
        elif not (is_call or self._met):
            recorder.stops.release()  # this rank trains by itself
        if recorder.stops.held and isinstance(event, Update):
            self._run_on(recorder.stops.held.cause)

    def _join(self) -> None:
        if not (dist.is_initialized() and dist.get_world_size() > 1):
            return
        recorder, launch = self._recorder, ""
        meetings = self._meetings = Meetings(internals.default_store(), dist.get_rank())
        with suppress(RuntimeError):  # a store that cannot do this, or is gone
            launch = meetings.launch(uuid.uuid4().hex)
            if recorder.stopping:
                meetings.attend()
        recorder.take_place(Place(dist.get_rank(), dist.get_world_size(), launch), self)
        self._counts = internals.collective_counts()
        surround(self._joined, recorder, self._hooks, "engine", self._in_gradient_call)

    def _leave(self) -> None:
        self._joined.close()
        self._withdraw()
        self._meetings, self._counts, self._due, self._met = None, {}, [], []
        self._recorder.take_place(self._recorder.place, peers=None)

    def _withdraw(self) -> None:
        with suppress(RuntimeError):
            if self._meetings:
                self._meetings.withdraw()

    def _out_of_data(self, *_: Any) -> Around:
        """Under `Join`, a rank that has finished answers the others' collectives and no more."""
        meetings = self._meetings
        attending = meetings is not None and meetings.attending
        self._withdraw()
        yield
        if meetings and attending:
            meetings.attend()

    def _in_gradient_call(self, *args: Any, **kwargs: Any) -> Around:
        if torch_internals.in_backward() or not internals.accumulates(args, kwargs):
            yield
            return
        self._counts, self._met = internals.collective_counts(), []
        yield
        self._due = self._exchanged()

    def _in_message(self, group: Group, *_: Any, **__: Any) -> Around:
        """It does not show that the whole group is in step."""
        before = internals.collective_counts().get(group)
        yield
        if before is not None:
            counted = internals.collective_counts()[group] - before
            self._counts[group] = self._counts.get(group, 0) + counted

    def _exchanged(self) -> list[Group]:
        counts, before = internals.collective_counts(), self._counts
        return [g for g, count in counts.items() if count > before.get(g, 0) or g in self._due]

    def _before_update(self) -> None:
        recorder = self._recorder
        if recorder.fault:
            self._withdraw()
        elif self._meetings and recorder.live and recorder.in_users_thread:
            with recorder.guard:
                self.confer(None)
            recorder.raise_if_stopped()

    def _agree(self, groups: list[Group]) -> None:
        recorder, meetings, rank = self._recorder, self._meetings, dist.get_rank()
        self._counts = internals.collective_counts()
        own = recorder.stops.held
        alarms = [Alarm(rank, own.cause)] if own else []
        try:
            if meetings is None or not meetings.attending:
                raise Absent
            for group in groups:
                ranks, held = dist.get_process_group_ranks(group), _meetings_held.get(group, 0)
                alarms = meetings.meet(f"{group.group_name}/{ranks[0]}/{held}", ranks, alarms)
                _meetings_held[group] = held + 1
        except (Absent, TimeoutError, RuntimeError) as problem:
            if not isinstance(problem, Absent):
                self._withdraw()
            if isinstance(problem, TimeoutError):
                recorder.add_blind_spot(NO_ANSWER)
            recorder.add_blind_spot(UNGUARDED)
            return
        others = [alarm for alarm in alarms if alarm.rank != rank]
        first = max(others, key=lambda alarm: bool(alarm.cause), default=None)
        if first and (own is None or (first.cause and not own.cause)):
            recorder.add_alarm(first)
        recorder.stops.release()

    def _run_on(self, cause: str) -> None:
        """An update has gone through in spite of a halt, which now waits for the check's end."""
        if not self._ran_on:
            self._ran_on = True
            self._recorder.stops.forgo_rollback(Rescue({}, measure.to_numpy, RAN_ON))
            found = cause or "NaN or inf from another rank"
            print(f"✖ Rank {dist.get_rank()}: {found}. {UNGUARDED}", file=sys.stderr, flush=True)

    def _spoiled_gradients(self, call: Pass) -> list[Gradient]:
        targets = {target.variable: target for target, _ in call.gradients}
        found = [
            (targets[variable], torch_internals.unwrap(tensor.grad))
            for tensor, variable in self._variables.tensors()
            if variable in targets and tensor.is_leaf and tensor.grad is not None
        ]
        found = [pair for pair in found if norms.is_measurable(pair[1])]
        measured = norms.read_norms([gradient for _, gradient in found])
        return [
            Gradient(target, value)
            for (target, gradient), norm in zip(found, measured, strict=True)
            if not (value := Value.of_norm(target.shape, target.dtype, norm)).finite
            and not norms.is_finite(gradient)
        ]


def _place_by_launcher() -> Place | None:
    """Before there is a process group, or where there is never one."""
    rank, world = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    if dist.is_torchelastic_launched() and rank.isdigit() and world.isdigit() and int(world) > 1:
        return Place(int(rank), int(world), "")
    return None
