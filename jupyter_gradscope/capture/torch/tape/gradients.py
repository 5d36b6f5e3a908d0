"""Measures each gradient call, with one read-back, and has it replayed if it needs that."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ....source import Site
from ....trace import LightGradients, Pass, Value
from ...core.replay_policy import CALLS_PER_SNAPSHOT
from .. import internals, measure, norms
from ..full import graph
from ..hooks.layer import Hooks
from ..hooks.tracer import Args, Keywords, Proceed
from ..optimizers import grad_of
from .callbacks import Callbacks
from .ops import OpTape
from .replayer import Replayer
from .selection import GRADIENT_CALL
from .side_checks import Damage, SideChecks
from .tape import Entry
from .updates import Updates
from .weights import Weights, with_gradients
from .writes import Writes


@dataclass(slots=True)
class _Call:
    site: Site
    final: bool
    #: None inside a `torch.func` transform.
    entry: Entry | None
    leaves: dict[int, Tensor] = field(default_factory=dict)
    #: Where `.grad` holds more, from earlier calls or other ranks: the norm of this call's share.
    shares: dict[int, Tensor | None] = field(default_factory=dict)


class Gradients:
    def __init__(
        self,
        hooks: Hooks,
        ops: OpTape,
        callbacks: Callbacks,
        weights: Weights,
        writes: Writes,
        updates: Updates,
        side_checks: SideChecks,
        replayer: Replayer,
    ) -> None:
        self._hooks = hooks
        self._recorder = hooks.recorder
        self._ops = ops
        self._callbacks = callbacks
        self._weights = weights
        self._writes = writes
        self._updates = updates
        self._side_checks = side_checks
        self._replayer = replayer
        #: The running call. A reentrant checkpoint starts another inside it, which joins it.
        self._call: _Call | None = None
        self._numbers = itertools.count(1)
        #: In a check: the sites whose replay has agreed, and how often one has not.
        self.proven: set[Site] = set()
        self.mismatches = 0
        self._last_snapshot: dict[Site, int] = {}

    def run(self, proceed: Proceed, engine: Any, args: Args, kwargs: Keywords) -> Any:
        if self._call is not None:
            return self._run(proceed, engine, args, kwargs)
        tape, number = self._ops.tape, next(self._numbers)
        entries, self._callbacks.running = tape.entries, number
        try:
            result = self._run(proceed, engine, args, kwargs)
        finally:
            call, self._call, self._callbacks.running = self._call, None, None
            tape.entries = entries  # the threads of several devices may have left it at a body's
        if call is not None and self._recorder.live:
            with self._recorder.guard:
                self._end(call, number, args, result)
        return result

    def _run(self, proceed: Proceed, engine: Any, args: Args, kwargs: Keywords) -> Any:
        guard, entry, handles = self._recorder.guard, None, list[RemovableHandle]()
        try:
            with guard:
                entry = self._begin(handles, engine, args, kwargs)
            result = proceed(engine, args, kwargs)
        finally:
            for handle in handles:
                handle.remove()
        if entry is not None:
            entry.failed = False
            entry.results = [self._ops.tape.add(each) for each in result or () if each is not None]
        return result

    def _begin(
        self, handles: list[RemovableHandle], engine: Any, args: Args, kwargs: Keywords
    ) -> Entry | None:
        roots, _, keep_graph, *_ = args
        ops, entry, nested = self._ops, None, self._call is not None
        site = self._hooks.position.site_of(sys._getframe())
        taped = not internals.in_transform() and (ops.tape.in_body or not nested)
        with internals.unobserved():
            if taped:
                entry = ops.entry(engine, GRADIENT_CALL, args, kwargs, site)
                entry.failed, entry.detail = True, (self._callbacks.running, None)
            if self._call is None:
                self._call = _Call(site, not keep_graph, entry)
            if kwargs.get("accumulate_grad"):
                self._find_leaves(handles, self._call, roots, nested)
        return entry

    def _find_leaves(
        self, handles: list[RemovableHandle], call: _Call, roots: Any, nested: bool
    ) -> None:
        edges = [graph.edge_of(x) if isinstance(x, Tensor) else (x.node, 0) for x in roots]
        nodes = graph.nodes_below([edge[0] for edge in edges if isinstance(edge, tuple)])
        sinks = [node for node in nodes if type(node) is internals.AccumulateGrad]
        leaves = [node.variable for node in sinks]
        is_alone = not (nested or call.leaves or self._recorder.peers)
        if is_alone and _are_fresh(leaves):
            call.leaves.update(zip(map(id, leaves), leaves, strict=True))
            return
        for node, leaf in zip(sinks, leaves, strict=True):
            key = id(leaf)
            if key in call.leaves and key not in call.shares:
                continue
            if nested and self._ops.tape.made(leaf):
                continue  # a checkpoint's own copy of its input
            call.leaves[key] = leaf
            if self._recorder.peers or leaf.grad is not None or internals.hooks_after_grad(leaf):
                call.shares.setdefault(key, None)
                hook = functools.partial(self._note_share, call, key)
                handles.append(node.register_prehook(hook))

    def _note_share(self, call: _Call, key: int, gradients: Sequence[Tensor | None]) -> None:
        with self._recorder.guard, internals.unobserved():
            if (gradient := gradients[0]) is not None and norms.is_measurable(gradient):
                call.shares[key] = norms.norm_of(gradient)

    def _end(self, call: _Call, number: int, args: Args, result: Any) -> None:
        writes = self._writes
        with internals.unobserved():
            light = self._measure(call, args, result)
            damage = self._side_checks.damage(call.site)
            self._updates.catch_up()
        writes.after_call()
        writes.scaled |= light.scale is not None
        if call.entry:
            call.entry.detail = number, light.scale
        if self._ops.reporting:
            self._recorder.add_pass(self._with_detail(light, call.entry, damage))
        elif call.site not in self.proven:
            self._note_replay(call.site, self._replayer.agrees(light, call.entry))
        if call.final:
            self._ops.end_section()
        if writes.description:
            writes.record_update()

    def _with_detail(self, light: Pass, entry: Entry | None, damage: Damage) -> Pass:
        """The call in full, where it needs that."""
        site, replayer = light.site, self._replayer
        suspect = self._recorder.needs_detail(light) or any(damage)
        self._writes.gradients_changed |= suspect  # so that the update says what it applied
        if self._recorder.light:
            return replayer.at_call(light, entry, *damage) if suspect else light
        course = self._recorder.trace.courses.get(site)
        since = course.count - self._last_snapshot.setdefault(site, course.count) if course else 0
        due = course is None or (light.final and course.snapshot_due and self._may_replay(since))
        if not (suspect or due or site not in self.proven or entry is None):
            if light.final:
                replayer.hold(light, entry)
            else:
                self._ops.tape.section.open_calls.append(light)
            return light
        if suspect:
            replayer.fill_in(site)  # a divergence is judged by two steps
        replayer.release(site)
        # The call after a finding gets a snapshot too.
        self._last_snapshot[site] = 0 if suspect or course is None else course.count
        full = replayer.at_call(light, entry, *damage)
        self._note_replay(site, not full.light)
        full.lost = full.lost if suspect else ""
        return full

    def _may_replay(self, calls_since: int) -> bool:
        """Ops without a gradient make a replay dearer, and add nothing to its snapshot."""
        if calls_since < CALLS_PER_SNAPSHOT:
            return False
        tracked = [entry.grad_enabled for entry in self._ops.tape.section.entries]
        return 2 * sum(tracked) >= len(tracked) or calls_since >= 2 * CALLS_PER_SNAPSHOT

    def _note_replay(self, site: Site, agreed: bool) -> None:
        self.mismatches += not agreed
        (self.proven.add if agreed else self.proven.discard)(site)

    def _measure(self, call: _Call, args: Args, result: Any) -> Pass:
        losses: list[Tensor] = []
        others: list[Tensor] = []
        for given in args[0]:
            if isinstance(given, Tensor) and norms.is_measurable(root := internals.unwrap(given)):
                (losses if root.numel() == 1 and not root.is_complex() else others).append(root)
        scaler = self._hooks.scaler
        scale = None if scaler is None else internals.scale_of(scaler)
        pairs = with_gradients(*self._gradients_of(call, args, result))
        found, targets, gradients = self._weights.select(*pairs)
        exact = norms.numbers_of(losses if scale is None else [*losses, scale])
        measured = norms.norms_of(gradients + others)
        side = self._side_checks.measure(differentiated=call.final)
        norms.read(exact, measured, *side, *self._updates.unread)

        numbers, roots = measured.numbers[: len(gradients)], []
        for loss, number in zip(losses, exact.numbers, strict=False):
            dtype, maker = measure.DTYPE_NAMES[loss.dtype], self._side_checks.maker_of(loss)
            roots.append(Value(tuple(loss.shape), dtype, number, number, maker, tracked=True))
        for root, norm in zip(others, measured.numbers[len(gradients) :], strict=True):
            roots.append(Value.of_norm(tuple(root.shape), measure.DTYPE_NAMES[root.dtype], norm))
        if not result:
            for weight, norm in zip(found.weights, numbers, strict=True):
                weight.gradient = norm
        if call.shares and not (result or self._writes.description):
            for weight, target in zip(found.weights, targets, strict=True):
                weight.gradient = None if id(target) in call.shares else weight.gradient
        columns = LightGradients(found.targets, found.variables, numbers)
        factor = None if scale is None else exact.numbers[-1]
        return Pass(call.site, roots, [], columns, factor, call.final, light=True)

    def _gradients_of(self, call: _Call, args: Args, result: Any) -> tuple[list[Tensor], list[Any]]:
        """The targets, and for each its gradient, that gradient's norm, or None."""
        if not result:
            leaves = [*call.leaves.values()]
            return leaves, [*map(call.shares.get, call.leaves, map(grad_of, leaves))]
        pairs = [(t, g) for t, g in zip(args[4], result, strict=True) if isinstance(t, Tensor)]
        gradients = [g if g is None else internals.unwrap(g) for _, g in pairs]
        if all(g is None or norms.is_measurable(g) for g in gradients):
            return [internals.unwrap(target) for target, _ in pairs], gradients
        self._recorder.add_blind_spot("Batched gradients were not checked.")
        return [], []


def _are_fresh(leaves: list[Tensor]) -> bool:
    """Whether `.grad` will hold just what the coming call computes."""
    is_set = map(operator.is_not, map(grad_of, leaves), itertools.repeat(None))
    return not (any(is_set) or any(map(internals.hooks_after_grad, leaves)))
