"""Collects the new content of each variable, whether one call or many compute it, into updates."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from ....trace import Array, Change, LightChanges, Pass, Update, Value, Variable, intended, probe
from ....trace.parameter_history import MAX_COMPARED
from ...core.protocols import Lost
from ...core.recorder import Recorder
from .. import values
from ..internals import Tensor
from ..program import light
from ..program.frames import Locator
from ..replay.call_log import Call, CallLog, Review
from .lineage import Descent, Kinship, Lineage, Write, content_of
from .optimizers import Optimizer

#: As many as Adam has.
_MOMENTS = 2
#: Gives the optimizer whose update a call has ended; None for a hand-written one.
Identify = Callable[[Call], Optimizer | None]


class _Derived(NamedTuple):
    """A variable as the latest gradient call saw it."""

    #: None where it was computed inside the call.
    array: Tensor
    value: Value | None
    gradient: Value | None


class _Written(NamedTuple):
    call: Call
    descent: Descent
    write: Write
    after: Tensor
    state: dict[str, Tensor]


class Updates:
    def __init__(
        self,
        recorder: Recorder,
        locator: Locator,
        call_log: CallLog,
        lineage: Lineage,
        identify: Identify,
    ) -> None:
        self._recorder = recorder
        self._locator = locator
        self._call_log = call_log
        self._lineage = lineage
        self._identify = identify
        #: The variables that have got a gradient since their last update.
        self._derived: dict[Variable, _Derived] = {}
        self._written: dict[Variable, _Written] = {}
        #: The norm that the last update left in each variable, with that array's note.
        self._norms: dict[Variable, tuple[object, float]] = {}
        #: What calls before the one that takes the step have made of the optimizer's state.
        self._moments = defaultdict[Variable, deque[Tensor]](lambda: deque(maxlen=_MOMENTS))
        self._in_full = False

    def after_gradient(
        self, variables: Sequence[Variable], arrays: Sequence[Tensor], call: Pass
    ) -> None:
        found = {target.variable: (target, gradient) for target, gradient in call.gradients}
        for variable, array in zip(variables, arrays, strict=True):
            if variable.trainable:
                self._derived[variable] = _Derived(array, *found.get(variable, (None, None)))
        self._in_full = not call.light

    def before_step(self, descent: Descent, results: Sequence[Tensor]) -> None:
        for position, variable in descent.moments.items():
            if variable in self._derived:
                self._moments[variable].append(results[position])

    def after_call(self, call: Call, descent: Descent, results: Sequence[Tensor]) -> None:
        for variable, write in descent.writes.items():
            earlier = self._written.get(variable)
            if variable in self._derived and not (earlier and _is_step(earlier)):
                state = {}
                for n, moment in enumerate(self._moments.get(variable, ()), 1):
                    state[f"moment {n}"] = moment
                for position in write.state:
                    state[_name(call, position)] = results[position]
                self._written[variable] = _Written(
                    call, descent, write, results[write.after], state
                )
        if self._written and (call.program.markers or self._is_complete()):
            self.flush()

    def _is_complete(self) -> bool:
        models = {self._lineage.model_of(variable) for variable in self._written}
        awaited = (v for model in models for v in model.variables if v in self._derived)
        return all(v in self._written and _is_step(self._written[v]) for v in awaited)

    def before_gradient(self, targets: Sequence[Tensor]) -> None:
        """What was only moved is the next content if the next gradient is taken for it."""
        if self._written:
            notes = filter(None, map(self._call_log.note_of, targets))
            moved = {note.mark.variable for note in notes if note.mark.graded}
            if moved.isdisjoint(self._written) and not any(map(_is_step, self._written.values())):
                self._written.clear()
            self.flush()

    def flush(self) -> None:
        written, self._written = self._written, {}
        if not written:
            return
        derived = {variable: self._derived.pop(variable) for variable in written}
        notes = {variable: self._call_log.note(each.after) for variable, each in written.items()}
        first = next(iter(written.values()))
        frames = first.write.equation.frames if first.write.equation else ()
        update = Update(self._locator.site(frames, first.call.caller), pending=True)
        if self._recorder.tracing:
            measure = self._full_changes if self._in_full else self._light_changes
            update.changes = measure(written, derived)
            if optimizer := self._identify(first.call):
                optimizer.sign(update)
            if type(update.changes) is not LightChanges:
                self._explain(update, written)
            if self._in_full and intended.is_due(self._recorder.trace.now):
                self._find_intended(update, written)
        for variable, note in notes.items():
            note.mark = content_of(variable)
            self._moments.pop(variable, None)
        self._recorder.add_update(update)

    def _full_changes(
        self, written: dict[Variable, _Written], derived: dict[Variable, _Derived]
    ) -> list[Change]:
        def measure(array: Tensor) -> Value:
            return values.measure(self._recorder, array, norm=True, own=False)

        changes = []
        for variable, each in written.items():
            _, before, gradient = derived[variable]
            state = {name: measure(array) for name, array in each.state.items()}
            changes.append(Change(variable, before, gradient, measure(each.after), state))
        return changes

    def _light_changes(
        self, written: dict[Variable, _Written], derived: dict[Variable, _Derived]
    ) -> Sequence[Change]:
        olds = {v: d.array for v, d in derived.items() if _is_like(d.array, written[v].after)}
        note_of = self._call_log.note_of
        unknown = [v for v, old in olds.items() if self._norms.get(v, (0,))[0] is not note_of(old)]
        arrays, positions = [olds[variable] for variable in unknown], {}
        for variable, each in written.items():
            positions[variable] = len(arrays)
            arrays += each.after, *each.state.values()
        found = light.norms_and_distances(arrays, [*olds.values()], [positions[v] for v in olds])
        norms, sizes = map(iter, found)
        self._norms.update((variable, (None, next(norms))) for variable in unknown)
        targets = [target for variable in olds if (target := derived[variable].value)]
        if len(targets) == len(written) and math.isfinite(sum(map(sum, found))):
            before = [self._norms[variable][1] for variable in written]
            applied = [g.norm if (g := derived[v].gradient) else None for v in written]
            after, states = [], []
            for variable, each in written.items():
                after.append(next(norms))
                states.append({k: values.of_norm(x, next(norms)) for k, x in each.state.items()})
                self._norms[variable] = note_of(each.after), after[-1]
            return LightChanges([*written], targets, before, applied, after, found[1], (), states)

        def measure(array: Tensor) -> Value:
            value = values.of_norm(array, next(norms))
            # The norm of finite numbers may overflow.
            return value if value.finite else values.measure(self._recorder, array, norm=True)

        changes = []
        for variable, each in written.items():
            new = measure(each.after)
            state = {name: measure(array) for name, array in each.state.items()}
            change = Change(variable, None, derived[variable].gradient, new, state)
            if variable in olds:
                change.before = Value.of_norm(new.shape, new.dtype, self._norms[variable][1])
                change.size = next(sizes)
            self._norms[variable] = note_of(each.after), new.norm or 0.0
            changes.append(change)
        return changes

    def _explain(self, update: Update, written: dict[Variable, _Written]) -> None:
        """Where a hand-written update has spoiled the weights, replay it to find the op."""
        spoiled = [change for change in update.changes if change.after and not change.after.finite]
        if not spoiled or (model := self._lineage.model_of(spoiled[0].variable)).spoiled:
            return
        model.spoiled = True
        if update.optimizer or not all(c.gradient.finite for c in update.changes if c.gradient):
            return
        change, each = spoiled[0], written[spoiled[0].variable]
        review = Review(self._recorder, self._locator, self._call_log)
        try:
            (cell,) = review.replay(each.call).cells([each.call.program.outputs[each.write.after]])
        except Lost:
            return
        finally:
            review.close()
        if not cell.value.finite:
            change.after = cell.value
            for op in review.take_ops():
                self._recorder.add_op(op)

    def _find_intended(self, update: Update, written: dict[Variable, _Written]) -> None:
        """Where most of a narrow weight has stayed as it was, replay its step to learn the size."""
        stuck: dict[Call, dict[Change, Array]] = {}
        for change in update.changes:
            after = change.after
            if after and after.size <= MAX_COMPARED and intended.may_round_away(after):
                old, new = probe.array(change.before), probe.array(after)
                if old is not None and _is_like(old, new) and np.mean(old == new) > 1 / 2:
                    stuck.setdefault(written[change.variable].call, {})[change] = old
        if not stuck:
            return
        review = Review(self._recorder, self._locator, self._call_log)
        with suppress(Lost), closing(review):
            for call, olds in stuck.items():
                slots = [call.program.outputs[written[c.variable].write.after] for c in olds]
                for (change, old), cell in zip(
                    olds.items(), review.replay(call).cells(slots), strict=True
                ):
                    change.intended = intended.intended_step(cell.value, old)


def _is_step(written: _Written) -> bool:
    return written.write.kinship is Kinship.STEPPED


def _is_like(array: Tensor, other: Tensor) -> bool:
    return bool(getattr(array, "shape", None) == other.shape)


def _name(call: Call, position: int) -> str:
    names = call.program.result_names
    return names[position].removeprefix("result") if names else str(position)
