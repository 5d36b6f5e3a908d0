"""Records each gradient call, by hooking every node of its graph for as long as it runs."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ....trace import BackwardOp, Gradient, Op, Pass, Value
from .. import internals, measure
from ..catalogue import neutral, snake_case
from ..engine import engine_for
from ..hooks.layer import Hooks
from ..hooks.tracer import Args, Keywords, Proceed
from ..internals import Node
from . import graph
from .kept import HeldTensor
from .values import Values, is_anchor

Gradients = Sequence[Tensor | None]
#: Their backward passes on the very numbers that it got, which need no second probe.
_SAME_GRADIENT = {"reshape", "transpose"}


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


class Backward:
    def __init__(self, hooks: Hooks, values: Values, marks: graph.Marks) -> None:
        self._hooks = hooks
        self._recorder = hooks.recorder
        self._guarded = hooks.guarded
        self._values = values
        self._marks = marks
        #: The running call. A reentrant checkpoint starts another inside it, which joins it.
        self._call: Pass | None = None
        self._results: list[Gradient] = []
        self._ops: dict[Op, BackwardOp] = {}
        #: Small gradients, whose norms are taken together as the call ends.
        self._copied: list[tuple[Value, Tensor]] = []

    def run(self, proceed: Proceed, engine: Any, args: Args, kwargs: Keywords) -> Any:
        outermost, call = self._call is None, None
        try:
            with ExitStack() as hooks:
                self._guarded(self._begin, hooks, args)
                call = self._call if outermost else None
                result = proceed(engine, args, kwargs)
                if call:
                    self._guarded(self._end, args, result)
        except BaseException:
            if call:
                self._guarded(self._end_in_error, call, args)
            raise
        if call:
            self._guarded(self._recorder.add_pass, call)
        return result

    def _begin(self, hooks: ExitStack, args: Args) -> None:
        roots, _, keep_graph, create_graph, *_ = args
        recorder = self._recorder
        nested = self._call is not None
        if self._call is None:
            site = recorder.sites.of(sys._getframe())
            scaler = self._hooks.scaler
            self._call = Pass(site, scale=scaler and scaler.get_scale(), final=not keep_graph)
            self._call.gradients = self._results = []
            hooks.callback(self._forget)
            recorder.sites.waiting = threading.get_ident(), sys._getframe(2)
            if recorder.tracing:
                self._call.roots = [self._values.read(x) for x in roots if isinstance(x, Tensor)]
        if not recorder.tracing:
            return
        # The mode is off while it handles `backward`, but hand-written rules run in there.
        if internals.push_mode(self._hooks):
            hooks.callback(internals.remove_mode, self._hooks)
        edges = [graph.edge_of(x) if isinstance(x, Tensor) else (x.node, 0) for x in roots]
        nodes = graph.nodes_below([edge[0] for edge in edges if isinstance(edge, tuple)])
        marks = {n: self._marks.of(n) for n in nodes if type(n) is not internals.AccumulateGrad}
        if unseen := [node for node, mark in marks.items() if mark is None]:
            marks |= self._mark_unseen(unseen)
        handles: list[RemovableHandle] = []
        hooks.callback(_remove, handles)
        for node in nodes:
            if (mark := marks.get(node)) is None:
                leaf = node.variable
                known = self._values.find(leaf)
                if nested and known and known.producer and known.producer.name == "identity":
                    continue  # a checkpoint's own copy of its input
                if known and is_anchor(known):
                    continue
                hook = functools.partial(self._guarded, self._reach_leaf, leaf)
                handles.append(node.register_prehook(hook))
            elif mark.entries or mark.exits or create_graph:
                hook = functools.partial(self._guarded, self._pass_node, mark, create_graph)
                handles.append(node.register_hook(hook))
        for edge in edges:
            if isinstance(edge, Tensor):  # a loss that is itself a leaf
                self._results.append(Gradient(self._values.read(edge), Value.of_number(1)))

    def _forget(self) -> None:
        self._call = self._recorder.sites.waiting = None
        self._results = []
        self._ops.clear()

    def _end(self, args: Args, result: Gradients | None) -> None:
        """`autograd.grad` returns its gradients; `backward` has passed them to the leaves."""
        assert self._call is not None
        if result and self._recorder.tracing:
            for target, gradient in zip(args[4], result, strict=True):
                if isinstance(target, Tensor):
                    self._add_result(target, gradient)
        self._probe_norms()

    def _end_in_error(self, call: Pass, args: Args) -> None:
        """What ran, and what was asked for, may explain the exception."""
        if self._recorder.tracing:
            targets = (target for target in args[4] if isinstance(target, Tensor))
            asked = (Gradient(self._values.read(target), None) for target in targets)
            call.gradients = [*call.gradients, *asked]
        self._probe_norms()
        self._recorder.add_pass(call)

    def _probe_norms(self) -> None:
        copied, self._copied = self._copied, []
        measure.probe_norms(copied)

    def _reach_leaf(self, leaf: Tensor, gradients: Gradients) -> None:
        if gradients[0] is not None:
            self._add_result(leaf, gradients[0])

    def _add_result(self, target: Tensor, gradient: Tensor | None) -> None:
        assert self._call is not None
        node = None if gradient is None else gradient.grad_fn
        if node is not None and self._marks.of(node) is None:
            # Under `create_graph`, the engine's own sum over the target's uses has a node too.
            self._record_derived(Op("add", self._call.site, engine_for(None), ()), [gradient], [])
        value = self._gradient(gradient)
        if value and isinstance(held := value.held, HeldTensor) and gradient is not None:
            # It becomes `.grad`, and is clipped or zeroed.
            if (copy := self._values.budget.copy(value, state=True)) is not None:
                self._copied.append((value, copy))
            else:
                alias = held.intact()
                alias = internals.unwrap(gradient).detach() if alias is None else alias
                measure.probe_norms([(value, alias)])
                self._values.budget.preserve(value, state=True)
        self._results.append(Gradient(self._values.read(target), value))

    def _gradient(self, tensor: Tensor | None, same_as: Value | None = None) -> Value | None:
        if tensor is None:
            return None
        return self._values.find(tensor) or self._values.add(tensor, same_as=same_as)

    def _pass_node(
        self, mark: graph.Mark, create_graph: bool, sent: Gradients, got: Gradients
    ) -> None:
        op = mark.op
        backward = self._ops.get(op)
        if backward is None:
            assert self._call is not None
            inputs = max(len(op.inputs) - 1, -1, *mark.exits.values()) + 1
            backward = self._ops[op] = BackwardOp(op, [None] * len(op.outputs), [None] * inputs)
            self._call.ops.append(backward)
        for index, position in mark.entries.items():
            backward.incoming[position] = self._gradient(got[index])
        plain = op.name in _SAME_GRADIENT and mark.entries and op.inputs and not op.custom
        behind = backward.incoming[0] if plain else None
        for index, position in mark.exits.items():
            if position >= len(backward.outgoing) or (tensor := sent[index]) is None:
                continue
            if (earlier := backward.outgoing[position]) and isinstance(earlier.held, HeldTensor):
                other = earlier.held.intact()
                if other is not None and not internals.is_wrapped(tensor):
                    tensor = tensor.detach() + other  # an operand that the call used twice
                    behind = None
            backward.outgoing[position] = self._gradient(tensor, behind)
        if self._values.budget.strained:
            received = [(backward.incoming[at], got[index]) for index, at in mark.entries.items()]
            self._values.budget.keep_if_spoiled(backward.outgoing, received)
        if create_graph:
            self._record_derived(op, sent, got)

    def _record_derived(self, op: Op, sent: Gradients, got: Gradients) -> None:
        """Gradients that will be differentiated again are the results of an op of their own."""
        results = [
            (tensor, value)
            for tensor in sent
            if tensor is not None and (value := self._gradient(tensor)) and value.producer is None
        ]
        if not results:
            return
        inputs = [value for tensor in got if (value := self._gradient(tensor))]
        inputs = [value for value in inputs if all(value is not v for _, v in results)]
        name = f"{op.name} backward"
        derived = Op(name, op.site, op.engine, (), scope=op.scope, derived_from=op)
        inputs += op.inputs
        pending = []
        for position, (tensor, _) in enumerate(results):
            edge = graph.edge_of(tensor)
            if isinstance(edge, tuple):
                mark = self._marks.of(edge[0]) or self._marks.put(edge[0], derived)
                if mark.op is derived:
                    mark.entries[edge[1]] = position
                    pending.append((edge[0], mark))
        while pending:
            node, mark = pending.pop()
            for index, (following, number) in enumerate(node.next_functions):
                if source := self._source_of(following, number, derived):
                    inputs += [source] * (source not in inputs)
                    mark.exits[index] = inputs.index(source)
                elif following is not None and self._marks.of(following) is None:
                    pending.append((following, self._marks.put(following, derived)))
        derived.inputs = tuple(inputs)
        self._recorder.add_op(derived.produce(tuple(value for _, value in results)))

    def _source_of(self, node: Node, number: int, besides: Op | None = None) -> Value | None:
        """The value whose gradient goes to this input of this node."""
        if isinstance(node, internals.AccumulateGrad):
            return self._values.read(node.variable)
        mark = self._marks.of(node) if node is not None else None
        if mark is None or mark.op is besides:
            return None
        if number in mark.entries:
            return mark.op.outputs[mark.entries[number]]
        # A node inside an op, such as the transpose in `linear`, stands for the operand behind it.
        return next((mark.op.inputs[i] for i in mark.exits.values() if mark.op.inputs), None)

    def _mark_unseen(self, unseen: list[Node]) -> dict[Node, graph.Mark]:
        """Nodes from before the check become ops that have a name but no operands or line."""
        assert self._call is not None
        marks = []
        for node in unseen:
            name = snake_case(type(node).__name__.partition("Backward")[0])
            op = Op(neutral(name), self._call.site, engine_for(None), (), attrs={"unseen": True})
            count = internals.gradient_count(node)
            op.produce(tuple(Value((), "unknown", tracked=True) for _ in range(count)))
            marks.append(self._marks.put(node, op))
            marks[-1].entries.update(enumerate(range(count)))
        for node, mark in zip(unseen, marks, strict=True):
            sources = [self._source_of(*edge) for edge in node.next_functions]
            mark.op.inputs = tuple(source or Value((), "unknown") for source in sources)
            mark.exits.update(enumerate(range(len(sources))))
        # Module hooks and writes through views add nodes that compute nothing.
        if any(mark.op.name not in ("as_strided", "reshape", "copy_slices") for mark in marks):
            self._recorder.add_blind_spot(
                "Part of the forward pass was not seen: it ran before the check, in another "
                "thread or as TorchScript. Its backward ops have names but no lines."
            )
        return dict(zip(unseen, marks, strict=True))
