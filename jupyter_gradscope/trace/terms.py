"""Splits a loss at its outer sum, and measures each term's gradient at the parameters."""

from __future__ import annotations

import ast
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..source import Span, assigned_to, text_of
from . import probe
from .flow import edges
from .graph import BackwardOp, Op, Value
from .pullback import Seeds, gradients_by_term
from .segments import Pass, Segment
from .statistics import Array

#: More addends than this are joined: those of one line first, and then the last ones.
MAX_TERMS = 12

_SUMS = frozenset({"add", "sub", "add_n"})
_LISTS = frozenset({"stack", "concat"})
_WRAPPERS = frozenset({"identity", "reshape", "cast", "neg", "sum", "mean", "broadcast"})


class Addend(NamedTuple):
    """A tensor that enters the loss linearly."""

    value: Value
    #: The loss's slope in it, as its sum gave that, with any loss scale; None if it has no path.
    slope: Value | None
    #: Where it has no path: the slope of its sum, and its sign there.
    stand_in: tuple[Value | None, int] = (None, 1)


class TermReading(NamedTuple):
    #: Its coefficient included, and any loss scale divided out.
    value: float
    #: None where it differs between the elements.
    coefficient: float | None
    #: Of its gradient at the parameters with each term's; None where that is not known.
    products: tuple[float | None, ...]


class Split:
    """The outer sum of one gradient call. A loss that is no sum has one term."""

    def __init__(self, segment: Segment, call: Pass) -> None:
        self._call = call
        self._slopes = [each for each in segment.passes if each is not call and not each.final]
        #: What a PINN or a gradient penalty takes slopes in, which is no parameter.
        self.inputs = {t.variable or t for each in self._slopes for t, _ in each.gradients}
        if self.inputs >= call.parameters:
            self.inputs = set()
        self.backwards = {backward.forward: backward for backward in call.ops}
        #: The ops between the terms and the loss.
        self._outer: set[Op] = set()
        whole = [Addend(root, self.gradient_of(root)) for root in call.roots]
        addends = [each for root in whole for each in self._below_wrappers(root)]
        if len(addends) < 2 or not all(root.size == 1 for root in call.roots):
            addends, self._outer = whole, set()
        self.terms = _grouped(addends)

    def gradient_of(self, value: Value) -> Value | None:
        backward = self.backwards.get(value.producer) if value.producer else None
        if backward is None or value not in backward.forward.outputs:
            return None
        return backward.incoming[backward.forward.outputs.index(value)]

    def measure(self, replay: bool) -> list[TermReading] | None:
        """`replay` lets the ops that several terms share run again. None if numbers are gone."""
        scale = self._call.scale or 1.0
        addends = [each for term in self.terms for each in term]
        numbers = probe.arrays_of(v for a in addends for v in (a.value, a.slope, a.stand_in[0]))
        seeds: list[Seeds] = []
        figures = []
        for term in self.terms:
            seeds.append([])
            total, slopes = 0.0, set()
            for value, slope, (outer, sign) in term:
                own, factor = numbers.get(value), numbers.get(slope or outer)
                if own is None or factor is None or np.iscomplexobj(own):
                    return None
                total += sign * float(np.sum(own * factor.astype(float))) / scale
                slopes.add(sign * factor.item() / scale if factor.size == 1 else None)
                if slope:
                    seeds[-1].append((value, slope))
            figures.append((total, slopes.pop() if len(slopes) == 1 else None))
        below = [backward for backward in self._call.ops if backward.forward not in self._outer]
        found = gradients_by_term(below, seeds, self._parameters(), self._slopes, replay)
        products = _products(found, len(seeds)) / scale**2
        known = [[None if math.isinf(p) else p for p in row] for row in products.tolist()]
        return [TermReading(*each, tuple(row)) for each, row in zip(figures, known, strict=True)]

    def _parameters(self) -> dict[Hashable, Value | None]:
        """Each with its whole gradient. Where there is none, whatever the call was asked about."""
        asked: dict[Hashable, Value | None] = {t.variable or t: g for t, g in self._call.gradients}
        return {key: asked[key] for key in self._call.parameters - self.inputs} or asked

    @functools.cached_property
    def _uses(self) -> Counter[Value]:
        return Counter(operand for each in self._call.ops for operand, _ in edges(each))

    def _opened(self, value: Value) -> BackwardOp | None:
        """The backward of the op that made it, unless its gradient also comes another way."""
        backward = self.backwards.get(value.producer) if value.producer else None
        return backward if backward and self._uses[value] <= 1 and not value.variable else None

    def _below_wrappers(self, loss: Addend) -> list[Addend]:
        """The sum may have been scaled, cast or averaged on its way to the gradient call."""
        value, passed = loss.value, list[Op]()
        while value.producer and len(value.shape) <= 1 + (value.size == 1):
            backward = self.backwards.get(value.producer)
            if backward is None or backward.forward.custom:
                break
            if _is_sum(backward):
                self._outer.update(passed)
                return list(self._addends(backward))
            inner = _linear_operand(backward)
            if backward.forward.name in _SUMS and value.size == 1:  # a constant was added
                inner = next(iter(_operands(backward)), None)
            if inner is None:
                break
            passed.append(backward.forward)
            value = inner.value
        return [loss]

    def _addends(self, outer: BackwardOp) -> Iterator[Addend]:
        pending = _operands(outer)[::-1]
        self._outer.add(outer.forward)
        while pending:
            addend = pending.pop()
            inner = self._opened(addend.value) if addend.slope else None
            if inner and _continues(inner, outer.forward):
                self._outer.add(inner.forward)
                pending += _operands(inner)[::-1]
            else:
                yield self._without_coefficient(addend, outer.forward)

    def _without_coefficient(self, addend: Addend, outer: Op) -> Addend:
        """`decay` for `30 * decay`, unless that product has a name of its own."""
        while addend.slope and (backward := self._opened(addend.value)):
            op, inner = backward.forward, _linear_operand(backward)
            if inner is None or inner.value.size != addend.value.size or _names(op):
                break
            source = inner.value.producer
            is_one_call = source and source.site is op.site and op.name in ("mul", "div")
            if is_one_call or op.site.stack[1:] != outer.site.stack[1:]:
                break
            if op.name in ("sum", "mean") and op.site is not outer.site:
                break
            self._outer.add(op)
            addend = inner
        return addend


