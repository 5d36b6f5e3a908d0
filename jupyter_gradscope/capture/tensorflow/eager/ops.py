"""Records forward ops that run at once."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ....source import NOWHERE
from ....trace import Value
from .. import internals
from ..engine import PLAIN
from ..internals import Tensor
from ..light.deferred_work import Later, resolved
from ..record.kernels import Kernel, kernel
from ..record.measuring import Summary
from ..record.sites import layer_path
from ..record.variables import Store
from ..record.writer import Origin, RecordedOp
from ..stage import Stage, read_untaped

#: Their result is their operand, or its content.
_ALIASES = {"ReadVariableOp", "_EagerConst"}
#: What comes out of these is data, and nothing that goes in holds numbers.
_FEEDERS = {"IteratorGetNext", "IteratorGetNextAsOptional", "OptionalHasValue", "OptionalGetValue"}
_NO_PLACE = Origin(NOWHERE, "", PLAIN)


class EagerOps:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        #: The arguments of the running op as they were passed: numbers, arrays, variables.
        self._passed: Sequence[Any] = ()
        #: Under a watch, what the variable held that the running op writes.
        self._overwritten: Tensor | None = None
        self._layer_paths: dict[str, str] = {}
        hooks = stage.hooks
        hooks.replace(internals.RUN_OP, self._run)
        hooks.replace(internals.RUN_CONVERTED_OP, self._run_converted)
        hooks.replace(internals.MAKE_EAGER_CONSTANT, self._make_constant)
        internals.add_op_callback(self._after_op)
        hooks.undo.callback(internals.remove_op_callback, self._after_op)

    def place(self) -> Origin:
        """Where the running op was called from. In a backward, `origin` knows better."""
        if deriving := self._stage.deriving:
            return Origin(deriving.site, "", PLAIN)
        site = self._stage.locator.of(sys._getframe())
        # The name scope holds more than layers, but it changes whenever they do.
        key = internals.eager_scope()
        if (scope := self._layer_paths.get(key)) is None:
            scope = self._layer_paths[key] = layer_path(sys._getframe()) if key else ""
        return Origin(site, scope, PLAIN)

    def origin(self, place: Origin) -> Origin:
        deriving = self._stage.deriving
        if deriving and isinstance(forward := resolved(deriving.forward), RecordedOp):
            return Origin(forward.op.site, forward.op.scope, PLAIN, forward.op)
        return place

    def _run(self, original: Callable[..., Any], *args: Any) -> Any:
        if args[1] in _FEEDERS:
            return original(*args)
        kind, self._passed = kernel(args[1]), args[3:]
        try:
            return self._execute(original, args, kind, args[3:])
        finally:
            self._passed = ()

    def _run_converted(self, original: Callable[..., Any], *args: Any) -> Any:
        name = args[2]
        kind = kernel(name if isinstance(name, str) else name.decode())
        return self._execute(original, args, kind, args[3])

    def _execute(
        self, original: Callable[..., Any], args: Any, kind: Kernel, passed: Sequence[Any]
    ) -> Any:
        if kind.writes:
            with self._stage.aside:
                self._before_write(passed)
        try:
            return original(*args)
        except Exception as error:
            if internals.is_op_failure(error) and kind.definition is not None:
                with self._stage.aside:
                    self._note_failure(kind, passed, error)
            raise

    def _before_write(self, passed: Sequence[Any]) -> None:
        stage = self._stage
        stores = list(filter(None, map(stage.stores.of_handle, passed)))
        stage.catch_up()
        for store in stores:
            stage.stores.about_to_change(store)
        if stage.recorder.stopping:
            stage.rollback.keep(stores)
        for store in stores[:1] if stage.recorder.tracing and not stage.updating else ():
            if stage.watcher:
                self._overwritten = read_untaped(store)
            else:
                stage.content(store)

    def _note_failure(self, kind: Kernel, passed: Sequence[Any], error: Exception) -> None:
        stage = self._stage
        if not stage.recorder.tracing or stage.updating:
            return
        count = len(kind.definition.input_arg)
        fast = passed is self._passed or len(passed) == len(self._passed)
        flat = _flatten(kind, passed) if fast else passed
        attrs = dict(zip(passed[count::2], passed[count + 1 :: 2], strict=False)) if fast else {}
        message = internals.describe_status(error)
        stage.later(self._record_failure, kind, attrs, self.place(), flat, message, idle=())

    def _record_failure(
        self, kind: Kernel, attrs: Any, place: Origin, passed: Sequence[Any], message: str
    ) -> None:
        inputs = [self._passed_value(thing) for thing in passed]
        if any(inputs):
            self._stage.writer.kernel_op(kind, attrs, self.origin(place), inputs, (), message)

    def _passed_value(self, thing: Any) -> Value | None:
        stage = self._stage
        if isinstance(thing, internals.ResourceVariable):
            return stage.value(thing.handle)
        if type(thing) is internals.EagerTensor:
            return stage.value(thing)
        return stage.value(internals.EagerTensor(thing, ""), thing) if _is_numbers(thing) else None

    def _make_constant(
        self, original: Callable[..., Any], source: Any, *rest: Any, **named: Any
    ) -> Any:
        tensor = original(source, *rest, **named)
        if tensor is not source:
            stage = self._stage
            with stage.aside:
                stage.remember(tensor, None, source)
                if stage.recorder.tracing and not stage.deriving and not stage.updating:
                    self._notice_rewrap(source, tensor)
        return tensor

    def _notice_rewrap(self, source: Any, tensor: Tensor) -> None:
        """`tf.constant([a, b])` and `tf.constant(variable)` copy numbers out of tensors."""
        stage = self._stage
        parts = source if isinstance(source, list | tuple) else [source]
        if parts and isinstance(parts[0], internals.EagerTensor | internals.ResourceVariable):
            stage.later(self._record_rewrap, self.place(), list(parts), tensor, idle=[tensor])

    def _record_rewrap(self, place: Origin, parts: Sequence[Any], tensor: Tensor) -> None:
        stage = self._stage
        inputs = [self._passed_value(part) for part in parts]
        if any(value and value.floating for value in inputs):
            output = stage.meter.measure(tensor)
            stage.remember(tensor, output)
            stage.writer.op("rewrap", place, inputs, [output])

    def _after_op(
        self,
        kind: str | bytes,
        inputs: Sequence[Tensor],
        attrs: Any,
        outputs: Sequence[Tensor] | None,
        op_name: str | None = None,
        graph: Any = None,
    ) -> list[Tensor] | None:
        if graph is not None:
            return list(outputs or ())  # a later callback is given this
        stage = self._stage
        name = kind if isinstance(kind, str) else kind.decode()
        if name not in _FEEDERS and stage.hooks.active:
            with stage.aside:
                self._note(kernel(name), inputs, attrs, outputs or ())
        return None

    def _note(
        self, kind: Kernel, inputs: Sequence[Tensor], attrs: Any, outputs: Sequence[Tensor]
    ) -> None:
        stage = self._stage
        if kind.writes:
            return self._note_write(kind, inputs)
        if not stage.recorder.tracing or stage.updating or not outputs:
            return None
        taped = internals.is_taped(inputs)
        if stage.deriving and not taped:
            return None
        forward = Later() if taped else None
        if forward:
            stage.pairing.add(attrs, forward)
        place = _NO_PLACE if kind.kind in _ALIASES else self.place()
        if forward and stage.watcher and not stage.deriving:
            stage.watcher.losses.note_op(place.site, outputs[0])
        call = kind, self._passed, inputs, attrs, outputs
        return stage.later(self._record, *call, place, forward, idle=None if taped else outputs)

    def _record(
        self,
        kind: Kernel,
        passed: Sequence[Any],
        inputs: Sequence[Tensor],
        attrs: Any,
        outputs: Sequence[Tensor],
        place: Origin,
        forward: Later | None,
    ) -> None:
        """`forward` is there if a tape has recorded the op."""
        stage = self._stage
        values = self._input_values(kind, passed, inputs)
        if len(values) == 1 and (value := values[0]):
            is_read = value.variable and kind.name == "identity"
            if is_read or kind.kind in _ALIASES:
                return stage.remember(outputs[0], value)
        if not any(values):
            return None  # data, such as an iterator's
        results = [stage.meter.measure(tensor) for tensor in outputs]
        for tensor, result in zip(outputs, results, strict=True):
            if result is not None:
                result.tracked = forward is not None and result.floating
                stage.remember(tensor, result)
                if not result.finite:
                    self._hold_operands(inputs, values)
        if any(results) and not kind.makes_literal(values, results):
            named = dict(zip(attrs[::2], attrs[1::2], strict=True)) if attrs else {}
            written = stage.writer.kernel_op(kind, named, self.origin(place), values, results)
            if forward:
                forward.thing = written
        return None

    def _input_values(
        self, kind: Kernel, passed: Sequence[Any], inputs: Sequence[Tensor]
    ) -> list[Value | None]:
        stage = self._stage
        passed = _flatten(kind, passed) if passed else ()
        if len(passed) != len(inputs):
            return [stage.value(tensor) for tensor in inputs]
        for tensor, thing in zip(inputs, passed, strict=True):
            # TensorFlow reads a variable that is passed as an operand without telling anyone.
            if thing is not tensor and isinstance(thing, internals.ResourceVariable):
                stage.remember(tensor, stage.value(thing.handle))
        return [stage.value(tensor, thing) for tensor, thing in zip(inputs, passed, strict=True)]

    def _hold_operands(self, inputs: Sequence[Tensor], values: Sequence[Value | None]) -> None:
        for tensor, value in zip(inputs, values, strict=True):
            if value and isinstance(value.held, Summary) and self._stage.known(tensor) is value:
                self._stage.meter.hold_again(value, tensor, suspect=True)

    def _note_write(self, kind: Kernel, inputs: Sequence[Tensor]) -> None:
        stage = self._stage
        store = stage.stores.of_handle(inputs[0])
        before, self._overwritten = self._overwritten, None
        if stage.recorder.tracing and not stage.updating:
            place = self.place()
            if store is None:
                stage.later(self._record_copy, place, inputs[-1], idle=inputs[-1:])
            elif not stage.watcher:
                self._record_write(kind, self._passed, inputs, place, store)
            elif before is not None and (after := read_untaped(store)) is not None:
                call = kind, self._passed, inputs, place, store
                stage.later(self._replay_write, before, after, *call, idle=[after])
                if store.variable:
                    stage.watcher.wrote(store, place.site, before, after)
        elif store is not None:
            store.content = None
            if not stage.updating:
                stage.writer.count_write(store, self.place())
        for other in filter(None, map(stage.stores.of_handle, inputs[1:])):
            other.content = None

    def _replay_write(self, before: Tensor, after: Tensor, *call: Any) -> None:
        stage, store = self._stage, call[-1]
        assert stage.watcher
        stage.watcher.contents[store] = before
        stage.content(store)
        stage.watcher.contents[store] = after
        self._record_write(*call)

    def _record_write(
        self,
        kind: Kernel,
        passed: Sequence[Any],
        inputs: Sequence[Tensor],
        place: Origin,
        store: Store,
    ) -> None:
        stage = self._stage
        values = [store.content, *self._input_values(kind, passed, inputs)[1:]]
        stage.writer.write(kind, self.origin(place), store, values, stage.read(store))

    def _record_copy(self, place: Origin, tensor: Tensor) -> None:
        """`tf.Variable(tensor)` cuts a gradient."""
        if (first := self._stage.known(tensor)) and first.tracked:
            copy = dataclasses.replace(first, tracked=False, variable=None)
            self._stage.writer.op("rewrap", self.origin(place), [first], [copy])


def _flatten(kind: Kernel, passed: Sequence[Any]) -> Sequence[Any]:
    """The inputs among the arguments of the fast path, one for each tensor."""
    if not any(kind.list_inputs):
        return passed[: len(kind.list_inputs)]
    groups = zip(passed, kind.list_inputs, strict=False)
    return [item for thing, many in groups for item in (thing if many else [thing])]


def _is_numbers(thing: Any) -> bool:
    return isinstance(thing, int | float) or getattr(getattr(thing, "dtype", 0), "kind", "") == "f"
