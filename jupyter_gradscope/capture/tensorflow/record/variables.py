"""Which variable a handle belongs to, what the user calls it and what it last held."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import tensorflow as tf

from ....source import name_of
from ....source.scopes import frames_from, users_variables
from ....trace import Value, Variable
from ...core.patches import patch
from .. import internals
from ..hooks import Hooks, muted
from ..internals import Tensor

#: Variables of these are bookkeeping; so are those that hold integers.
_BOOKKEEPERS = {
    "Metric",
    "BaseOptimizer",
    "_BaseOptimizer",
    "OptimizerV2",
    "BaseLossScaleOptimizer",
}
_MAX_SEARCHED_ITEMS = 200
_HAS_VALUE = operator.attrgetter("has_value")


@dataclass(slots=True, eq=False)
class Store:
    """A TensorFlow variable."""

    source: Any  # a weak reference
    #: None for metrics, seeds, counters and optimizer state.
    variable: Variable | None
    #: The value that reads give, until the next write.
    content: Value | None = None
    #: The segment that wrote `content`, if it was written rather than read.
    written_in: int | None = None
    announced: bool = False
    #: Whether a read has shown that it has got its first value.
    has_value: bool = False
    #: What is asked for in every step. A `Session`'s variable has no handle and no device here.
    shape: tuple[int, ...] = ()
    dtype: Any = None
    type_name: str = ""
    type_number: int = 0
    device: str = ""
    #: Its content without the numbers.
    outline: Value = field(init=False)
    _handle: Tensor | None = None

    @classmethod
    def of(cls, source: Any, handle: Tensor, named: Variable | None) -> Store:
        variable = source()
        shape = tuple([dim or 0 for dim in variable.shape or ()])
        store = cls(source, named, shape=shape, dtype=internals.stored_dtype(variable))
        store.type_name, store.type_number = store.dtype.name, store.dtype.as_datatype_enum
        trainable = bool(named and named.trainable)
        store.outline = Value(shape, store.type_name, tracked=trainable, variable=named)
        if type(handle) is internals.EagerTensor:
            store.device, store._handle = handle.device, handle
        return store

    @property
    def handle(self) -> Tensor | None:
        """None once the variable is gone."""
        return None if self.source() is None else self._handle


def read_contents(stores: Iterable[Store]) -> dict[Store, Tensor]:
    """What these hold now, with one op for each device. Those without a value are left out."""
    groups = defaultdict[str, dict[Store, Tensor]](dict)
    for store in stores:
        if (handle := store.handle) is not None:
            groups[store.device][store] = handle
    contents: dict[Store, Tensor] = {}
    for group in groups.values():
        types = [store.type_number for store in group]
        try:
            tensors = internals.read_variables(list(group.values()), types)
            contents.update(zip(group, tensors, strict=True))
            for store in itertools.filterfalse(_HAS_VALUE, group):
                is_empty = contents[store].shape == (0,) and _awaits_its_first_value(store)
                store.has_value = not is_empty
                if is_empty:
                    del contents[store]
        except tf.errors.OpError:
            for store in group if len(group) > 1 else ():
                contents.update(read_contents([store]))
    return contents


class Stores:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._by_handle: dict[int, Store] = {}
        self._taken: set[str] = set()
        #: By TensorFlow's name, the latest variable that may be mirrored on further replicas.
        self._latest: dict[str, Store] = {}
        owner, name = internals.VARIABLE_HANDLE
        get_handle = getattr(owner, name).fget

        def handle(variable: Any) -> Tensor:
            tensor = get_handle(variable)
            if self.of_handle(tensor) is None and hooks.recorder.live:
                with hooks.aside:
                    self._add(variable, tensor)
            return tensor

        patch(hooks.undo, owner, name, property(handle, doc=get_handle.__doc__))
        hooks.undo.callback(self._by_handle.clear)
        hooks.undo.callback(self._latest.clear)

    def of_handle(self, handle: Tensor) -> Store | None:
        return self._by_handle.get(id(handle))

    def of_handles(self, tensors: Iterable[Tensor]) -> list[Store | None]:
        return list(map(self._by_handle.get, map(id, tensors)))

    def by_id(self, handle_id: int) -> Store | None:
        return self._by_handle.get(handle_id)

    def of_graph(self, graph: Any) -> list[Store]:
        return [s for v in graph.get_collection("variables") if (s := self.of(v))]

    def of(self, variable: Any) -> Store | None:
        first, *_ = map(self._store_of, internals.copies_of(variable))
        return first

    def forget_contents(self) -> None:
        for store in list(self._by_handle.values()):
            store.content = None

    def about_to_change(self, store: Store) -> None:
        if not store.announced and (variable := store.source()) is not None:
            if _awaits_its_first_value(store):
                return  # the write that follows that one announces it
            store.announced = True
            self._hooks.recorder.before_change("tensorflow", variable)

    def _store_of(self, variable: Any) -> Store | None:
        handle = internals.handle_of(variable)
        return self.of_handle(handle) or self._add(variable, handle)

    def _add(self, variable: Any, handle: Tensor) -> Store | None:
        if not internals.is_variable_itself(variable):
            return None
        frame = sys._getframe()
        floating = variable.dtype.is_floating or variable.dtype.is_complex
        is_model_state = floating and (variable.trainable or not _in_bookkeeping(frame))
        named = None
        if first := self._first_copy(variable, handle):
            named = first.variable
        elif is_model_state:
            whole = internals.mirror_of(handle)
            name = self._name(variable if whole is None else whole, frame)
            named = Variable(name, bool(variable.trainable), unlisted=_is_bare(variable))
            if type(handle) is internals.EagerTensor:  # and not a function's placeholder
                self._taken.add(named.name)
        key, forget = id(handle), self._by_handle.pop
        store = Store.of(weakref.ref(variable, functools.partial(forget, key)), handle, named)
        self._by_handle[key] = self._latest[variable.name] = store
        return store

    def _first_copy(self, variable: Any, handle: Tensor) -> Store | None:
        """The copies of a mirrored variable are one variable to the user."""
        whole = internals.mirror_of(handle)
        if whole is None:  # while it is being built, only the name shows what it belongs to
            stem, is_copy, _ = str(variable.name).rpartition("/replica_")
            return self._latest.get(f"{stem}:0") if is_copy else None
        first = internals.first_copy(whole)
        return None if first is variable else self._store_of(first)

    def _name(self, variable: Any, frame: FrameType) -> str:
        own = _keras_path(variable) or str(variable.name).removesuffix(":0")
        name = own if "/" in own else name_of(variable, frame) or _path_to(variable, frame, own)
        numbered = (f"{name} ({n})" for n in itertools.count(2))
        return next(n for n in itertools.chain([name], numbered) if n not in self._taken)


def _keras_path(variable: Any) -> str | None:
    """In a subclassed model, TensorFlow's own name for a weight leaves its layer out."""
    layer = getattr(sys.modules.get("keras"), "Layer", None)
    things = users_variables(sys._getframe()) if layer and "/" in variable.name else ()
    for _, thing in things:
        if issubclass(type(thing), layer or ()) and vars(thing).get("built"):
            for weight in thing.weights:
                if internals.variable_behind(weight) is variable:
                    return str(weight.path)
    return None


