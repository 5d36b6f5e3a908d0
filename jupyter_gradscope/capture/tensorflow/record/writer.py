"""Writes ops, gradient calls and updates to the recorder, for eager code and graphs alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ....source import Site
from ....trace import BackwardOp, Change, Gradient, Op, Pass, Update, Value
from ...core.override import Override
from ...core.recorder import Recorder
from ..engine import Engine
from ..rollback import Rollback
from .kernels import Kernel
from .measuring import Meter, set_norm
from .variables import Store

Values = Sequence[Value | None]

#: How many ops may lie between a scaled loss and what is differentiated.
_MAX_OPS_AFTER_SCALING = 4
#: A step may scale several losses before it differentiates the first.
_SCALED_LOSSES_KEPT = 3


class Origin(NamedTuple):
    site: Site
    scope: str
    engine: Engine
    derived_from: Op | None = None


class RecordedOp(NamedTuple):
    """An op, with the positions that its inputs and outputs have among TensorFlow's."""

    op: Op
    inputs: Sequence[int]
    outputs: Sequence[int]


class Writer:
    def __init__(self, recorder: Recorder, rollback: Rollback) -> None:
        self.recorder, self.rollback = recorder, rollback
        self.meter = Meter(recorder)
        #: The gradient call that is running.
        self.call: Pass | None = None
        #: The loss scale of the latest gradient call.
        self.scale: float | None = None
        #: The replica whose ops these are, and the gradient calls that the others have paused in.
        self.replica: int | None = None
        self._paused: dict[int | None, Pass | None] = {}
        self._scaled: dict[Value, float] = {}
        self.gradient_pending = False
        #: The latest segment that TensorFlow had a part in.
        self.segment_number: int | None = None
        #: While a watch replays a step, its gradient calls and updates have been counted already.
        #: The latest of each kind is kept here instead.
        self.withholding = False
        self.withheld_passes: list[Pass] = []
        self.withheld_update: Update | None = None
        self.withheld_writes: Update | None = None
        self._add_op: Callable[[Op], None] = recorder.add_op

    def withhold(self) -> Override:
        return Override(self, withholding=True)

    def divert(self, ops: list[Op]) -> Override:
        """The ops of a step that has been examined go elsewhere than to the recorder."""
        return Override(self, _add_op=ops.append)

    def abandon_step(self) -> None:
        self.call, self.gradient_pending = None, False

    def switch_to(self, replica: int | None) -> None:
        self._paused[self.replica] = self.call
        self.replica, self.call = replica, self._paused.pop(replica, None)

    def kernel_op(
        self,
        kernel: Kernel,
        attrs: Mapping[str, Any],
        origin: Origin,
        inputs: Values,
        outputs: Values,
        error: str | None = None,
    ) -> RecordedOp:
        operands = [i for i in kernel.operands(len(inputs)) if inputs[i] is not None]
        return self.op(
            kernel.name_for(attrs, inputs),
            origin,
            inputs,
            outputs,
            operands,
            attrs=kernel.describe(attrs, inputs),
            function=kernel.bind(attrs, inputs, operands),
            error=error,
        )

    def op(
        self,
        name: str,
        origin: Origin,
        inputs: Values,
        outputs: Values,
        operands: Sequence[int] | None = None,
        **details: Any,
    ) -> RecordedOp:
        if operands is None:
            operands = [i for i, value in enumerate(inputs) if value is not None]
        results = [i for i, value in enumerate(outputs) if value is not None]
        given: tuple[Any, ...] = tuple([inputs[i] for i in operands])
        made: tuple[Any, ...] = tuple([outputs[i] for i in results])
        site, scope, engine, derived_from = origin
        op = Op(name, site, engine, given, scope=scope, derived_from=derived_from, **details)
        op.replica = self.replica
        self._add_op(op.produce(made))
        self.segment_number = self.recorder.segment_number
        return RecordedOp(op, operands, results)

    def custom_op(
        self,
        name: str,
        origin: Origin,
        inputs: Values,
        inner: Values,
        tracked: bool,
        function: Callable[..., Any] | None,
    ) -> RecordedOp:
        """An op with a hand-written gradient, whose body returned `inner`."""
        outputs = [
            value and Value(value.shape, value.dtype, value.low, value.high, inner=value)
            for value in inner
        ]
        for value in outputs:
            if value and value.inner:
                value.held, value.tracked = value.inner.held, tracked and value.floating
        # In a graph, the results come first among the inputs and are blanked out.
        whole = inputs.count(None) in (0, len(inner))
        return self.op(
            name, origin, inputs, outputs, custom=True, function=function if whole else None
        )

    def content(self, store: Store, read: Callable[[], Value | None]) -> Value | None:
        """What a variable holds: one value for all reads up to the next write."""
        content, variable = store.content, store.variable
        if variable and store.written_in is not None:
            stale = variable.trainable or store.written_in != self.recorder.segment_number
            content = None if stale else content
        if content is not None and content.held is None:
            again = read()
            content.held = again.held if again else None
        elif content is None and (content := read()) is not None:
            content.variable = variable
            content.tracked = bool(variable and variable.trainable)
            store.content, store.written_in = content, None
        return content

    def write(
        self, kernel: Kernel, origin: Origin, store: Store, inputs: Values, after: Value | None
    ) -> None:
        """A write by the user or a layer. The first input is the old content."""
        store.content = None
        if after is not None:
            after = Value(after.shape, after.dtype, after.low, after.high, held=after.held)
            variable = store.variable
            withheld = variable if self.withholding and variable and variable.trainable else None
            # The recorder knows a hand-written update by the variable that it writes.
            after.variable = None if withheld else variable
            function = _ASSIGNMENTS.get(kernel.name) if None not in inputs else None
            self.op(kernel.name, origin, inputs, [after], function=function)
            after.variable = variable
            if withheld:
                update = self.withheld_writes = self.withheld_writes or Update(origin.site)
                update.extend([Change(withheld, inputs[0], None, after)])
            elif variable and not after.finite and inputs[0] and inputs[0].finite:
                self.rollback.suspect = True
            store.content, store.written_in = after, self.recorder.segment_number

    def count_write(self, store: Store, origin: Origin) -> None:
        """Outside the traced steps, a hand-written update must still end its step."""
        store.content = None
        if store.variable and store.variable.trainable and self.gradient_pending:
            self.gradient_pending = False
            self.recorder.add_update(Update(origin.site))

    def backward(
        self, forward: RecordedOp, incoming: Values, outgoing: Values, vectorized: bool = False
    ) -> None:
        op = forward.op
        if self.call is None or not any(value.tracked for value in op.outputs):
            return
        sent = [
            outgoing[i] if i < len(outgoing) and value.tracked else None
            for i, value in zip(forward.inputs, op.inputs, strict=False)
        ]
        received = [incoming[i] if i < len(incoming) else None for i in forward.outputs]
        if vectorized:
            received = list(map(self._summed, received, op.outputs))
            sent = list(map(self._summed, sent, op.inputs))
        self.call.ops.append(BackwardOp(op, received, sent))

    def _summed(self, gradient: Value | None, value: Value) -> Value | None:
        """The rows of a Jacobian add up to the gradient of the sum."""
        extra = len(gradient.shape) - len(value.shape) if gradient else 0
        if gradient is None or extra <= 0:
            return gradient
        summed = self.meter.transformed(gradient, summed_axes=extra)
        set_norm(summed, None)
        return summed

    def scaled(self, loss: Value | None) -> None:
        """Note that a loss scaler made `loss`, by multiplying with its last operand."""
        if loss and loss.producer and loss.producer.name == "mul":
            self._scaled = dict(list(self._scaled.items())[-_SCALED_LOSSES_KEPT:])
            self._scaled[loss] = loss.producer.inputs[-1].high

    def begin_pass(self, site: Site) -> None:
        self.call = Pass(site, replica=self.replica)

    def end_pass(
        self, roots: Values, gradients: Sequence[tuple[Value | None, Value | None]], final: bool
    ) -> None:
        call, self.call = self.call, None
        if call is None:
            return
        call.roots = [root for root in roots if root]
        call.gradients = [
            Gradient(target, self._summed(value, target)) for target, value in gradients if target
        ]
        call.scale = self._scale_of(call.roots)
        call.final = final
        if self.withholding:
            self.withheld_passes.append(call)
        else:
            self.add_pass(call)

    def update(self, update: Update) -> None:
        if self.withholding:
            self.withheld_update = update
        else:
            self.add_update(update)

    def add_pass(self, call: Pass) -> None:
        self.gradient_pending, self.segment_number = True, self.recorder.segment_number
        self.scale = call.scale
        self.recorder.add_pass(call)
        self.rollback.suspect = False

    def add_update(self, update: Update) -> None:
        self.gradient_pending, self.segment_number = False, self.recorder.segment_number
        self.recorder.add_update(update)

    def _scale_of(self, level: Sequence[Value]) -> float | None:
        for _ in range(_MAX_OPS_AFTER_SCALING if self._scaled else 0):
            for value in level:
                if value in self._scaled:
                    return self._scaled[value]
            level = [v for value in level if value.producer for v in value.producer.inputs]
        return None


def as_content(value: Value | None, store: Store) -> Value | None:
    if value is None:
        return None
    content = Value(value.shape, value.dtype, value.low, value.high, variable=store.variable)
    content.norm, content.held = value.norm, value.held
    return content


_ASSIGNMENTS: dict[str, Callable[[Any, Any], Any]] = {
    "assign": lambda old, new: new,
    "assign_add": lambda old, step: old + step,
    "assign_sub": lambda old, step: old - step,
}
