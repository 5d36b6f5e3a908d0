"""What the hooks of one check share, and what the user's code is in the middle of."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ...source import NOWHERE, Site, name_of
from ...trace import Value
from ..core.override import Override
from ..core.protocols import Rescue
from ..core.recorder import Recorder
from . import internals
from .eager.backlog import Backlog
from .eager.pairing import Pairing
from .graph.notes import Library, Mark, Node, Seen
from .hooks import Hooks, muted
from .internals import Tensor
from .light.deferred_work import Later
from .light.watcher import Watcher
from .record import batch
from .record.data import is_literal, name_of_batch, name_of_source
from .record.measuring import set_norm
from .record.sites import Locator
from .record.variables import Store, Stores
from .record.writer import Writer
from .rollback import Rollback


class Deriving(NamedTuple):
    """The backward that is being run or built."""

    #: None between two ops, where gradients are added up.
    forward: Node | Later | None
    site: Site
    #: For a function that ran eagerly, the record of its forward call.
    frame: Any = None


class Turn(NamedTuple):
    """What a thread of a `MirroredStrategy` was in the middle of when it paused."""

    #: None between the replicas, where they merge.
    replica: int | None
    deputy: int | None
    caller: Site
    deriving: Deriving | None
    updating: bool


class _Known(weakref.ref[Any]):
    """An eager tensor that has been seen."""

    __slots__ = ("source", "value")
    value: Value | None
    #: The Python number or array that it was made from, until it has a value.
    source: object


class Stage:
    def __init__(self, recorder: Recorder, undo: ExitStack) -> None:
        self.recorder = recorder
        self.hooks = Hooks(recorder, undo)
        self.aside = self.hooks.aside
        self.rollback = Rollback(recorder)
        self.writer = Writer(recorder, self.rollback)
        self.meter = self.writer.meter
        self.stores = Stores(self.hooks)
        self.library = Library(self.hooks)
        self.pairing = Pairing()
        self.locator = Locator(recorder.sites)
        self.deriving: Deriving | None = None
        #: Whether an optimizer is at work, whose ops are not recorded one by one.
        self.updating = False
        #: The replica of a `MirroredStrategy` whose Python is running.
        self.replica: int | None = None
        #: The variables that the running function may write.
        self.changing: set[Store] = set()
        self.watcher = Watcher(self) if recorder.light else None
        #: The batch of a Keras step in a graph.
        self._labelled: dict[str, Value] = {}
        self._held_inputs: dict[str, Tensor] = {}
        #: The function that is running: its named arguments, and the frame that called it.
        self.running: tuple[Callable[[], dict[str, Tensor]], FrameType | None] | None = None
        self._known: dict[int, _Known] = {}
        self._last_call: Any = None
        if recorder.stopping:
            recorder.stops.on_stop("tensorflow", self._rescue)
        if self.watcher:
            recorder.on_failure(undo, self.watcher.record_unfinished)
        undo.callback(self._known.clear)
        undo.callback(self.pairing.clear)
        undo.enter_context(internals.hidden_from_op_tracebacks(os.path.dirname(__file__)))

    @functools.cached_property
    def backlog(self) -> Backlog | None:
        """Not asked for until an op has run: the cell may yet choose its devices."""
        return Backlog(self.stores, self.meter, self.known) if internals.has_accelerator() else None

    def derive(self, deriving: Deriving | None) -> Override:
        return Override(self, deriving=deriving)

    def update(self, updating: bool = True) -> Override:
        return Override(self, updating=updating)

    def watch(self, watcher: Watcher | None) -> Override:
        return Override(self, watcher=watcher)

    def run(self, arguments: Callable[[], dict[str, Tensor]], caller: FrameType) -> Override:
        """For the length of a call of a function or a session."""
        return Override(self, running=(arguments, caller), changing=set())

    def expect_writes(self, stores: set[Store]) -> None:
        """By the function that is about to run."""
        for store in stores:
            if not store.announced:
                self.stores.about_to_change(store)
        self.changing = stores

    def offer_call(self, call: Any) -> None:
        """A function has just run eagerly, and a tape may be about to record it."""
        self._last_call = call

    def take_call(self) -> Any:
        call, self._last_call = self._last_call, None
        return call

    def turn(self) -> Turn:
        caller, deputy = self.locator.caller, self.hooks.deputy
        return Turn(self.replica, deputy, caller, self.deriving, self.updating)

    def resume(self, turn: Turn) -> None:
        self.replica, self.hooks.deputy, self.locator.caller, self.deriving, self.updating = turn

    def site(self) -> Site:
        with self.aside:
            return self.locator.of(sys._getframe())
        return NOWHERE

    def emit(self, mark: Mark) -> None:
        """Act now in eager code; in a graph, whenever it has run up to here."""
        if not internals.executing_eagerly():
            self.library.open(internals.default_graph()).steps.append(mark)
            return
        if self.watcher:
            self.watcher.reach(mark)
        elif self.backlog:
            self.backlog.add(
                self._in_context(lambda *_: self.act(mark)), [mark.tensors, mark.reads]
            )
            self.backlog.clear()
        else:
            self.act(mark)

    def later(self, act: Callable[..., object], *arguments: Any, idle: Any = None) -> None:
        """Record at once, or under a watch if the step is replayed (`DeferredWork`)."""
        if self.watcher and not self.watcher.replaying:
            self.watcher.deferred.add(act, arguments, self.deriving, idle)
        elif self.backlog and not (self.watcher or self.running):
            self.backlog.add(self._in_context(act), arguments)
        else:
            act(*arguments)

    def _in_context(self, act: Callable[..., object]) -> Callable[..., None]:
        """To be called later as a part of the backward that is running now."""
        deriving = self.deriving

        def run(*arguments: Any) -> None:
            with self.derive(deriving):
                act(*arguments)

        return run

    def catch_up(self) -> None:
        """Record the eager ops that wait, before something is recorded directly."""
        if backlog := vars(self).get("backlog"):
            backlog.clear()

    def begin_step(self, in_graph: bool = False, commits: bool = True) -> None:
        """A training step may begin here, where the one before can no longer fail."""
        if self.recorder.stopping and not self.writer.replica and not self.rollback.halted:
            if self.watcher:
                self.watcher.begin_step(in_graph)
            if commits:
                self.rollback.begin_step()
            self._labelled = {}

    def label_batch(self, names: Sequence[str], seen: Seen) -> None:
        pairs = zip(names, seen.values, strict=True)
        self._labelled = {name: value for name, value in pairs if value}

    def hold_inputs(self) -> None:
        """Those of a replica that has failed, before the next one's take their place."""
        self._held_inputs = self._inputs()

    def raise_if_stopped(self) -> None:
        if self.rollback.halted and self.recorder.in_users_thread:
            self.finish_stop()
        self.recorder.raise_if_stopped()

    def finish_stop(self) -> None:
        if self.rollback.halted:
            with self.aside:
                self.rollback.resume()
                self.writer.abandon_step()
                if self.watcher:
                    self.watcher.forget()

    def close(self) -> None:
        """The last step's writes are judged while the hooks are still there."""
        with self.aside:
            self.catch_up()
        if self.watcher:
            self.watcher.close()
        self.finish_stop()

    def act(self, mark: Mark) -> None:
        tracing = self.recorder.tracing
        values = [self.value(tensor) if tracing else None for tensor in mark.tensors]
        for gradient in mark.gradients if tracing else ():
            at = next(i for i, tensor in enumerate(mark.tensors) if tensor is gradient)
            if value := values[at]:
                set_norm(value, gradient)
        stores = (self.stores.of_handle(handle) for handle in mark.reads)
        mark.act(Seen(values, [(s, functools.partial(self.read, s)) for s in stores], False))

    def known(self, tensor: Tensor) -> Value | None:
        entry = self._known.get(id(tensor))
        return entry.value if entry else None

    def remember(self, tensor: Tensor, value: Value | None, source: object = None) -> None:
        # A callback written in Python would swallow a Ctrl-C that lands in it.
        entry = _Known(tensor, functools.partial(self._known.pop, id(tensor)))
        entry.value, entry.source = value, source
        self._known[id(tensor)] = entry

    def value(self, tensor: Any, source: object = None) -> Value | None:
        """The value of an eager tensor, an `IndexedSlices`, or the variable behind a handle."""
        entry = self._known.get(id(tensor))
        if entry is not None and (value := entry.value) is not None:
            if value.held is None and type(tensor) is internals.EagerTensor:
                self.meter.hold_again(value, tensor)
            return value
        if isinstance(tensor, tf.IndexedSlices):
            value = self._of_slices(tensor)
        elif type(tensor) is not internals.EagerTensor:
            return None
        elif store := self.stores.of_handle(tensor):
            return self.content(store)
        elif value := self.meter.measure(tensor):
            source = entry.source if entry else source
            value.literal = not self.deriving and is_literal(source, value)
            if not value.finite:
                frame = sys._getframe()
                value.name = name_of(tensor, frame) or name_of_source(source, frame)
                if not value.name and not self.deriving and not value.literal:
                    value.name = name_of_batch(value, frame)
        if value is not None:
            self.remember(tensor, value)
        return value

    def content(self, store: Store) -> Value | None:
        return self.writer.content(store, functools.partial(self.read, store))

    def read(self, store: Store | None) -> Value | None:
        """Measure what a variable holds now."""
        content = store and self.earlier(store)
        if store and self.backlog and content is None:
            content = self.backlog.contents.get(store)
        content = read_untaped(store) if store and content is None else content
        return None if content is None else self.meter.measure(content)

    def earlier(self, store: Store) -> Tensor | None:
        """In a replay, what a variable held at this point of the step, if it has changed since."""
        if not (self.watcher and self.watcher.replaying):
            return None
        return self.watcher.contents.get(store, self.rollback.priors.get(store))

    def _rescue(self) -> Rescue | None:
        """The variables are put back now, and again before the stop is raised."""
        latest = self.writer.segment_number
        if latest is None or self.recorder.segment_number > latest + 1:
            return None
        self.rollback.halted = True
        inputs, self._held_inputs = self._held_inputs or self._inputs(), {}
        if self.running is None:
            self.rollback.restore()
        return Rescue(inputs, batch.to_array, self.rollback.shortfall())

    def _inputs(self) -> dict[str, Tensor]:
        """Of the step that has just failed."""
        arguments, frame = self.running or (dict, sys._getframe())
        with muted, internals.detached_eager_mode(), internals.not_taping():
            return batch.batch_of(self.recorder.trace, self._labelled, arguments(), frame)

    def _of_slices(self, slices: Any) -> Value | None:
        rows, indices = self.value(slices.values), self.value(slices.indices)
        shape = None if slices.dense_shape is None else np.asarray(slices.dense_shape).tolist()
        return self.meter.of_slices(rows, indices, shape) if rows and indices else None


def read_untaped(store: Store) -> Tensor | None:
    if (handle := store.handle) is None:
        return None
    try:
        with internals.not_taping():
            return tf.raw_ops.ReadVariableOp(resource=handle, dtype=store.dtype)
    except tf.errors.OpError:  # it has no value yet
        return None


def any_taped(tensors: Sequence[Any]) -> bool:
    flat = (t.values if isinstance(t, tf.IndexedSlices) else t for t in tensors if t is not None)
    return internals.is_taped(list(flat))