def _is_bare(variable: Any) -> bool:
    """Keras 3 lists only the variables that it made, which it names after their layers."""
    scope, _, own = str(variable.name).rpartition("/")
    return bool(variable.trainable) and (not scope or own.startswith("Variable"))


def _in_bookkeeping(frame: FrameType) -> bool:
    return any(
        base.__name__ in _BOOKKEEPERS
        for caller in frames_from(frame)
        if caller.f_code.co_varnames[:1] == ("self",)
        for base in type(caller.f_locals.get("self")).__mro__
    )


def _path_to(variable: Any, frame: FrameType, own: str) -> str:
    """`params["w"]` or `model.scale`, for a variable that has no telling name of its own."""
    if own.partition("_")[0].lower() != "variable":
        return own
    level = [(name, thing) for name, thing in users_variables(frame) if name not in ("In", "Out")]
    for _ in range(3):
        level = [(path + step, part) for path, thing in level for step, part in _parts(thing)]
        if found := next((path for path, thing in level if thing is variable), None):
            return found
    return own


def _parts(thing: object) -> list[tuple[str, object]]:
    parts: Iterator[tuple[str, object]]
    if isinstance(thing, list | tuple):
        parts = ((f"[{position}]", part) for position, part in enumerate(thing))
    elif isinstance(thing, dict):
        parts = ((f"[{key!r}]", part) for key, part in thing.items() if isinstance(key, str | int))
    elif type(thing).__module__ == "__main__" or _is_module(thing):
        own = getattr(thing, "__dict__", {})
        parts = ((f".{name}", part) for name, part in own.items() if not name.startswith("_"))
    else:
        return []
    return list(itertools.islice(parts, _MAX_SEARCHED_ITEMS))


def _is_module(thing: object) -> bool:
    return any(base.__name__ in ("Module", "Layer") for base in type(thing).__mro__)


def _awaits_its_first_value(store: Store) -> bool:
    """As one that was made in a `tf.function` does; some releases read it as empty."""
    if not hasattr(store.handle, "numpy"):
        return False
    with muted, internals.detached_eager_mode():
        return not tf.raw_ops.VarIsInitializedOp(resource=store.handle).numpy()
