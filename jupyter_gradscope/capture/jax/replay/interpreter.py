"""Runs a program again op by op, and differentiates op by op, to see what XLA does not show."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....source import Site
from ....trace import Gradient, Op, Pass, Value, Variable, vocabulary
from ...core.protocols import Lost
from ...core.recorder import MAX_SEGMENT_OPS, Recorder
from .. import internals, values
from ..engine import COMPILED, PLAIN
from ..internals import Tensor
from ..program.calls import Step, gather
from ..program.equations import Context, Equation, Program, Slot
from ..program.frames import Locator
from ..values import Cell
from . import fusing, loops
from .backward import Node, Pullback, Sums

_NO_SLOPE = vocabulary.SHAPE_ONLY | {"detach"}
_NOT_REPEATABLE = ("io_callback", "get", "swap", "new_ref", "freeze")
#: The cause is in the first calls of a custom function that fail, and each look takes a trace.
_MAX_LOOKS_INSIDE = 4


class _Known(dict[Slot, Cell]):
    """An argument is measured, and traced to its origin, only once an op reads it."""

    def __init__(self, inputs: Sequence[Slot], argument: Callable[[int], Cell]) -> None:
        self._inputs = inputs
        self._argument = argument

    def __missing__(self, slot: Slot) -> Cell:
        return self.setdefault(slot, self._argument(self._inputs.index(slot)))


_steps = weakref.WeakKeyDictionary[Program, list[Step | Equation]]()
_tapes = weakref.WeakKeyDictionary[Equation, Program]()


@dataclass(eq=False)
class Replay:
    """Of one call. It computes what it is asked for, and each thing once."""

    recorder: Recorder
    locator: Locator
    program: Program
    caller: Site
    #: For each marker, the variables of its targets.
    variables: Mapping[Equation, Sequence[Variable]]
    #: Gives the program's inputs.
    argument: Callable[[int], Cell]
    #: Where the ops go, in order.
    ops: list[Op]
    compiled: bool
    #: JAX's, when the call ran.
    settings: Sequence[Any]
    #: Whether each run of compiled ops is computed in one go.
    fused: bool = False
    _known: _Known = field(init=False)
    _passes: dict[Equation, Pass] = field(default_factory=dict)
    _constants: dict[int, Cell] = field(default_factory=dict)
    #: Set while a function is being differentiated.
    _nodes: list[Node] | None = None
    #: What scans have carried out.
    _carried: set[Cell] = field(default_factory=set)
    _iterations: tuple[int, ...] = ()
    _looks_inside: int = 0

    def __post_init__(self) -> None:
        self._known = _Known(self.program.inputs, self.argument)

    def cells(self, slots: Sequence[Slot]) -> list[Cell]:
        needed = self.program.needed_for(slots, self._known)
        later = (slot for each in {*self.program.equations} - {*needed} for slot in each.inputs)
        with internals.under(self.settings):
            self._execute(gather(needed, [*slots, *later]), self._known)
            return self._read(slots, self._known)

    def gradient_call(self, marker: Equation) -> Pass:
        self.cells(marker.outputs)
        return self._passes[marker]

    # The four methods of a `loops.Runner`.

    def run(self, body: Program, arguments: Sequence[Cell], iteration: int | None) -> list[Cell]:
        if body not in _steps:
            _steps[body] = gather(body.needed_for(body.outputs), body.outputs)
        known = dict(zip(body.inputs, arguments, strict=True))
        outer = self._iterations
        self._iterations = outer if iteration is None else (*outer, iteration)
        self._execute(_steps[body], known)
        self._iterations = outer
        return self._read(body.outputs, known)

    def array(self, thing: Cell) -> Tensor:
        return thing.array

    def unstack(self, loop: Equation, thing: Cell) -> list[Cell]:
        aval = internals.core.typeof(thing.array)

        def pull_back(incoming: dict[int, Tensor]) -> dict[int, Tensor]:
            whole = np.zeros(aval.shape, aval.dtype)
            for index, row in incoming.items():
                whole[index] = row
            return {0: whole}

        op = self._op("split", loop.context, [thing], list)
        return self._record(op, [thing], loops.rows_of(thing.array), pull_back)

    def stack(self, loop: Equation, things: Sequence[Cell], aval: Any) -> Cell:
        def pull_back(incoming: dict[int, Tensor]) -> dict[int, Tensor]:
            rows = enumerate(loops.rows_of(incoming[0]))
            return {index: row for index, row in rows if things[index].value.tracked}

        op = self._op("stack", loop.context, things, lambda *rows: [jnp.stack(rows)])
        whole = loops.stack_of([thing.array for thing in things], aval)
        return self._record(op, things, [whole], pull_back)[0]

    def _execute(self, steps: Iterable[Step | Equation], known: dict[Slot, Cell]) -> None:
        def is_fused(step: Step | Equation) -> bool:
            return self.fused and self.compiled and isinstance(step, Step) and not step.custom

        for together, group in itertools.groupby(steps, is_fused):
            run: list[Any] = list(group)
            ahead = fusing.results_of(run, lambda s: self._cell(s, known).array) if together else {}
            for step in run:
                if isinstance(step, Step):
                    results = self._apply(step, self._read(step.inputs, known), ahead)
                elif step.derivation:
                    results = self._differentiate(step, known)
                else:
                    results = self._unroll(step, self._read(step.inputs, known))
                known.update(zip(step.outputs, results, strict=True))

    def _read(self, slots: Iterable[Slot], known: dict[Slot, Cell]) -> list[Cell]:
        return [self._cell(slot, known) for slot in slots]

    def _cell(self, slot: Slot, known: dict[Slot, Cell]) -> Cell:
        if slot.constant is None:
            return known[slot]
        if slot.literal or id(slot.constant) not in self._constants:
            self._constants[id(slot.constant)] = values.from_outside(self.recorder, slot.constant)
        return self._constants[id(slot.constant)]

    def _unroll(self, flow: Equation, operands: Sequence[Cell]) -> list[Cell]:
        compiled, self.compiled = self.compiled, True
        results = loops.unroll(flow, operands, self)
        self.compiled = compiled
        if flow.primitive.name == "scan":
            self._carried.update(results[: internals.scan_layout(flow.params)[1]])
        return results

    def _apply(
        self, step: Step, operands: Sequence[Cell], ahead: Mapping[Slot, Tensor]
    ) -> list[Cell]:
        last = step.body.equations[-1]
        if last.primitive.name in _NOT_REPEATABLE:
            raise Lost(f"it uses {last.primitive.name}, whose effect must not be repeated")
        kernel, compiled, arrays = step.kernel, self.compiled, [cell.array for cell in operands]
        tracked = tuple(n for n, cell in enumerate(operands) if cell.value.tracked)
        op = self._op(step.name, last.context, operands, kernel)
        op.attrs, op.custom = step.attrs, step.custom
        results = [ahead[s] for s in step.outputs] if ahead else kernel.forward(arrays, compiled)
        return self._record(
            op, operands, results, lambda got: kernel.backward(arrays, tracked, got, compiled), step
        )

    def _inside(
        self, step: Step, function: Callable[..., Any], operands: Sequence[Cell]
    ) -> list[Cell]:
        """The results of a custom function or its rule, op by op; none if it needs real numbers."""
        self._looks_inside += 1
        if self._looks_inside > _MAX_LOOKS_INSIDE:
            return []
        try:
            with internals.rules_at_their_own_lines():
                jaxpr = jax.make_jaxpr(function)(*(cell.array for cell in operands))
        except Exception:
            return []
        context = step.body.equations[-1].context._replace(opens_customs=True)
        nodes, self._nodes = self._nodes, None
        results = self.run(Program.of(jaxpr, context), operands, None)
        self._nodes = nodes
        return results

    def _inside_rule(self, node: Node, got: Mapping[int, Cell]) -> dict[int, Value]:
        """The gradients that a custom rule spoils, each with the op that has made it."""
        step, count = node.step, len(node.inputs)
        tracked = tuple(n for n, cell in enumerate(node.inputs) if cell.value.tracked)
        if not (step and step.custom and all(cell.value.finite for cell in got.values())):
            return {}

        def rule(*given: Tensor) -> list[Tensor]:
            incoming = dict(zip(got, given[count:], strict=True))
            return list(step.kernel.backward(given[:count], tracked, incoming, False).values())

        self._iterations = node.op.iterations
        cells = self._inside(step, rule, [*node.inputs, *got.values()])
        self._iterations = ()
        return {n: c.value for n, c in zip(tracked, cells, strict=False) if not c.value.finite}

    def _op(
        self, name: str, context: Context, operands: Sequence[Cell], function: Callable[..., Any]
    ) -> Op:
        if len(self.ops) >= MAX_SEGMENT_OPS:
            raise Lost(f"it has more than {MAX_SEGMENT_OPS:,} ops")
        site = self.locator.site(context.frames, self.caller)
        inputs = tuple(cell.value for cell in operands)
        scope = ".".join(context.scopes)
        engine = COMPILED if self.compiled else PLAIN
        return Op(name, site, engine, inputs, scope=scope, function=function)

    def _record(
        self,
        op: Op,
        operands: Sequence[Cell],
        results: Sequence[Tensor],
        pull_back: Pullback,
        step: Step | None = None,
    ) -> list[Cell]:
        cells = [Cell(array, values.measure(self.recorder, array)) for array in results]
        if step and step.custom and not all(cell.value.finite for cell in cells):
            body = self._inside(step, lambda *given: step.kernel.forward(given, False), operands)
            for cell, inner in zip(cells, body, strict=False):
                cell.value.inner = inner.value
        op.iterations = self._iterations
        self.ops.append(op.produce(tuple(cell.value for cell in cells)))
        has_slope = op.name not in _NO_SLOPE and any(value.tracked for value in op.inputs)
        if self._nodes is not None and has_slope:
            for value in op.outputs:
                value.tracked = value.floating
            self._nodes.append(Node(op, operands, cells, pull_back, step))
        return cells

    def _differentiate(self, marker: Equation, known: dict[Slot, Cell]) -> list[Cell]:
        derivation, parts = marker.derivation, marker.parts
        assert derivation is not None
        if self._nodes is not None or marker not in self.variables:
            raise Lost("it computes gradients inside another transformation")
        if derivation.tape is None:
            raise Lost("it uses shard_map, pmap or mutable arrays, which are not looked into")
        if marker not in _tapes:
            _tapes[marker] = Program.of(derivation.jaxpr, Context(marker.frames))
        given = zip(self._read(parts.targets, known), self.variables[marker], strict=True)
        targets = [self._target(cell, variable) for cell, variable in given]
        others, seeds = self._read(parts.others, known), self._read(parts.seeds, known)
        compiled, self.compiled, self._nodes = self.compiled, not derivation.eager, []
        results = self.run(_tapes[marker], [*targets, *others], None)
        nodes, self._nodes, self.compiled = self._nodes, None, compiled

        call = Pass(self.locator.site(marker.frames, self.caller), [c.value for c in results])
        sums = Sums(self.recorder)
        for result, seed in zip(results, seeds, strict=True):
            if result.value.tracked:
                sums.add(result, seed.array)
        # A cotangent that is computed by hand stands for the rest of the loss.
        call.roots += [seed.value for seed in seeds if not seed.value.finite]
        for node, got, backward in sums.pull_back(nodes, self._carried):
            call.ops.append(backward)
            if not all(gradient.finite for gradient in backward.outgoing if gradient):
                for position, gradient in self._inside_rule(node, got).items():
                    backward.outgoing[position] = gradient
        found, gradients = [], []
        for target, slot in zip(targets, marker.outputs, strict=True):
            total = sums.pop(target)
            array = total.array if total else np.zeros(slot.aval.shape, slot.aval.dtype)
            found.append(Cell(array, values.measure(self.recorder, array, norm=True)))
            if target.value.tracked:
                gradients.append(Gradient(target.value, found[-1].value if total else None))
        call.gradients, self._passes[marker] = gradients, call
        return found

    def _target(self, cell: Cell, variable: Variable) -> Cell:
        value = cell.value if cell.value.held else values.measure(self.recorder, cell.array)
        producer = None if value.finite else value.producer
        tracked = value.floating and variable.trainable
        return Cell(
            cell.array, replace(value, variable=variable, tracked=tracked, producer=producer)
        )