def _names(op: Op) -> tuple[str, ...]:
    """A library's ops all have the place of the user's call, whose name is none of theirs."""
    return () if op.site.library else assigned_to(op.site.span)


def _is_sum(backward: BackwardOp) -> bool:
    """Of numbers, or of losses by row. A residual such as `guess - target` is none."""
    op, sent = backward.forward, edges(backward)
    if op.name not in _SUMS | _LISTS or not op.outputs:
        return False
    if op.name in _LISTS:
        return len(sent) > 1 and all(operand.size == 1 for operand, _ in sent)
    size = op.outputs[0].size
    by_row = len(sent) > 1 and not any(operand.variable for operand, _ in sent)
    # A library's sum by row is the formula of one loss, as in a cross-entropy.
    return len(_operands(backward)) > 1 and (size == 1 or (by_row and not op.site.library))


def _operands(backward: BackwardOp) -> list[Addend]:
    """Without constants. A computed number that has no gradient stays: that may be a fault."""
    op, found = backward.forward, []
    for position, (operand, sent) in enumerate(zip(op.inputs, backward.outgoing, strict=False)):
        if sent is not None:
            found.append(Addend(operand, sent))
        elif op.name in _SUMS and operand.size == op.outputs[0].size == 1 and _is_computed(operand):
            sign = -1 if op.name == "sub" and position else 1
            found.append(Addend(operand, None, (backward.incoming[0], sign)))
    return found


def _is_computed(value: Value) -> bool:
    """Whether more than constants went into it."""
    pending, left = [value], 32
    while pending and (left := left - 1):
        each = pending.pop()
        if each.variable or each.tracked:
            return True
        pending += each.producer.inputs if each.producer and not each.literal else ()
    return bool(pending)


def _linear_operand(backward: BackwardOp) -> Addend | None:
    """The one operand that its result is a multiple of, or that a constant was added to."""
    op, sent = backward.forward, edges(backward)
    if len(sent) != 1 or op.custom:
        return None
    ((operand, gradient),) = sent
    scales = op.name == "mul" or (op.name == "div" and operand is op.inputs[0])
    is_listed = op.name in _LISTS and len(op.inputs) == 1
    others = [each for each in op.inputs if each is not operand]
    is_scaled = scales and len(others) == 1 and others[0].size == 1
    is_shifted = (
        op.name in _SUMS
        and len(_operands(backward)) == 1
        and not any(each.low or each.high for each in others)
    )
    is_linear = is_scaled or is_listed or is_shifted or op.name in _WRAPPERS
    return Addend(operand, gradient) if is_linear else None


def _continues(inner: BackwardOp, outer: Op) -> bool:
    """Whether a sum is part of the outer one: in `a + b + c`, or in `loss = loss + c`."""
    op = inner.forward
    if op.name not in _SUMS or op.site.stack[1:] != outer.site.stack[1:]:
        return False
    if op.site.stack == outer.site.stack:
        return True
    names = _names(op)
    return names == _names(outer) if names else _is_operator(op.site.span)


def _is_operator(span: Span | None) -> bool:
    """Not a call such as `sum(squares)`, which is one term."""
    try:
        return isinstance(ast.parse(f"({text_of(span)})", mode="eval").body, ast.BinOp)
    except SyntaxError:
        return False


def _grouped(addends: Sequence[Addend]) -> list[list[Addend]]:
    groups = defaultdict[Hashable, list[Addend]](list)
    for addend in addends:
        source = addend.value.producer
        groups[source.site if source and len(addends) > MAX_TERMS else addend.value].append(addend)
    terms = list(groups.values())
    if len(terms) > MAX_TERMS:
        terms[MAX_TERMS - 1 :] = [[each for term in terms[MAX_TERMS - 1 :] for each in term]]
    return terms


def _products(found: Iterator[dict[int, Array | float | None]], count: int) -> Array:
    """The terms' gradients' inner products, summed over the parameters; inf where not known."""
    products, unknown = np.zeros((count, count)), set()
    for shares in found:
        for term, share in shares.items():
            if share is None:
                unknown.add(term)
            elif isinstance(share, float):
                products[term, term] += share * share
        if arrays := {t: s.reshape(-1) for t, s in shares.items() if isinstance(s, np.ndarray)}:
            rows = np.array(list(arrays.values()), np.result_type(float, *arrays.values()))
            inner = np.einsum("ik,jk", rows, rows.conj()).real  # not `@`: see `statistics.dot`
            products[np.ix_(list(arrays), list(arrays))] += inner
    products[~np.isfinite(products)] = np.nan
    products[list(unknown), :] = products[:, list(unknown)] = np.inf
    return products
