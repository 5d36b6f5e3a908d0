"""Records each optimizer step as one update: Keras 3, tf_keras and `compat.v1`."""

from __future__ import annotations

import functools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from ...source import NOWHERE, Site
from ...trace import Change, LightChanges, Update, Value
from ..core.imports import when_imported
from ..core.override import Override
from ..keras import optimizers as keras_optimizers
from . import internals
from .graph.notes import Glance, Mark, Node, Seen
from .internals import OptimizerFamily
from .light.gauges import Reading
from .record.kernels import kernel
from .record.measuring import set_norm
from .record.writer import as_content
from .stage import Stage

_VARIABLE = operator.attrgetter("variable")


@dataclass(eq=False)
class _Step:
    """One call of `apply`. In a graph it is played again every time the graph runs."""

    site: Site
    optimizer: Any
    family: OptimizerFamily
    variables: list[Any]
    gradients: list[Any]
    graph: Any
    #: Whether `gradients` still carry the loss scale.
    scaled: bool
    rate: Any = None
    start: Mark | None = None
    before: list[Value | None] = field(default_factory=list)


class Optimizers:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._step: _Step | None = None
        self._built_at: weakref.WeakKeyDictionary[Any, Site] = weakref.WeakKeyDictionary()
        stage.hooks.replace(internals.REDUCE_REPLICAS, self._reduce)
        undo = stage.hooks.undo
        for family in internals.OPTIMIZER_FAMILIES:
            when_imported(undo, family.module, functools.partial(self._attach, family))
        for where in internals.CLIPPED_STEPS:
            when_imported(undo, where[0], functools.partial(self._attach_clipped, *where))

    def _attach(self, family: OptimizerFamily) -> None:
        hooks = self._stage.hooks
        with self._stage.aside:
            if family.module.startswith("keras.") and not internals.keras_runs_on_tensorflow():
                return
            cls = getattr(sys.modules[family.module], family.cls)
            hooks.replace((cls, family.apply), functools.partial(self._apply, family))
            if not family.skips:
                hooks.replace((cls, "__init__"), self._build)
            if family.scale_loss:
                hooks.replace((cls, family.scale_loss), self._scale_loss)

    def _attach_clipped(self, module: str, cls: str, method: str, pairs: bool) -> None:
        with self._stage.aside:
            target = getattr(sys.modules[module], cls), method
            self._stage.hooks.replace(target, functools.partial(self._clipped, pairs))

    def _build(self, original: Callable[..., Any], optimizer: Any, *args: Any, **named: Any) -> Any:
        original(optimizer, *args, **named)
        with self._stage.aside:
            self._built_at[optimizer] = self._stage.site()

    def _scale_loss(
        self, original: Callable[..., Any], optimizer: Any, loss: Any, *args: Any, **named: Any
    ) -> Any:
        stage = self._stage
        scaled = original(optimizer, loss, *args, **named)
        if scaled is not loss and tf.is_tensor(scaled):
            with stage.aside:
                stage.emit(Mark(lambda seen: stage.writer.scaled(seen.values[0]), [scaled]))
                if watcher := stage.watcher:
                    factor = _factor(functools.partial(original, optimizer), scaled)
                    glance = lambda glance: watcher.scaled(glance.values()[0])  # noqa: E731
                    stage.emit(Mark(lambda _: None, [factor], glance=glance))
        return scaled

    def _apply(
        self,
        family: OptimizerFamily,
        original: Callable[..., Any],
        optimizer: Any,
        *args: Any,
        **named: Any,
    ) -> Any:
        stage = self._stage
        if stage.updating or stage.deriving:
            return original(optimizer, *args, **named)
        if stage.replica:  # all replicas make the same update, and the first one's is recorded
            with stage.update():
                return original(optimizer, *args, **named)
        if family.pairs:  # often a `zip`, which can be read only once
            args = (list(args[0]), *args[1:]) if args else args
            if "grads_and_vars" in named:
                named["grads_and_vars"] = list(named["grads_and_vars"])
        anchors: list[Any] = []
        step = self._begin(family, optimizer, [*args, *named.values()], anchors)
        with stage.update(), Override(self, _step=step):
            result = original(optimizer, *args, **named)
        if step is not None:
            with stage.aside:
                self._end(step, anchors)
        if internals.executing_eagerly():
            stage.raise_if_stopped()
        return result

    def _begin(
        self, family: OptimizerFamily, optimizer: Any, given: Sequence[Any], anchors: list[Any]
    ) -> _Step | None:
        stage = self._stage
        try:
            pairs = _pairs(family.pairs, optimizer, given)
        except (TypeError, ValueError, IndexError):
            return None  # the optimizer will say what is wrong with its arguments
        with stage.aside:
            graph = None if internals.executing_eagerly() else internals.default_graph()
            gradients, variables = [g for g, _ in pairs], [v for _, v in pairs]
            scaled = family.unscales or bool(vars(optimizer).get("loss_scale_factor"))
            step = _Step(stage.site(), optimizer, family, variables, gradients, graph, scaled)
            begin = functools.partial(self._note_before, step)
            step.start = Mark(begin, (), self._handles(variables), anchors=anchors, is_update=True)
            stage.emit(step.start)
            return step
        return None

    def _clipped(
        self, pairs: bool, original: Callable[..., Any], optimizer: Any, *args: Any, **named: Any
    ) -> Any:
        step = None if self._stage.replica else self._step
        graph = None if internals.executing_eagerly() else internals.default_graph()
        if step and step.graph is graph and args and isinstance(args[0], list | tuple):
            with self._stage.aside:
                clipped = {id(v): g for g, v in _pairs(pairs, optimizer, args)}
                step.gradients = [clipped.get(id(variable)) for variable in step.variables]
                step.scaled, step.rate = False, args[2] if len(args) > 2 else None
        return original(optimizer, *args, **named)

    def _reduce(self, original: Callable[..., Any], strategy: Any, *args: Any, **named: Any) -> Any:
        """What an optimizer applies is the sum of the replicas' gradients."""
        totals = original(strategy, *args, **named)
        if (step := self._step) and len(args) > 1:
            with self._stage.aside:
                own = (id(internals.first_copy(gradients)) for gradients, _ in args[1])
                summed = dict(zip(own, map(internals.first_copy, totals), strict=False))
                step.gradients = [summed.get(id(each), each) for each in step.gradients]
        return totals

    def _end(self, step: _Step, anchors: list[Any]) -> None:
        stage = self._stage
        inner = keras_optimizers.inner(step.optimizer)
        states = [keras_optimizers.slots_of(inner, variable) for variable in step.variables]
        slots = [slot for state in states for slot in state.values()]
        settings = keras_optimizers.settings(inner)
        if step.rate is not None:
            settings["lr"] = step.rate
        computed = {name: s for name, s in settings.items() if _is_tensor(s)}
        stored = {name: s for name, s in settings.items() if hasattr(s, "assign")}
        numbers = {name: float(s) for name, s in settings.items() if isinstance(s, int | float)}
        if step.graph is not None:
            steps = stage.library.open(step.graph).steps
            start = next(i for i, s in enumerate(steps) if getattr(s, "anchors", None) is anchors)
            ops = (node.op for node in steps[start:] if isinstance(node, Node))
            anchors += filter(_applies, ops)
        layout = [list(state) for state in states]
        known = step, layout, numbers, [*computed, *stored]
        end = functools.partial(self._record, False, *known)
        glance = functools.partial(self._glance, *known)
        tensors = [*step.gradients, *computed.values()]
        reads = self._handles([*step.variables, *slots, *stored.values()])
        mark = Mark(end, tensors, reads, anchors=anchors, is_update=True, glance=glance)
        mark.since = step.start
        # State that is not finite shows in the weights, or in the norm of the gradient, unless it
        # has a narrower range than that norm. Only the state shows whether gradients accumulate.
        is_narrow = any(tf.as_dtype(slot.dtype).size < 4 for slot in slots)
        if not (is_narrow or getattr(inner, "gradient_accumulation_steps", None)):
            mark.unwatched = range(len(step.variables), len(step.variables) + len(slots))
        stage.emit(mark)

    def _handles(self, variables: Sequence[Any]) -> list[Any]:
        variables = list(map(internals.first_copy, variables))
        for variable in variables:
            if isinstance(variable, tf.Variable):
                self._stage.stores.of(variable)
        return [internals.handle_of(variable) for variable in variables]

    def _note_before(self, step: _Step, seen: Seen) -> None:
        writer = self._stage.writer
        tracing = writer.recorder.tracing
        step.before = [writer.content(s, read) if s and tracing else None for s, read in seen.reads]

    def _glance(
        self,
        step: _Step,
        layout: list[list[str]],
        numbers: dict[str, float],
        measured: list[str],
        glance: Glance,
    ) -> None:
        """An update of which all is finite, and only the weights' norms are taken, is quick."""
        writer, watcher, count = self._stage.writer, self._stage.watcher, len(step.variables)
        stores, gradients = glance.stores[:count], glance.tensors[:count]
        afters, end = glance.contents[:count], count + sum(map(len, layout))
        if not (
            watcher
            and writer.recorder.tracing
            and math.isfinite(sum(glance.numbers))
            and not (step.scaled and writer.scale)
            and not any(glance.contents[count:end])
            and len(glance.moves) == count
            and all((*glance.stores, *afters, *glance.priors, *glance.moves))
            and {Reading}.issuperset(map(type, gradients))
            and all(variables := [*map(_VARIABLE, stores)])
        ):
            return self._record(True, step, layout, numbers, measured, glance.seen())
        for store in filter(None, glance.stores):
            store.content = None
        norms = map(glance.norms, (glance.priors, gradients, afters, glance.moves))
        update = self._update(step, LightChanges(variables, afters, *norms))  # type: ignore[arg-type]
        values = map(glance.value, (*glance.tensors[count:], *glance.contents[end:]))
        update.settings = _settings(numbers, measured, values)
        return watcher.update(update)

    def _update(self, step: _Step, changes: Sequence[Change]) -> Update:
        inner = keras_optimizers.inner(step.optimizer)
        return Update(step.site, changes, type(inner).__name__, self._built_at.get(inner, NOWHERE))

    def _record(
        self,
        light: bool,
        step: _Step,
        layout: list[list[str]],
        numbers: dict[str, float],
        measured: list[str],
        seen: Seen,
    ) -> None:
        writer, count = self._stage.writer, len(step.variables)
        before, step.before = step.before, []
        moves = [*seen.moves, *[None] * (count - len(seen.moves))]
        if light:
            before = [move and move.before for move in moves]
        update = self._update(step, changes := list[Change]())
        for store, _ in seen.reads:
            if store:
                store.content = None
        if not writer.recorder.tracing:
            return writer.update(update)
        rest = (read() for _, read in seen.reads[count:])
        for (store, read), old, gradient, names, move in zip(
            seen.reads, before, seen.values, layout, moves, strict=False
        ):
            state = {name: value for name in names if (value := next(rest))}
            if store is None or store.variable is None:
                continue
            if gradient and step.scaled and writer.scale:
                gradient = writer.meter.transformed(gradient, 1 / writer.scale)
            if gradient:
                set_norm(gradient, None)
            after = as_content(read(), store) or old
            changes.append(Change(store.variable, old, gradient, after, state, move and move.size))
        update.settings = _settings(numbers, measured, [*seen.values[count:], *rest])
        gradients = (change.gradient for change in update.changes)
        update.skipped = step.family.skips and not all(g.finite for g in gradients if g)
        if update.skipped or not _only_accumulated(keras_optimizers.inner(step.optimizer), update):
            watcher = self._stage.watcher
            (watcher.update if light and watcher else writer.update)(update)
        return None


