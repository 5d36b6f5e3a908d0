"""Which op each node of the autograd graph belongs to.

One call may make several nodes. The marks live in the nodes' own metadata, so they last exactly
as long as the graph and keep none of it alive.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ....trace import Op
from .. import internals
from ..internals import Node

#: Where a tensor's gradient goes: a node and its input, or the leaf tensor itself.
Edge = tuple[Node, int] | Tensor | None


@dataclass(slots=True)
class Mark:
    op: Op
    #: PyTorch 2.13 frees nodes that Python has seen by recursion, and a long chain overflows the
    #: stack. Held here too, they are freed through Python's containers, which bound the depth.
    following: tuple[tuple[Node, int], ...]
    #: From the node's incoming gradients to the op's outputs.
    entries: dict[int, int] = field(default_factory=dict)
    #: From the node's outgoing gradients to the op's inputs.
    exits: dict[int, int] = field(default_factory=dict)


def edge_of(operand: object) -> Edge:
    if not isinstance(operand, Tensor):
        return None
    tensor = internals.unbatch(operand)
    if not tensor.requires_grad:
        return None
    try:
        node = tensor.grad_fn
    except RuntimeError:  # a view that may no longer be used: the user's own op will say so
        return None
    return tensor if node is None else (node, tensor.output_nr)


class Marks:
    def __init__(self) -> None:
        self._key = object()

    def of(self, node: Node) -> Mark | None:
        return node.metadata.get(self._key)  # type: ignore[no-any-return]

    def put(self, node: Node, op: Op) -> Mark:
        mark = node.metadata[self._key] = Mark(op, node.next_functions)
        return mark

    def mark_call(
        self, op: Op, results: Sequence[Tensor], edges: Sequence[Edge], first_node: int
    ) -> None:
        """Mark the nodes, numbered from `first_node`, between an op's results and its operands."""
        #: None for the nodes of the operands: each thread numbers its own, so an older node may
        #: have a higher number.
        marks: dict[Node, Mark | None] = {}
        pending: list[Mark] = []
        operands: dict[object, list[int]] = {}
        for position, edge in enumerate(edges):
            if type(edge) is tuple:
                marks[edge[0]] = None
                operands.setdefault(edge, []).append(position)
            elif edge is not None:
                operands.setdefault(id(edge), []).append(position)

        def visit(node: Node) -> Mark | None:
            if node in marks or type(node) is internals.AccumulateGrad:
                return marks.get(node)
            if internals.node_number(node) < first_node or self.of(node):
                return None
            mark = marks[node] = self.put(node, op)
            pending.append(mark)
            return mark

        for position, result in enumerate(results):
            edge = edge_of(result)
            if isinstance(edge, tuple) and (mark := visit(edge[0])):
                mark.entries[edge[1]] = position
        while pending:
            mark = pending.pop()
            for index, edge in enumerate(mark.following):
                if edge[0] is None or visit(edge[0]):
                    continue
                if positions := operands.get(edge) or operands.get(_leaf_at(edge[0])):
                    if len(positions) > 1:  # `x * x` has one edge for two operands
                        used = mark.exits.values()
                        positions = [p for p in positions if p not in used] or positions
                    mark.exits[index] = positions[0]

    def mark_refreshed_view(self, op: Op, tensor: Tensor) -> None:
        """A view gets a new node once its base has been written."""
        edge = edge_of(tensor) if torch.is_grad_enabled() else None
        if isinstance(edge, tuple) and self.of(edge[0]) is None:
            mark = self.put(edge[0], op)
            mark.entries[edge[1]] = 0
            mark.exits[0] = 1


def _leaf_at(node: Node) -> int | None:
    """The id of the leaf whose gradient this node takes."""
    # Autocast casts a weight once and then reuses the cast, which hides the weight.
    behind = node.next_functions[0][0] if internals.is_cast(node) else node
    return id(behind.variable) if isinstance(behind, internals.AccumulateGrad) else None


def nodes_below(roots: Sequence[Node]) -> list[Node]:
    seen = dict.fromkeys(roots)
    pending = list(seen)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in seen:
                seen[node] = None
                pending.append(node)
    return list(seen)
