"""Shares out each parameter's gradient among the terms of a loss.

What an op sent on behalf of one term alone is in the record. Only the ops that several terms share
are run again, once for each of them, and never one that is the user's own code.
"""

from __future__ import annotations

import graphlib
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import probe
from .flow import edges
from .graph import BackwardOp, Op, Value
from .segments import Pass
from .slopes import as_one_op
from .statistics import Array, length

#: The tensors that make up a term, each with the loss's gradient in it.
Seeds = list[tuple[Value, Value]]

#: The shares must add up to the gradient that was seen, within this part of their size.
TOLERANCE = {"float16": 0.02, "bfloat16": 0.05}
USUAL_TOLERANCE = 0.005


def gradients_by_term(
    ops: Sequence[BackwardOp],
    terms: Sequence[Seeds],
    parameters: Mapping[Hashable, Value | None],
    slopes: Sequence[Pass],
    replay: bool,
) -> Iterator[dict[int, Array | float | None]]:
    """For each parameter, the share of each term that reaches it; None where that is not known.

    Where a term has all of it, the share is given by its norm. `slopes` are the earlier gradient
    calls whose results the loss may use.
    """
    reach, recorded, shared = _follow(ops, terms)
    sharing = {key for key in parameters if len(reach[key]) > 1}
    results = {value for backward in shared for value in backward.forward.outputs}
    wanted = sharing | results if replay else sharing
    numbers = probe.arrays_of(
        [g for sent in recorded for key, gs in sent.items() if key in wanted for g in gs]
        + [parameters[key] for key in sharing]
    )
    replayed: dict[int, dict[Hashable, Array] | None] = {}
    for term, sent in enumerate(recorded):
        own = [b for b in shared if any(term in reach[value] for value in b.forward.outputs)]
        if not (own and replay):
            replayed[term] = None if own else {}
        elif any(b.forward.derived_from and not b.forward.function for b in own):
            # Such an op cannot be run on its own, so the whole term is, gradient calls included.
            sent.clear()
            tips = {value: probe.array(gradient) for value, gradient in terms[term]}
            replayed[term] = _replay(_steps_to(tips, ops, slopes), tips)
        else:
            seeds = {v: _sum([numbers.get(g) for g in sent[v]]) for v in results if v in sent}
            replayed[term] = _replay([_step_of(backward) for backward in reversed(own)], seeds)

    for key, whole in parameters.items():
        if whole is None:
            continue
        if key not in sharing:
            norm = whole.norm if whole.finite else np.nan
            yield {term: None if norm is None else float(norm) for term in reach[key]}
            continue
        shares: dict[int, Array | float | None] = {}
        for term in reach[key]:
            parts = [numbers.get(gradient) for gradient in recorded[term].get(key, ())]
            found = replayed[term]
            if found is None:
                parts.append(None)
            elif key in found:
                parts.append(found[key])
            shares[term] = _sum(parts)
        yield shares if _add_up(shares, whole, numbers.get(whole)) else dict.fromkeys(shares)


def _key(value: Value) -> Hashable:
    return value.variable or value


def _follow(
    ops: Sequence[BackwardOp], terms: Sequence[Seeds]
) -> tuple[dict[Hashable, set[int]], list[dict[Hashable, list[Value]]], list[BackwardOp]]:
    """The terms that reach each tensor, what each was recorded to send it, and the shared ops."""
    reach = defaultdict[Hashable, set[int]](set)
    recorded: list[dict[Hashable, list[Value]]] = [{} for _ in terms]
    for term, seeds in enumerate(terms):
        for value, gradient in seeds:
            reach[_key(value)].add(term)
            recorded[term].setdefault(_key(value), []).append(gradient)
    shared = []
    for backward in ops:
        owners = set[int]().union(*(reach[value] for value in backward.forward.outputs))
        if len(owners) > 1:
            shared.append(backward)
        for operand, gradient in edges(backward):
            reach[_key(operand)] |= owners
            if len(owners) == 1:
                recorded[min(owners)].setdefault(_key(operand), []).append(gradient)
    return reach, recorded, shared


def _sum(parts: Sequence[Array | None]) -> Array | None:
    known = [part for part in parts if part is not None]
    if len(known) < len(parts) or len({part.size for part in known}) != 1:
        return None
    return sum((part.reshape(known[0].shape) for part in known[1:]), known[0])


