"""Replays a step that needs it and, if it comes out as it did, adds it to the trace in full."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from torch import Tensor

from ....source import Site
from ....trace import Op, Pass, Value, Variable
from ...core.protocols import Lost
from ...core.replay_policy import MAX_KEPT, calls_agree
from .. import internals
from ..engine import engine_for
from ..hooks.layer import Hooks
from .replay import Replay
from .selection import GRADIENT_CALL, arguments_of
from .tape import Entry, Outside, Section, Slot, Tape

#: A step is replayed after the run has gone on only if its loss comes out this close.
_SAME_LOSS = 1e-3
#: An exception is explained by about this many ops before it.
_LAST_OPS = 24


class Spoiled(NamedTuple):
    """A weight or buffer that the step has left not finite."""

    variable: Variable
    tensor: Tensor
    #: The line to name if the write cannot be replayed.
    site: Site


class Replayer:
    def __init__(self, hooks: Hooks, tape: Tape) -> None:
        self._hooks = hooks
        self._recorder = hooks.recorder
        self._tape = tape
        #: Gives a tensor's value from before the tape began.
        self.recorded: Callable[[Tensor], Value | None] = lambda _: None
        #: The latest light call of each site whose section is held.
        self._held: dict[Site, tuple[Pass, Entry]] = {}

    @contextmanager
    def replaying(self) -> Iterator[Replay]:
        with ExitStack() as undo:
            if internals.remove_mode(self._hooks):
                undo.callback(internals.push_mode, self._hooks)
            yield Replay(self._tape, self._hooks, self.recorded, undo)

    def agrees(self, light: Pass, entry: Entry | None) -> bool:
        """Whether a replay shows all of this call. Nothing reaches the trace."""
        with self.replaying() as replay, suppress(Lost):
            if entry is not None:
                replay.run(last=entry)
                return not replay.cut and calls_agree(light, replay.capture.recorder.passes[-1])
        return False

    def hold(self, light: Pass, entry: Entry) -> None:
        """Keep what a later replay of this call needs, in case it is the last of its site."""
        held, section, known = self._tape.held, self._tape.section, self._hooks.variables.known
        earlier = self._held.get(light.site)
        if (
            light.site in held
            and earlier
            and _first_variable(earlier[0]) is not _first_variable(light)
        ):
            self.fill_in(light.site)  # that was another model's last step
        self.release(light.site)
        if len(held) >= MAX_KEPT:
            self.release(next(iter(held)))
        held[light.site], section.held = section, True
        self._held[light.site] = light, entry
        with internals.unobserved():
            for slot in section.slots.values():
                if (tensor := slot()) is not None and (variable := known(tensor)):
                    section.variables[slot] = variable
                    if type(slot) is Outside and slot.alias is None:
                        slot.alias = tensor.detach()
                        section.large.append(slot)

    def release(self, site: Site) -> None:
        self._held.pop(site, None)
        if section := self._tape.held.pop(site, None):
            section.let_go()

    def fill_in(self, site: Site | None = None) -> None:
        """Put a replay in the place of the held call of a site, or of every site."""
        for each, section in list(self._tape.held.items()):
            if site in (each, None):
                light, entry = self._held[each]
                try:
                    with self.replaying() as replay:
                        replay.run(last=entry, final=section)
                    full = replay.capture.recorder.passes[-1]
                    if not (calls_agree(light, full) and _has_same_loss(light, full)):
                        raise Lost("what it read has been overwritten")
                    _fill_in_open_calls(section, replay)
                    self._recorder.trace.fill_in(light, replay.capture.recorder.ops, full)
                except Lost as reason:
                    self._recorder.add_blind_spot(
                        "Of one PyTorch step only the loss and the gradients' norms were seen: "
                        f"{reason}."
                    )
                self.release(each)

    def at_call(
        self, light: Pass, entry: Entry | None, losses: Sequence[Slot], spoiled: Sequence[Spoiled]
    ) -> Pass:
        """The gradient call in full, or else as it is, with the reason."""
        if entry is None:
            light.lost = "it ran inside a torch.func transform"
            return light
        with self.replaying() as replay:
            try:
                replay.run([*losses, *self._slots(spoiled)], entry)
                full = replay.capture.recorder.passes[-1]
                if not calls_agree(light, full):
                    raise Lost(
                        f"its gradient passes through {replay.cut}"
                        if replay.cut
                        else "it came out otherwise the second time, as it does after a hook on a "
                        "weight or a write through NumPy"
                    )
            except Lost as reason:
                light.lost = str(reason)
                self._add_writes(replay, spoiled, replayed=False)
                return light
            # What lies behind code that is not on the tape keeps its place in the history.
            reached = full.parameters
            behind = [
                g
                for g in light.gradients
                if g.target.variable not in reached and g.value and g.value.finite and replay.cut
            ]
            full.gradients = [*full.gradients, *behind]
            self._add_writes(replay, spoiled, replayed=True)
            _fill_in_open_calls(self._tape.section, replay)
        replay.capture.recorder.hand_over(self._recorder)
        return full

    def at_end(self, losses: Sequence[Slot] = (), spoiled: Sequence[Spoiled] = ()) -> None:
        """The ops since the last gradient call or update, which no gradient call has followed."""
        with self.replaying() as replay:
            try:
                replay.run([*losses, *self._slots(spoiled)])
            except Lost as reason:
                self._recorder.add_blind_spot(f"A failed step could not be replayed: {reason}.")
                self._add_writes(replay, spoiled, replayed=False)
                return
            self._add_writes(replay, spoiled, replayed=True)
        replay.capture.recorder.hand_over(self._recorder)

    def at_exception(self) -> None:
        entries = self._tape.section.entries
        unfinished = entries[-1] if entries and entries[-1].failed else None
        read = [slot for entry in entries[-_LAST_OPS:] for slot in arguments_of(entry)]
        with self.replaying() as replay:
            try:
                replay.run(read, unfinished)
            except Lost as reason:
                self._recorder.add_blind_spot(
                    f"The step that raised could not be replayed: {reason}."
                )
                return
        replay.capture.recorder.hand_over(self._recorder)
        if unfinished and unfinished.kind is GRADIENT_CALL:
            for call in replay.capture.recorder.passes[-1:]:
                self._recorder.add_pass(call)

    def _slots(self, spoiled: Sequence[Spoiled]) -> list[Slot]:
        return [slot for each in spoiled if (slot := self._tape.find(each.tensor))]

    def _add_writes(self, replay: Replay, spoiled: Sequence[Spoiled], replayed: bool) -> None:
        """See to it that an op is on record for each spoiled variable."""
        for variable, tensor, site in spoiled:
            value = replay.value_of(self._tape.find(tensor)) if replayed else None
            if value and value.producer and not value.finite:
                value.variable = variable  # a module may have assigned a new tensor
                continue
            with internals.unobserved():
                after = replay.capture.values.measure(tensor, shared=True)
                op = Op("unrecorded code", site, engine_for(tensor), ())
            after.variable = variable
            ops = replay.capture.recorder.ops
            if not (
                replayed
                and any(v.variable is variable and not v.finite for o in ops for v in o.outputs)
            ):
                (ops.append if replayed else self._recorder.add_op)(op.produce((after,)))


def _fill_in_open_calls(section: Section, replay: Replay) -> None:
    """Such as a gradient penalty's, which the replay has made on its way."""
    replayed = replay.capture.recorder.passes[:-1]
    if [call.site for call in replayed] == [call.site for call in section.open_calls]:
        for light, full in zip(section.open_calls, replayed, strict=True):
            light.roots, light.ops, light.gradients = full.roots, full.ops, full.gradients
            light.light = False
    section.open_calls.clear()


def _first_variable(call: Pass) -> Variable | None:
    return next(iter(call.variables), None)


def _has_same_loss(light: Pass, full: Pass) -> bool:
    pairs = zip(light.roots, full.roots, strict=False)
    return all(math.isclose(a.high, b.high, rel_tol=_SAME_LOSS) for a, b in pairs if a.size == 1)
