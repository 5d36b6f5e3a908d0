"""Judges a watch's gradient calls and updates by their norms, and replays those that fail."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from ....source import Site
from ....trace import Change, Gradient, LightChanges, Op, Pass, Update, Value
from ...core.override import Override
from ...core.protocols import Lost
from ...core.recorder import Recorder
from ..graph.notes import Glance, Mark, Move
from ..internals import Tensor
from ..record.variables import Store, Stores, read_contents
from ..record.writer import Writer
from ..rollback import Rollback
from .deferred_work import DeferredWork
from .gauges import Gauges
from .losses import Losses

FORWARD_GONE = "its forward pass was not kept"
#: Inside one function, gradient calls with no update between them may share a forward pass, as
#: the rows of a Jacobian do. It is kept for this many of them.
_MAX_SHARING_CALLS = 32


class Host(Protocol):
    """What a watcher needs of the `Stage` that holds it."""

    recorder: Recorder
    writer: Writer
    rollback: Rollback
    stores: Stores
    aside: Any

    def derive(self, deriving: Any) -> Override: ...

    def update(self, updating: bool) -> Override: ...

    def act(self, mark: Mark) -> None: ...

    def later(self, act: Callable[..., object], *arguments: Any, idle: Any = None) -> None: ...

    def value(self, tensor: Any) -> Value | None: ...


class _Write(NamedTuple):
    site: Site
    before: Value
    after: Value
    size: float | None


class Watcher:
    def __init__(self, stage: Host) -> None:
        self._stage, self._recorder, self._writer = stage, stage.recorder, stage.writer
        self.deferred, self.losses = DeferredWork(), Losses()
        #: While the deferred is replayed: what variables held at that point. None is "as now".
        self.contents: dict[Store, Tensor | None] = {}
        self.replaying = False
        #: Writes by the user or a layer since the last gradient call or update.
        self._writes: dict[Store, _Write] = {}
        self._unread: dict[Store, tuple[Site, Tensor, Tensor]] = {}
        #: What the latest mark of an update's start read.
        self._started: dict[Mark, list[Tensor | None]] = {}
        #: Where the deferred stood after the latest of those writes that eager code made or called.
        self._written_at: int | None = None
        self._scale: float | None = None
        self._updated = False
        #: The light gradient calls whose work is in the deferred.
        self._calls: list[Pass] = []
        self.has_replayed = False

    def begin_step(self, in_graph: bool) -> None:
        self._judge_step()
        shared = in_graph and not self._updated and len(self._calls) < _MAX_SHARING_CALLS
        if not (shared or self._stage.rollback.suspect):
            self.deferred.forget()
            self.contents.clear()
            self._scale, self._calls, self._updated = None, [], False

    def reach(self, mark: Mark) -> None:
        """A mark in eager code."""
        stage = self._stage
        stores = [stage.stores.of_handle(handle) for handle in mark.reads]
        watched = [None if i in mark.unwatched else store for i, store in enumerate(stores)]
        read = read_contents(filter(None, watched))
        contents = [read.get(store) if store else None for store in watched]
        read.update(dict.fromkeys(store for store in stores if store and store not in read))
        stage.later(self._act, mark, read, idle=None if mark.reads else ())
        if mark.is_update and mark.since is None:
            self._started = {mark: contents}
        if mark.glance is None:
            return
        gauges = Gauges()
        tensors = [stage.stores.of_handle(t) or gauges.add(t) for t in mark.tensors]
        reads = [gauges.add(content) for content in contents]
        priors = self._started.pop(mark.since, []) if mark.since else []
        befores = [gauges.add(before) for before in priors]
        moves = [
            None if before is None else gauges.add(after, before)
            for before, after in zip(priors, contents, strict=False)
        ]
        mark.glance(Glance(gauges.read(), tensors, stores, reads, befores, moves, recording=False))

    def scaled(self, factor: Value | None) -> None:
        self._scale = factor.high if factor else None

    def end_pass(
        self, site: Site, roots: Sequence[Value | None], gradients: Sequence[Gradient], final: bool
    ) -> None:
        writer, rollback = self._writer, self._stage.rollback
        writer.withheld_passes.clear()
        self.judge_writes()
        if rollback.halted:
            return
        call = Pass(site, [*filter(None, roots)], [], gradients, self._scale, final, light=True)
        call.replica = writer.replica
        if self._recorder.needs_detail(call) or rollback.suspect:
            call.lost = self._replay()
            full = writer.withheld_passes[-1] if writer.withheld_passes else None
            if full and not call.lost and (full.ops or not call.norms):
                call = full
            else:
                call.lost = call.lost or FORWARD_GONE
        self._calls = [*self._calls[-_MAX_SHARING_CALLS:], call]
        self.deferred.settle()
        writer.add_pass(call)

    def update(self, update: Update) -> None:
        self._writer.withheld_update = None
        self.judge_writes()
        if not self._stage.rollback.halted:
            self._add_update(update)

    def wrote(self, store: Store, site: Site, before: Tensor, after: Tensor) -> None:
        """In eager code. The tensors are measured together, at the next gradient call."""
        site, before, _ = self._unread.get(store, (site, before, after))
        self._unread[store] = site, before, after
        if store.variable and store.variable.trainable:
            self._written_at = self.deferred.position

    def replay_writes(self, stores: Iterable[Store], step: object) -> None:
        """By a function in that step. What an earlier step left is among this one's priors."""
        for store in stores:
            if step == self._stage.rollback.step:
                self.contents[store] = None
            else:
                self.contents.pop(store, None)

    def end_call(self, wrote: bool) -> None:
        """A function has returned to eager code."""
        if wrote and self._writes:
            self._written_at = self.deferred.position
        if self._spoiled and not self._stage.rollback.halted:
            self.judge_writes()

    def moved(self, store: Store, site: Site, after: Value, move: Move) -> None:
        earlier = self._writes.get(store)
        site, before = (earlier.site, earlier.before) if earlier else (site, move.before)
        self._writes[store] = _Write(site, before, after, move.size)

    @property
    def _spoiled(self) -> bool:
        return any(w.before.finite and not w.after.finite for w in self._writes.values())

    def judge_writes(self) -> None:
        """Those to parameters, after a gradient call, are a hand-written update."""
        if self._unread:
            self._read_writes()
        if not self._writes:
            return
        spoiled, writes, self._writes = self._spoiled, self._writes, {}
        changes = {
            Change(variable, write.before, None, write.after, size=write.size): write.site
            for store, write in writes.items()
            if (variable := store.variable) and variable.trainable
        }
        if spoiled:
            self._replay()
        if changes and self._writer.gradient_pending:
            light = Update(next(iter(changes.values())), list(changes))
            full = self._writer.withheld_writes if spoiled else None
            self._finish_update(full or light, self._written_at)
        self._written_at = None
        self._stage.rollback.suspect |= spoiled

    def record_unfinished(self) -> None:
        """An exception has ended the step."""
        with self._stage.aside:
            self.judge_writes()
            self._replay()

    def fill_in(self) -> None:
        """Put the replay of a step that has been examined in the place of its light calls."""
        writer, ops = self._writer, list[Op]()
        writer.withheld_passes.clear()
        with writer.divert(ops):
            lost = self._replay()
        if not lost and len(self._calls) == len(writer.withheld_passes):
            for light, full in zip(self._calls, writer.withheld_passes, strict=True):
                self._recorder.trace.fill_in(light, ops, full)
                ops = []
        self.forget()

    def close(self) -> None:
        with self._stage.aside:
            if self._recorder.live and not self._stage.rollback.halted:
                self._judge_step()
        self.forget()

    def forget(self) -> None:
        self.deferred.clear()
        for kept in (self.contents, self._writes, self._unread, self._started):
            kept.clear()
        self._writer.withheld_passes.clear()
        self._writer.withheld_update = self._writer.withheld_writes = None

    def _judge_step(self) -> None:
        """What its gradient calls and updates have not shown."""
        self.judge_writes()
        if (skipped := self.losses.take_spoiled()) and not self._stage.rollback.halted:
            call, loss = skipped
            lost = self._replay()
            self.deferred.settle()
            self._writer.add_pass(Pass(call, [*filter(None, [self._stage.value(loss)])], lost=lost))

    def _read_writes(self) -> None:
        unread, self._unread, gauges = self._unread, {}, Gauges()
        readings = [
            (gauges.add(before), gauges.add(after), gauges.add(after, before))
            for _, before, after in unread.values()
        ]
        numbers = gauges.read()
        for (store, (site, _, _)), (old, new, step) in zip(unread.items(), readings, strict=True):
            if old and new:
                move = Move(old.value(numbers), numbers[step.position] if step else None)
                self.moved(store, site, new.value(numbers), move)

    def _add_update(self, update: Update) -> None:
        changes = () if type(update.changes) is LightChanges or update.skipped else update.changes
        if any(map(_is_spoiled, changes)) and not self._replay():
            full: Update | None = self._writer.withheld_update
            update = full or update
        self._finish_update(update)

    def _finish_update(self, update: Update, position: int | None = None) -> None:
        self._updated = True
        self.deferred.settle(position)
        self._writer.add_update(update)

    def _act(self, mark: Mark, contents: dict[Store, Tensor]) -> None:
        self.contents.update(contents)
        self._stage.act(mark)

    def _replay(self) -> str:
        """Record all that was put off, but for its gradient calls and updates; else say why not."""
        stage, writer = self._stage, self._writer
        replica, self.has_replayed = writer.replica, True
        try:
            with stage.update(False), writer.withhold(), Override(self, replaying=True):
                if entries := self.deferred.take():
                    writer.withheld_writes = None
                    if writer.call is None:  # or a replica's call goes on from an earlier replay
                        stage.stores.forget_contents()
                for entry in entries:
                    with stage.derive(entry.deriving):
                        entry.act(*entry.arguments)
        except Lost as lost:
            return str(lost)
        finally:
            writer.switch_to(replica)
        return ""


def _is_spoiled(change: Change) -> bool:
    for value in (change.after, change.gradient, *change.state.values()):
        if value and not value.finite:
            return change.before is None or change.before.finite
    return False
