"""Follows gradient calls: tapes, `tf.gradients`, and each op's backward within them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ...source import Site
from ...trace import Gradient, LightGradients, Value
from ..core.protocols import Part
from . import internals
from .eager.custom import callable_again
from .eager.ops import EagerOps
from .eager.unseen import UnseenOps
from .graph.notes import Backward, Custom, Glance, Mark, Node, Seen
from .hooks import muted
from .internals import Operation, Tensor
from .light.deferred_work import Later, resolved
from .light.gauges import Reading
from .record import batch
from .record.writer import Origin, RecordedOp
from .stage import Deriving, Stage, any_taped

_INNER_GRADIENTS = {
    "forwardprop": "Forward-mode derivatives (`ForwardAccumulator`) were not traced.",
    "custom_gradient": "The backward of a `recompute_grad` function was seen as one op.",
}
OTHER_THREAD = "TensorFlow computed gradients in another thread; that work was not traced."
#: These hand a gradient on unchanged, between two tensors that share one value.
_ALIASES = {"ReadVariableOp", "captured_value", "_EagerConst"}


class Gradients:
    def __init__(self, stage: Stage, eager: EagerOps) -> None:
        self._stage = stage
        self._eager = eager
        self._unseen = UnseenOps(stage)
        hooks = stage.hooks
        self._follows_rules = stage.recorder.coverage.has("tensorflow", Part.CUSTOM_RULES)
        hooks.replace(internals.TAPE_GRADIENT, self._tape_gradient, self._in_other_thread)
        hooks.replace(internals.GRAPH_GRADIENT, self._graph_gradient)
        hooks.replace(internals.GRAPH_GRADIENT_RULE, self._graph_rule)
        hooks.replace(internals.TAPE_OP, self._tape_op)
        hooks.replace(internals.TAPE_FUNCTION, self._tape_function)
        hooks.replace(internals.TAPE_OPEN, self._open_tape)
        hooks.replace(internals.TAPE_CLOSE, self._close_tape)
        hooks.replace((tf.GradientTape, "watch"), self._watch)
        rule = internals.taped_gradient_rule
        internals.set_taped_gradient_rule(hooks.wrap(rule, self._taped_rule))
        hooks.undo.callback(internals.set_taped_gradient_rule, rule)

    def _in_other_thread(self) -> None:
        if internals.taker_of_gradient(sys._getframe()) is None:
            self._stage.recorder.miss_gradients(OTHER_THREAD)

    def _open_tape(self, original: Callable[..., Any], tape: Any) -> None:
        stage = self._stage
        inner = stage.deriving or stage.updating
        if not internals.executing_eagerly():
            original(tape)
            with stage.aside:
                notes = stage.library.open(internals.default_graph())
                if stage.recorder.stopping and not (notes.open_tapes or inner or stage.replica):
                    self._mark_beginning()
                notes.open_tapes += 1
            return
        if not (inner or internals.any_tape_is_open()):
            with stage.aside:
                stage.begin_step()
            stage.raise_if_stopped()
        original(tape)
        if stage.watcher:
            with stage.aside:
                stage.watcher.deferred.open_tape(tape)

    def _mark_beginning(self) -> None:
        stage = self._stage
        named = batch.keras_batch(sys._getframe())
        label = functools.partial(stage.label_batch, list(named))
        stage.emit(Mark(label, list(named.values()), opens_tape=True))

    def _close_tape(self, original: Callable[..., Any], tape: Any) -> None:
        original(tape)
        if not internals.executing_eagerly():
            with self._stage.aside:
                self._stage.library.open(internals.default_graph()).open_tapes -= 1

    def _watch(self, original: Callable[..., Any], tape: Any, tensor: Any) -> None:
        original(tape, tensor)
        with self._stage.aside:
            if not self._stage.deriving:
                self._stage.emit(Mark(_set_tracked, _flat_tensors(tensor)))

    def _tape_gradient(
        self, original: Callable[..., Any], tape: Any, roots: Any, sources: Any, **options: Any
    ) -> Any:
        run = functools.partial(original, tape, roots, sources, **options)
        caller = internals.taker_of_gradient(sys._getframe())
        if caller is None and not self._stage.deriving:
            if watcher := self._stage.watcher:
                watcher.deferred.close_tape(tape)
            return self._pass(run, roots, sources)
        if caller in _INNER_GRADIENTS:
            self._stage.recorder.add_blind_spot(_INNER_GRADIENTS[caller])
        with muted:  # it is part of one op's backward
            return run()

    def _graph_gradient(
        self, original: Callable[..., Any], ys: Any, xs: Any, *args: Any, **options: Any
    ) -> Any:
        stage = self._stage
        run = functools.partial(original, ys, xs, *args, **options)
        if "src_graph" in options or stage.deriving or internals.executing_eagerly():
            # The backward of a function, loop or branch is being built.
            with stage.derive(Deriving(None, stage.site())):
                return run()
        roots, sources = [], []
        with stage.aside:
            roots, sources = _flat_tensors(ys), _flat_tensors(xs)
            # Nobody watched the sources, so they count as tracked from where they were made.
            notes = stage.library.open(internals.default_graph())
            for source in sources:
                node = notes.nodes.get(source.op) if tf.is_symbolic_tensor(source) else None
                place = notes.steps.index(node) + 1 if node else 0
                notes.steps.insert(place, Mark(_set_tracked, [source]))
        return self._pass(run, roots, sources)

    def _pass(self, run: Callable[[], Any], roots: Sequence[Tensor], sources: Sequence[Any]) -> Any:
        stage, writer = self._stage, self._stage.writer
        anchors: list[Any] = []
        site = stage.site()
        with stage.aside:
            if stage.watcher and internals.executing_eagerly():
                stage.watcher.losses.note_call(site, roots)
            stage.emit(Mark(lambda _: writer.begin_pass(site), anchors=anchors))
        with stage.derive(Deriving(None, site)):
            gradients = run()
        with stage.aside:
            found = [gradient for gradient in gradients if gradient is not None]
            anchors += found or roots
            final = not any_taped(found) or not _has_own_tape(stage)
            layout = len(roots), [gradient is None for gradient in gradients], final
            end_mark = Mark(
                functools.partial(self._end_pass, *layout),
                [*roots, *sources, *gradients],
                gradients=found,
                anchors=anchors,
                roots=roots,
                is_pass=True,
                glance=functools.partial(self._glance_at_pass, site, *layout),
            )
            stage.emit(end_mark)
            if len(found) < len(gradients) and not internals.executing_eagerly():
                stage.library.note_barren(internals.default_graph())
            stage.pairing.sweep()
        if internals.executing_eagerly():
            stage.raise_if_stopped()
        return gradients

    def _end_pass(self, count: int, missing: list[bool], final: bool, seen: Seen) -> None:
        targets, values = seen.values[count:][: len(missing)], seen.values[count + len(missing) :]
        if call := self._stage.writer.call:
            self._unseen.write(call.site, seen.values[:count], targets, values)
        pairs = _gradients_in(seen.values[count:], missing)
        self._stage.writer.end_pass(seen.values[:count], pairs, final and not seen.recording)

    def _glance_at_pass(
        self, site: Site, count: int, missing: list[bool], final: bool, glance: Glance
    ) -> None:
        assert self._stage.watcher
        roots = [*map(glance.value, glance.tensors[:count])]
        gradients = _light_gradients(glance, count, missing)
        self._stage.watcher.end_pass(site, roots, gradients, final and not glance.recording)

    def _tape_op(
        self, original: Callable[..., Any], kind: str, inputs: Any, attrs: Any, outputs: Any
    ) -> None:
        original(kind, inputs, attrs, outputs)
        if outputs and attrs and not internals.executing_eagerly():
            with self._stage.aside:
                if node := self._stage.library.node(outputs[0].op):
                    self._stage.pairing.add(attrs, node)

    def _taped_rule(self, original: Callable[..., Any], *args: Any) -> Any:
        kind, attrs, _, inputs, outputs, incoming = args[:6]
        if kind in _ALIASES or self._stage.deriving is None:
            return original(*args)
        forward = self._stage.pairing.find(attrs)
        outgoing = self._backward(forward, None, functools.partial(original, *args), incoming)
        unseen = forward is None and kind != "Identity" and self._stage.recorder.tracing
        if unseen and internals.executing_eagerly():
            with self._stage.aside:
                groups = inputs, outputs, incoming, _listed(outgoing)
                self._stage.later(self._unseen.add, kind, attrs, *groups)
        return outgoing

    def _graph_rule(self, original: Callable[..., Any], op: Operation) -> Any:
        rule = original(op)
        node = None
        with self._stage.aside:
            node = self._stage.library.node(op)
        if rule is None or node is None or op.type in _ALIASES:
            return rule

        def follow(rule: Callable[..., Any], op: Operation, *incoming: Any) -> Any:
            return self._backward(node, None, functools.partial(rule, op, *incoming), incoming)

        return self._stage.hooks.wrap(rule, follow)

    def _tape_function(
        self,
        original: Callable[..., Any],
        name: str,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        backward_function: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """A tape is told of a function call or a `custom_gradient`, with its own backward."""
        stage, rule = self._stage, backward_function
        if name not in _ALIASES:
            with stage.aside:
                forward, frame = self._forward_of_function(name, outputs, inputs)

                def follow(rule: Callable[..., Any], *incoming: Any) -> Any:
                    run = functools.partial(rule, *incoming)
                    return self._backward(forward, frame, run, incoming)

                rule = stage.hooks.wrap(rule, follow)
        original(name, outputs, inputs, rule, *args, **kwargs)

    def _forward_of_function(
        self, name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> tuple[Node | Later | None, Any]:
        stage = self._stage
        custom = internals.custom_gradient_call(sys._getframe()) if self._follows_rules else None
        if not internals.executing_eagerly():
            symbolic = outputs and tf.is_symbolic_tensor(outputs[0])
            node = stage.library.node(outputs[0].op) if symbolic else None
            if node and custom:
                node.custom = Custom(custom.name, custom.results, callable_again(custom))
            return node, None
        if custom is None:
            call = stage.take_call()
            return (call, None) if isinstance(call, Later) else (None, call)
        taped = internals.is_taped(inputs)
        if not stage.recorder.tracing or stage.updating or (stage.deriving and not taped):
            return None, None
        forward, place = Later(), self._eager.place()
        call = custom, inputs, outputs, place, taped
        stage.later(self._record_custom, forward, *call, idle=None if taped else outputs)
        return forward, None

    def _record_custom(
        self,
        forward: Later,
        custom: internals.CustomCall,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        place: Origin,
        taped: bool,
    ) -> None:
        stage = self._stage
        inner = [stage.value(tensor) for tensor in custom.returned]
        operands = [stage.value(tensor) for tensor in inputs]
        written = forward.thing = stage.writer.custom_op(
            custom.name, self._eager.origin(place), operands, inner, taped, callable_again(custom)
        )
        for position, value in zip(written.outputs, written.op.outputs, strict=True):
            stage.remember(outputs[position], value)

    def _backward(
        self,
        forward: Node | Later | None,
        frame: Any,
        run: Callable[[], Any],
        incoming: Sequence[Any],
    ) -> Any:
        stage = self._stage
        outer = stage.deriving
        if outer is None:
            return run()
        with stage.derive(Deriving(forward, outer.site, frame)):
            outgoing = run()
        if forward is None:
            return outgoing
        with stage.aside:
            if isinstance(forward, Node):
                forward.differentiated = True
            if not internals.executing_eagerly():
                step = Backward(forward, list(incoming), _listed(outgoing))
                stage.library.open(internals.default_graph()).steps.append(step)
            elif stage.recorder.tracing:
                stage.later(self._record_backward, forward, list(incoming), _listed(outgoing))
        return outgoing

    def _record_backward(
        self, forward: Node | Later, incoming: Sequence[Any], outgoing: Sequence[Any]
    ) -> None:
        stage = self._stage
        if isinstance(written := resolved(forward), RecordedOp):
            received, sent = (list(map(stage.value, side)) for side in (incoming, outgoing))
            stage.writer.backward(written, received, sent)


def _gradients_in(
    values: Sequence[Value | None], missing: Sequence[bool]
) -> list[tuple[Value | None, Value | None]]:
    """`values` are the targets and then their gradients."""
    triples = zip(values, values[len(missing) :], missing, strict=False)
    # A graph does not compute a gradient that nothing uses.
    return [(target, value) for target, value, is_none in triples if is_none or value]


def _light_gradients(glance: Glance, start: int, missing: Sequence[bool]) -> Sequence[Gradient]:
    middle = start + len(missing)
    targets, readings = glance.tensors[start:middle], glance.tensors[middle:]
    if all(targets) and {Reading}.issuperset(map(type, readings)):
        values: list[Any] = [*map(glance.value, targets)]
        return LightGradients(values, [v.variable for v in values], glance.norms(readings))
    pairs = _gradients_in(glance.values()[start:], missing)
    for target, value in pairs:
        if target and value:  # a sparse gradient was measured by its rows
            value.shape = target.shape
    return [Gradient(target, value) for target, value in pairs if target]


def _set_tracked(seen: Seen) -> None:
    for value in seen.values:
        if value and value.floating:
            value.tracked, value.literal = True, False


def _has_own_tape(stage: Stage) -> bool:
    """A tape around a function's tracing says nothing about the function's later calls."""
    if internals.executing_eagerly():
        return True
    return stage.library.open(internals.default_graph()).open_tapes > 0


def _flat_tensors(structure: Any) -> list[Tensor]:
    """Tensors, with handles in the place of variables."""
    return [
        internals.handle_of(item) if hasattr(item, "assign") else item
        for item in tf.nest.flatten(structure)
        if tf.is_tensor(item) or hasattr(item, "assign")
    ]


def _listed(gradients: Any) -> list[Any]:
    return list(gradients) if isinstance(gradients, list | tuple) else [gradients]
