"""Runs a function's instrumented copy in its place, and records what that sends out."""

from __future__ import annotations

import functools
import itertools
import re
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from ....trace import Value
from ...core.recorder import PROBE_BUDGET
from .. import internals
from ..eager.ops import EagerOps
from ..hooks import muted
from ..internals import Tensor
from ..light.deferred_player import Deferring
from ..light.deferred_work import Later, resolved
from ..light.light_steps import LightSteps
from ..light.priors import Priors, SavedPriors
from ..light.reruns import Reruns
from ..record.data import name_of_batch
from ..record.measuring import NUMERIC
from ..record.variables import Store
from ..record.writer import Origin
from ..stage import Stage
from . import purity
from .plan import Route
from .planner import Planner, plan_function, unseen_function
from .player import Arrival, Frame, Replay, finish
from .rewriting import Copy, Rewriter
from .stop_planners import LightPlanner, StoppingPlanner, WatchingPlanner

#: Tensors wait until the call returns, so that diagnosis runs in the user's thread. Beyond this
#: backlog, as in a training loop inside one graph, they are played as they come.
_MAX_WAITING_ELEMENTS = PROBE_BUDGET // 4
_MAX_WAITING_TENSORS = 20_000


class _Run:
    """One call of a copy."""

    def __init__(
        self, stage: Stage, replay: Replay, frame: Frame, copy: Copy, arguments: list[Any]
    ) -> None:
        self.replay, self.frame, self.copy = replay, frame, copy
        self.outputs: list[Any] | None = None
        #: Of a pure function's light copy: what the variables that it writes held before.
        self.priors: Mapping[Store, Tensor] | None = None
        self.fault: Exception | None = None
        #: Whether a stop has ended it early.
        self.aborted = False
        self._stage = stage
        self._playing = replay.play(frame, arguments)
        self._lock = threading.Lock()
        self._elements = self._tensors = 0

    def receive(self, arrivals: list[Arrival]) -> None:
        with self._lock:
            if self.aborted:
                return
            self.replay.arrivals += arrivals
            if self.frame.plan.trains_in_loop:
                self.catch_up()
                self.aborted = self._stage.rollback.halted
                return
            for _, tensors in arrivals:
                self._tensors += len(tensors) + 1
                self._elements += sum(map(internals.element_count, tensors))
            if self._elements > _MAX_WAITING_ELEMENTS or self._tensors > _MAX_WAITING_TENSORS:
                self.catch_up()

    def catch_up(self) -> None:
        self._elements = self._tensors = 0
        if self._stage.recorder.fault:
            self.replay.arrivals.clear()
        elif self.outputs is None and not self.aborted:
            self.outputs = finish(self._playing)


