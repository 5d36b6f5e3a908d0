"""What the hooks of one check share."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ...source import NOWHERE, Site, name_of
from ...trace import Value
from ..recorder import Recorder
from . import internals
from .data import is_literal, name_of_batch, name_of_source
from .hooks import Hooks
from .internals import Tensor
from .measuring import set_norm
from .notes import Library, Mark, Node, Seen
from .pairing import Pairing
from .scribe import Scribe, Written
from .sites import Locator
from .variables import Store, Stores


class Deriving(NamedTuple):
    """The backward that is being run or built."""

    #: None between two ops, where gradients are added up.
    forward: Node | Written | None
    site: Site
    #: For a function that ran eagerly, the record of its forward call.
    frame: Any = None


class _Known(weakref.ref[Any]):
    """An eager tensor that has been seen."""

    __slots__ = ("key", "source", "value")
    key: int
    value: Value | None
    #: The Python number or array that it was made from, until it has a value.
    source: object


class Stage:
    def __init__(self, recorder: Recorder, undo: ExitStack) -> None:
        self.recorder = recorder
        self.hooks = Hooks(recorder, undo)
        self.aside = self.hooks.aside
        self.scribe = Scribe(recorder)
        self.meter = self.scribe.meter
        self.stores = Stores(self.hooks)
        self.library = Library(self.hooks)
        self.pairing = Pairing()
        self.locator = Locator(recorder.sites)
        self.deriving: Deriving | None = None
        #: Whether an optimizer is at work, whose ops are not recorded one by one.
        self.updating = False
        #: The replica of a `MirroredStrategy` whose Python is running.
        self.replica: int | None = None
        #: The function that has just run eagerly, for a tape that is about to record it.
        self.last_call: Any = None
        #: The graph being traced in which a gradient came back None.
        self.barren: Any = None
        #: The variables that the running function may write.
        self.changing: set[Store] = set()
        #: Names of functions that already have their blind spot.
        self.explained: set[str] = set()
        self._known: dict[int, _Known] = {}
        undo.callback(self._known.clear)
        undo.callback(self.pairing.clear)
        undo.enter_context(internals.hidden_from_op_tracebacks(os.path.dirname(__file__)))

    def site(self) -> Site:
        with self.aside:
            return self.locator.of(sys._getframe())
        return NOWHERE

    def emit(self, mark: Mark) -> None:
        """Act now in eager code; in a graph, whenever it has run up to here."""
        if not internals.executing_eagerly():
            self.library.open(internals.default_graph()).steps.append(mark)
            return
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
        entry = _Known(tensor, self._forget)
        entry.key, entry.value, entry.source = id(tensor), value, source
        self._known[entry.key] = entry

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
        return self.scribe.content(store, functools.partial(self.read, store))

    def read(self, store: Store | None) -> Value | None:
        """Measure what a variable holds now."""
        variable = store and store.source()
        handle = None if variable is None else internals.handle_of(variable)
        if type(handle) is not internals.EagerTensor:
            return None
        try:
            return self.meter.measure(read_untaped(handle, variable))
        except tf.errors.OpError:  # it has no value yet
            return None

    def _of_slices(self, slices: Any) -> Value | None:
        rows, indices = self.value(slices.values), self.value(slices.indices)
        shape = None if slices.dense_shape is None else np.asarray(slices.dense_shape).tolist()
        return self.meter.of_slices(rows, indices, shape) if rows and indices else None

    def _forget(self, entry: Any) -> None:
        key = entry.key
        if self._known.get(key) is entry:
            del self._known[key]


def read_untaped(handle: Tensor, variable: Any) -> Tensor:
    with internals.not_taping():
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=internals.stored_dtype(variable))


def any_taped(tensors: Sequence[Any]) -> bool:
    flat = (t.values if isinstance(t, tf.IndexedSlices) else t for t in tensors if t is not None)
    return internals.is_taped(list(flat))