def _add_up(shares: Mapping[int, Any], whole: Value, numbers: Array | None) -> bool:
    total = _sum(list(shares.values()))
    if total is None or total.size != whole.size:
        return False
    if not whole.finite:
        return not np.isfinite(total).all()
    size = sum(length(share.astype(np.result_type(share, float))) for share in shares.values())
    total = total.reshape(-1).astype(np.result_type(total, float))
    if numbers is None:
        error = abs(length(total) - (whole.norm or 0))
    else:
        error = length(total - numbers.reshape(-1))
    return bool(error <= TOLERANCE.get(whole.dtype, USUAL_TOLERANCE) * size)


class _Step(NamedTuple):
    #: Gives the engine.
    op: Op
    function: Callable[..., Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    #: The numbers of the inputs that are not of the trace.
    constants: Mapping[Value | None, Array] = {}


def _step_of(backward: BackwardOp | None) -> _Step | None:
    if backward is None:
        return None
    op, function = backward.forward, backward.forward.function
    if function and not op.custom:
        # An op that writes in place would spoil a result that has a seed of its own.
        apart = (lambda x, *rest: function(x * 1, *rest)) if op.in_place else function
        return _Step(op, apart, op.inputs, op.outputs)
    if "dropout" in op.name and (mask := _mask_of(backward)) is not None:
        kept = Value(mask.shape, op.inputs[0].dtype)
        return _Step(op, operator.mul, (op.inputs[0], kept), op.outputs, {kept: mask})
    return None


def _steps_to(
    tips: Iterable[Value], ops: Sequence[BackwardOp], slopes: Sequence[Pass]
) -> list[_Step | None]:
    """All that these were computed by, in order. A gradient call is one step."""
    backwards = {b.forward: b for call in slopes for b in call.ops} | {b.forward: b for b in ops}
    calls = {g: call for call in slopes for _, g in call.gradients if g}
    steps: dict[Value, _Step | None] = {}
    pending = list(tips)
    while pending:
        value = pending.pop()
        if value not in steps and value.tracked and not value.variable and value.producer:
            backward = backwards.get(value.producer)
            step = _step_of_call(calls[value]) if value in calls else _step_of(backward)
            if step is None:
                return [None]
            steps.update(dict.fromkeys(step.outputs, step))
            pending += step.inputs
    sources = {value: step.inputs for value, step in steps.items() if step}
    return [steps[v] for v in graphlib.TopologicalSorter(sources).static_order() if v in steps]


def _step_of_call(call: Pass) -> _Step | None:
    op = as_one_op(call)
    return _Step(op, op.function, op.inputs, op.outputs) if op and op.function else None


def _replay(
    steps: Sequence[_Step | None], seeds: Mapping[Value, Array | None]
) -> dict[Hashable, Array] | None:
    """Run the steps in one call, and pull the seeds back to what they read."""
    makers = {value: step for step in steps if step for value in step.outputs}
    if not steps or None in steps or any(seed is None for seed in seeds.values()):
        return None
    ordered = list({id(step): step for step in makers.values()}.values())
    inputs = list(dict.fromkeys(v for step in ordered for v in step.inputs if v not in makers))
    outputs = [value for value in seeds if value in makers]

    def run(*tensors: Any) -> list[Any]:
        known = dict(zip(inputs, tensors, strict=True))
        for step in ordered:
            result = step.function(*(known[value] for value in step.inputs))
            results = result if isinstance(result, tuple | list) else [result]
            known.update(zip(step.outputs, results, strict=False))
        return [known[value] for value in outputs]

    numbers = probe.arrays_of(inputs)
    for step in ordered:
        numbers.update(step.constants)
    evaluation = probe.evaluate(
        ordered[-1].op.engine,
        run,
        inputs,
        [seeds[value] for value in outputs],
        replace={at: numbers[value] for at, value in enumerate(inputs) if value in numbers},
        tracked_only=True,
    )
    if evaluation is None:
        return None
    found: dict[Hashable, Array] = {}
    for value, gradient in zip(inputs, evaluation.gradients, strict=False):
        if gradient is not None:
            found[_key(value)] = found.get(_key(value), 0) + gradient
    return found


def _mask_of(backward: BackwardOp) -> Array | None:
    """The factors that a dropout drew, from its gradients or, where those are 0, its values."""
    op = backward.forward
    pairs = op.inputs[0], op.outputs[0], backward.incoming[0], backward.outgoing[0]
    before, after, got, sent = map(probe.arrays_of(pairs).get, pairs)
    if before is None or after is None or got is None or sent is None:
        return None
    return np.where(got != 0, sent / got, np.where(before != 0, after / before, 0))
