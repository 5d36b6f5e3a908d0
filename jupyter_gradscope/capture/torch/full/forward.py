"""Records each call that the user's code makes into PyTorch as one op."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ....trace import Failure, Op, Value, vocabulary
from .. import internals
from ..calls import Call, tensors_in
from ..catalogue import Kind, kind_of, snake_case
from ..engine import engine_for
from ..hooks.layer import Hooks
from ..hooks.tracer import Args, Keywords, Proceed, Tracer
from . import assertions, graph
from .draws import Draws
from .kept import HeldTensor
from .values import Values

#: Their results hold the very numbers of their operand, so they need no probe of their own.
_SAME_NUMBERS = {"reshape", "transpose", "detach"}
#: They update running statistics, their second and third operands, without saying so.
_KEEPS_STATISTICS = {"batch_norm", "instance_norm"}


@dataclass(slots=True)
class Started:
    """A call whose operands have been read."""

    op: Op
    kind: Kind
    operands: list[Any]
    edges: list[graph.Edge]
    #: The tensors that it will overwrite.
    targets: list[Tensor]
    first_node: int
    call: Call
    #: Under `--numeric`: where the random generator stood before it.
    draws: Draws | None


class Forward(Tracer):
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._recorder = hooks.recorder
        self._marks = graph.Marks()
        self.values = Values(hooks.recorder, hooks.variables, self._marks)
        #: Whether an op has run that must be diagnosed before it runs, which a replay cannot do.
        self.met_assertion = False

    def call_op(
        self, proceed: Proceed, op: Any, args: Args, kwargs: Keywords, caller: FrameType
    ) -> Any:
        try:
            kind = kind_of(op)
        except TypeError:  # an unhashable callable
            kind = None
        started = None if kind is None else self._start(kind, op, args, kwargs, caller)
        if started and started.op.name in assertions.LARGEST:
            started = self._unless_bound_to_fail(started)
            self._recorder.raise_if_stopped()
        try:
            result = proceed(op, args, kwargs)
        except Exception as error:
            # Checkpointing ends its recomputation early through a private exception.
            if started and "Recomputation" not in type(error).__name__:
                started.op.error = f"{type(error).__name__}: {error}"
                self._recorder.add_op(started.op)
            raise
        return self._finish(started, args, result)

    def call_fused(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Keywords) -> Any:
        name = snake_case(type(module).__name__)
        with internals.unobserved():
            operands = (*args, internals.all_parameters(module))
        kind = Kind(name, name, repeatable=False)
        started = self._start(kind, module, operands, kwargs, sys._getframe())
        return self._finish(started, args, proceed(module, args, kwargs))

    def call_function(
        self, proceed: Proceed, function: type, args: Args, kwargs: Keywords, caller: FrameType
    ) -> Any:
        """It is one op, beside the ops of its body."""
        checkpoint = internals.is_checkpoint(function)
        name = "checkpoint" if checkpoint else function.__name__
        # A checkpoint cannot be differentiated by `autograd.grad`, so it is not repeatable.
        kind = Kind(name, name, repeatable=not checkpoint)
        again = functools.partial(internals.apply_function, function)
        if started := self._start(kind, again, args, kwargs, caller):
            started.op.custom = True
        return self._finish(started, args, proceed(function, args, kwargs))

    def before_model(self) -> None:
        if self._recorder.updating:  # before this call changes any buffer
            self._hooks.guarded(self._recorder.end_segment)
            self._recorder.raise_if_stopped()
            self._hooks.rollback.after_healthy_update()

    def forget(self, tensor: Tensor) -> None:
        self.values.forget(tensor)

    def _start(
        self, kind: Kind, function: Any, args: Args, kwargs: Keywords, caller: FrameType
    ) -> Started | None:
        # Outside the traced steps, writes are still watched: they end hand-written steps.
        if not (self._recorder.tracing or kind.in_place or self._recorder.updating):
            return None
        try:
            with internals.unobserved():
                if kind.name == vocabulary.READ_GRADIENT and (
                    args[0].is_leaf or args[0].retains_grad
                ):
                    self._recorder.before_change("torch", args[0])  # its gradient may be zeroed
                    return None
                return self._read_operands(kind, function, args, kwargs, caller)
        except Exception as fault:
            self._recorder.give_up(fault)
            return None

    def _finish(self, started: Started | None, args: Args, result: Any) -> Any:
        if started is None:
            return result
        recorder, rollback = self._recorder, self._hooks.rollback
        was_updating = recorder.updating
        try:
            with internals.unobserved():
                self._record(started, result)
                if was_updating and not (recorder.updating or recorder.stopped):
                    rollback.after_healthy_update()
                outer = rollback.logging and not started.op.scope
                if outer and isinstance(graph.edge_of(result), tuple):
                    rollback.note_operands(args, started.op.site)
        except Exception as fault:
            recorder.give_up(fault)
        recorder.raise_if_stopped()
        return result

    def _unless_bound_to_fail(self, started: Started) -> Started | None:
        op, recorder = started.op, self._recorder
        with recorder.guard, internals.unobserved():
            self.met_assertion |= assertions.may_assert(started.operands)
            if not (op.inputs and assertions.is_bound_to_fail(op, started.operands[0])):
                return started
            op.error = assertions.ERROR
            recorder.add_op(op)
            recorder.before_losing_device(Failure(op.site, op.error))
        return None

    def _read_operands(
        self, kind: Kind, function: Any, args: Args, kwargs: Keywords, caller: FrameType
    ) -> Started:
        values = self.values
        call = Call(function, returns_first=kind.in_place)
        operands = call.take_apart(kind, args, kwargs)
        targets = self._targets(kind, args, kwargs, operands)
        if targets and kind.name != "identity":
            owners = {id(target): values.owner_of(target) for target in targets}
            targets = list(owners.values())
            operands = [owners.get(id(operand), operand) for operand in operands]
        tensors, inputs = [], []
        for operand in operands:
            if isinstance(operand, Tensor):
                tensors.append(operand)
                inputs.append(values.read(operand))
            else:
                inputs.append(Value.of_number(_plain(operand)))
        position = self._hooks.position
        site = position.site_of(caller)
        for target in targets:
            value = values.read(target)
            values.budget.preserve(value, state=value.variable is not None)
            if kind.name != "identity" and (lasting := values.lasting_behind(target)) is not None:
                self._hooks.rollback.before_write(lasting, site, bool(position.scope))
        name = kind.name
        if name in ("max", "min") and len(tensors) == 2:
            name += "imum"
        op = Op(
            name,
            site,
            engine_for(tensors[0] if tensors else None),
            tuple(inputs),
            scope=position.scope,
            attrs=call.constants(name, kind.spelling) if args or kwargs else {},
            function=call if kind.repeatable else None,
            in_place=kind.in_place,
        )
        edges = list(map(graph.edge_of, operands)) if torch.is_grad_enabled() else []
        is_replayed = self._recorder.numeric and tensors and not isinstance(function, nn.Module)
        draws = Draws(tensors[0].device) if is_replayed else None
        return Started(
            op, kind, operands, edges, targets, internals.next_node_number(), call, draws
        )

    def _targets(
        self, kind: Kind, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Any]
    ) -> list[Tensor]:
        if kind.in_place or kwargs.get("inplace") is True:
            return tensors_in(args[0] if args else operands[:1])
        if kind.name in _KEEPS_STATISTICS:
            running = (*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var"))
            return [tensor for tensor in tensors_in(running) if not tensor.requires_grad]
        return tensors_in(kwargs["out"]) if "out" in kwargs else []

    def _record(self, started: Started, result: Any) -> None:
        op, kind, values = started.op, started.kind, self.values
        if op.name in vocabulary.ESCAPES or op.name == vocabulary.READ_GRADIENT:
            if op.inputs and op.inputs[0].floating:
                self._recorder.add_op(op)
            return
        # `x.float()` of a float tensor is x itself, and `x.data.add_()` returns the alias.
        old = () if op.custom else {*map(id, started.operands), *map(id, started.targets)}
        fresh = [] if kind.in_place else [t for t in tensors_in(result) if id(t) not in old]
        if not (fresh or started.targets):
            return
        outputs = [self._result(op, started, tensor) for tensor in fresh]
        outputs += map(values.written, started.targets)
        if op.name == "rewrap" and not any(isinstance(x, Tensor) for x in started.operands):
            op.name = "full" if op.inputs else "tensor"
        if not torch.is_grad_enabled() and not op.custom:
            for value in outputs:  # a view claims a gradient even here
                value.tracked = value.tracked and value.variable is not None
        if fresh and type(fresh[0]) is not Tensor and _reduces_over_ranks(started.operands, fresh):
            op.name, op.function = "all_reduce", None
        op.produce(tuple(outputs))
        if started.draws and started.draws.were_made():
            op.redraw = functools.partial(started.draws.repeat, started.call)
        if values.budget.strained:
            values.budget.keep_if_spoiled(outputs, zip(op.inputs, started.operands, strict=True))
        if started.edges and any(value.tracked for value in outputs):
            results = [*fresh, *started.targets]
            self._marks.mark_call(op, results, started.edges, started.first_node)
        if op.name == "identity" and kind.in_place:  # `requires_grad_()` is no update
            outputs[0].variable = None
        self._recorder.add_op(op)

    def _result(self, op: Op, started: Started, tensor: Tensor) -> Value:
        values = self.values
        source = op.inputs[0] if op.inputs else None
        if source and op.name in _SAME_NUMBERS and tensor.dtype is started.operands[0].dtype:
            is_view = op.name == "detach" or internals.base_of(tensor) is not tensor
            held = isinstance(source.held, HeldTensor) and source.held.secure
            value = values.add(tensor, same_as=source, shared=is_view and held)
            if op.name == "detach":
                values.note_alias(tensor, started.operands[0])
            return value
        inner = values.last_known(tensor) if op.custom else None
        value = values.add(tensor, shared=inner is not None)
        value.inner = inner
        return value


def _reduces_over_ranks(operands: Sequence[Any], results: Sequence[Tensor]) -> bool:
    """A `DTensor` does so unasked, as when a sharded gradient's norm is used."""
    return any(map(internals.is_partial, operands)) and not any(map(internals.is_partial, results))


def _plain(number: float) -> float:
    """A NumPy scalar as a Python float; an int stays one."""
    return number if isinstance(number, int) else float(number)