def _settings(
    numbers: dict[str, float], measured: list[str], values: Iterable[Value | None]
) -> dict[str, float]:
    return numbers | {name: v.high for name, v in zip(measured, values, strict=True) if v}


def _pairs(paired: bool, optimizer: Any, given: Sequence[Any]) -> list[tuple[Any, Any]]:
    if paired:
        pairs = [(gradient, variable) for gradient, variable in given[0]]
    else:
        variables = given[1] if len(given) > 1 else None
        if variables is None:
            variables = keras_optimizers.trained_variables(optimizer)
        if not isinstance(variables, list | tuple):
            raise TypeError("reading it would use it up")
        pairs = list(zip(given[0], variables, strict=True))
    if not all(hasattr(variable, "assign") for _, variable in pairs):
        raise TypeError("not variables")
    return pairs


def _factor(scale_loss: Callable[[Any], Any], scaled: Any) -> Any:
    if tf.is_symbolic_tensor(scaled):
        return scaled.op.inputs[-1] if scaled.op.type == "Mul" else None
    with internals.not_taping():
        return scale_loss(tf.ones((), scaled.dtype))


def _applies(op: Any) -> bool:
    """Whether an op is part of the step itself, rather than the initializer of a slot."""
    kind = kernel(op.type)
    return (kind.writes and kind.name != "assign") or bool(internals.callees(op))


def _is_tensor(thing: Any) -> bool:
    return bool(tf.is_tensor(thing)) and not hasattr(thing, "assign")


def _only_accumulated(optimizer: Any, update: Update) -> bool:
    """With `gradient_accumulation_steps`, most calls only add to a sum that the last one clears."""
    if not getattr(optimizer, "gradient_accumulation_steps", None):
        return False
    sums = (change.state.get("accumulated_gradients") for change in update.changes)
    return any(total and total.largest != 0 for total in sums)