class Functions:
    def __init__(self, stage: Stage, eager: EagerOps) -> None:
        self._stage, self._eager = stage, eager
        self._rewriter = Rewriter(self._receive)
        self._reruns = Reruns(stage)
        self._priors = Priors(self._rewriter)
        self._light_steps = None if stage.watcher else LightSteps(stage)
        self._run: _Run | None = None
        self._may_write: dict[bytes, list[bool]] = {}
        hooks = stage.hooks
        hooks.replace(internals.CALL_FUNCTION, self._call)
        hooks.replace(internals.RUN_FUNCTION, self._run_function)
        hooks.undo.callback(self._rewriter.close)
        hooks.undo.callback(self._priors.close)

    def _receive(self, arrivals: list[Arrival]) -> None:
        run = self._run
        if run is not None:
            with self._stage.aside:
                run.receive(arrivals)
            if run.aborted:
                raise StopIteration  # the one exception that TensorFlow does not log

    def _call(self, original: Callable[..., Any], function: Any, *args: Tensor) -> Any:
        if not internals.executing_eagerly():
            return original(function, *args)
        stage = self._stage
        is_outermost = not (stage.deriving or stage.updating)
        name, light_steps, failed = internals.registered_name(function), None, True
        watcher, may_be_step = stage.watcher, is_outermost and not internals.any_tape_is_open()
        with stage.aside:
            stage.catch_up()
            if may_be_step and stage.library.differentiates(name):
                stage.begin_step()
        if may_be_step:
            stage.raise_if_stopped()
        if may_be_step and self._light_steps:
            with stage.aside:
                if self._light_steps.covers(name):
                    watcher, light_steps = self._light_steps.begin(name), self._light_steps
        arguments = functools.partial(_named_arguments, function, args)
        with stage.watch(watcher), stage.run(arguments, sys._getframe(1)):
            try:
                outputs, failed = self._observe(original, function, args), False
            except tf.errors.OpError:
                if not stage.rollback.halted:
                    raise
                outputs = None
            finally:
                if light_steps:
                    with stage.aside:
                        light_steps.end(name, failed)
        if is_outermost:
            stage.raise_if_stopped()
        return outputs

    def _observe(self, original: Callable[..., Any], function: Any, args: Sequence[Tensor]) -> Any:
        stage = self._stage
        run, taped, operands = None, False, None
        with stage.aside:
            taped = internals.is_taped(args)
            stage.expect_writes(self._written_by(function, args))
            run = self._prepare(function, args, taped)
            if run is None and self._is_worth_an_op(function, args, taped):
                operands = self._values_of(args, range(len(args)), taped)
            is_kept = run and (run.frame.plan.keeps or run.priors is not None)
            if stage.recorder.stopping and not is_kept:
                stage.rollback.keep(stage.changing)
        self._run = run
        try:
            outputs = original(function, *args)
        except BaseException as error:
            with stage.aside:
                if run is not None:
                    self._priors.after_error(run.priors)
                if run is not None and not run.aborted and isinstance(error, Exception):
                    run.catch_up()
                    run.replay.failed(internals.describe_status(error))
                stage.later(_forget_contents, stage.changing, idle=())
            raise
        finally:
            self._run = None
        with stage.aside:
            if run is not None:
                call: Frame | Later | None = self._finish(run, outputs or ())
            else:
                call = self._as_one_op(function, operands, outputs or (), taped)
                stage.later(_forget_contents, stage.changing, idle=())
            stage.offer_call(call if taped else None)
        return outputs

    def _written_by(self, function: Any, args: Sequence[Tensor]) -> set[Store]:
        stores = self._stage.stores
        if (may_write := self._may_write.get(function.name)) is None:
            read_only = internals.read_only_arguments(function.graph)
            may_write = [position not in read_only for position in range(len(args))]
            self._may_write[function.name] = may_write
            for variable in function.graph.variables:
                stores.of(variable)
        return set(filter(None, stores.of_handles(itertools.compress(args, may_write))))

    def _prepare(self, function: Any, args: Sequence[Tensor], taped: bool) -> _Run | None:
        stage = self._stage
        partner = stage.deriving.frame if stage.deriving else None
        if stage.updating or (stage.deriving and partner is None):
            return None
        name = internals.registered_name(function)
        if name not in stage.library.by_function:
            return None
        planner = self._planner_for(name, taped or partner is not None)
        plan = plan_function(stage, name, Route.SINKS, taped, planner=planner)
        if plan is None or not (plan.matters or taped or plan.light):
            return None
        if plan.light:
            plan.function = function
        name_data = functools.partial(_name_data, stage)
        wanted = range(len(args)) if plan.light else plan.wanted if stage.recorder.tracing else ()
        arguments = self._values_of(args, wanted, taped or plan.differentiates, stores=True)
        replay = Deferring(stage, name_data, self._reruns) if stage.watcher else None
        priors, copy = None, None
        if replay and plan.light and purity.is_pure(stage.library, name):
            priors, copy = self._priors.before_call(plan, arguments, stage.changing)
            if stage.recorder.stopping:
                stage.rollback.adopt(priors)
            replay.rerun = self._reruns.of(plan, name_data, args, priors, arguments)
        copy = copy or self._rewriter.copy_of(plan, outermost=True)
        frame = Frame(plan, None, partner)
        run = _Run(stage, replay or Replay(stage, name_data), frame, copy, arguments)
        run.priors = priors
        return run

    def _planner_for(self, name: str, taped: bool) -> type[Planner]:
        stage = self._stage
        if not stage.watcher:
            return StoppingPlanner if stage.recorder.stopping else Planner
        library = stage.library
        can_rerun = purity.is_whole_step(library, name) or not library.differentiates(name)
        return LightPlanner if can_rerun and not taped else WatchingPlanner

    def _values_of(
        self, args: Sequence[Tensor], wanted: Collection[int], in_step: bool, stores: bool = False
    ) -> list[Any]:
        """The values of the arguments, as they are before the call."""
        stage = self._stage
        known = stage.stores.of_handles(args) if stores else [None] * len(args)
        things = [store or Later(arg) for store, arg in zip(known, args, strict=True)]
        owed = [(thing, i in wanted) for i, thing in enumerate(things) if type(thing) is Later]
        stage.later(self._fill, owed, idle=None if in_step else [later.tensor for later, _ in owed])
        return things

    def _fill(self, owed: Sequence[tuple[Later, bool]]) -> None:
        for later, wanted in owed:
            later.thing = (self._stage.value if wanted else self._stage.known)(later.tensor)
            later.tensor = None

    def _run_function(
        self,
        original: Callable[..., Any],
        context: Any,
        name: bytes,
        inputs: list[Tensor],
        count: int,
    ) -> Any:
        run = self._run
        with muted:
            if run is None:
                return original(context, name, inputs, count)
            copy, compiled = run.copy, run.frame.plan.route is Route.RESULTS
            given = [*inputs, *run.priors.arguments] if type(run.priors) is SavedPriors else inputs
            try:
                outputs = original(context, copy.name.encode(), given, count + len(copy.extras))
            except tf.errors.OpError as error:
                if not compiled:
                    internals.reword(error, re.compile(re.escape(self._rewriter.suffix) + r"_\d+_"))
                    raise
                run.fault = error
            if run.fault:
                # XLA fails while compiling, before anything has run. The fault may be ours.
                outputs = original(context, name, inputs, count)
                self._stage.recorder.give_up(run.fault)
                return outputs
        if copy.layout:
            with self._stage.aside:
                extras = (outputs or [])[count:]
                run.replay.arrivals += copy.arrivals(extras, self._rewriter.streamed)
        return (outputs or [])[:count] or None

    def _finish(self, run: _Run, outputs: Sequence[Tensor]) -> Frame:
        stage, replay = self._stage, run.replay
        run.catch_up()
        if run.outputs is None and not (stage.recorder.fault or run.aborted):
            raise RuntimeError(f"not all tensors of {run.frame.plan.name} arrived")
        if isinstance(replay, Deferring) and replay.rerun:
            replay.rerun.put_off_rest(outputs)
        else:
            idle = None if run.frame.in_step else outputs
            stage.later(self._remember, outputs, run.outputs or (), idle=idle)
            if stage.watcher:
                written = stage.changing, stage.rollback.step
                stage.later(
                    stage.watcher.replay_writes, *written, idle=None if idle is None else ()
                )
        if stage.watcher:
            stage.watcher.end_call(wrote=any(store.variable for store in stage.changing))
        return run.frame

    def _remember(self, outputs: Sequence[Tensor], things: Sequence[Any]) -> None:
        stage = self._stage
        for tensor, value in zip(outputs, map(resolved, things), strict=False):
            if isinstance(value, Value):
                stage.remember(tensor, value)

    def _is_worth_an_op(self, function: Any, args: Sequence[Tensor], taped: bool) -> bool:
        stage = self._stage
        if not stage.recorder.tracing or stage.updating or (stage.deriving and not taped):
            return False
        notes = stage.library.by_function.get(name := internals.registered_name(function))
        return notes is None or notes.definitions[name].swappable or bool(stage.deriving)

    def _as_one_op(
        self, function: Any, operands: list[Later] | None, outputs: Sequence[Tensor], taped: bool
    ) -> Later | None:
        stage = self._stage
        if operands is None:
            return None
        own = len(tf.nest.flatten(function.graph.structured_outputs, expand_composites=True))
        outputs = outputs[: own or len(outputs)]
        trains = any(store.variable for store in stage.changing)
        floats = any(tensor.dtype.is_floating or tensor.dtype.is_complex for tensor in outputs)
        name = internals.registered_name(function)
        if not stage.deriving and (trains or floats) and (sentence := unseen_function(stage, name)):
            stage.recorder.add_blind_spot(sentence)
        written, call = Later(), (function.graph.name, self._eager.place(), operands, outputs)
        stage.later(self._record_whole, written, *call, taped, idle=None if taped else outputs)
        return written

    def _record_whole(
        self,
        written: Later,
        name: str,
        place: Origin,
        operands: Sequence[Later],
        outputs: Sequence[Tensor],
        taped: bool,
    ) -> None:
        stage = self._stage
        inputs, results = list(map(resolved, operands)), list(map(stage.meter.measure, outputs))
        if any(inputs) and any(results):
            for tensor, value in zip(outputs, results, strict=True):
                if value is not None:
                    value.tracked = taped and value.floating
                    stage.remember(tensor, value)
            written.thing = stage.writer.op(name, self._eager.origin(place), inputs, results)


def _forget_contents(stores: Collection[Store]) -> None:
    for store in stores:
        store.content = None


def _name_data(stage: Stage, tensor: Tensor, batch: Value) -> str | None:
    return name_of_batch(batch, stage.running[1] if stage.running else sys._getframe())


def _named_arguments(function: Any, args: Sequence[Tensor]) -> dict[str, Tensor]:
    given = zip(
        function.graph.inputs, args[: len(args) - len(function.graph.captures)], strict=False
    )
    return {inner.op.name: tensor for inner, tensor in given if tensor.dtype in NUMERIC}
