"""Editing the `FunctionDef` of a copy."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from .. import internals
from ..internals import Operation, Tensor
from .notes import Definition


class Draft:
    def __init__(self, name: str, definition: Definition | None = None) -> None:
        self.name = name
        self.proto = internals.function_definition(name)
        for attr in internals.SWAP_ATTRS:
            self.proto.attr.pop(attr, None)
        #: The tensors that have been added, by what they were made for.
        self.made: dict[object, str] = {}
        self._serial = itertools.count()
        self._nodes: dict[Operation, Any] = {}
        self._arguments: dict[int, str] = {}
        if definition is not None:
            # Names may have been changed on the way into the function, but not the order.
            self._nodes = dict(zip(definition.ops, self.proto.node_def, strict=True))
            names = (argument.name for argument in self.proto.signature.input_arg)
            self._arguments = dict(zip(map(id, definition.inputs), names, strict=True))

    def node_of(self, op: Operation) -> Any:
        node = self._nodes[op]
        if node.op.removeprefix("Stateless").removeprefix("Stateful") not in op.type:
            raise RuntimeError(f"{self.name} has {node.op} where {op.type} was traced")
        return node

    def name_of(self, tensor: Tensor) -> str:
        if id(tensor) in self._arguments:
            return self._arguments[id(tensor)]
        node, index = self.node_of(tensor.op), tensor.value_index
        for output in internals.op_definition(node.op).output_arg:
            count = 1
            if output.number_attr:
                count = node.attr[output.number_attr].i
            elif output.type_list_attr:
                count = len(node.attr[output.type_list_attr].list.type)
            if index < count:
                return f"{node.name}:{output.name}:{index}"
            index -= count
        raise RuntimeError(f"{self.name} does not compute {tensor.name}")

    def bodies_of(self, node: Any) -> list[Any]:
        if "branches" in node.attr:
            return list(node.attr["branches"].list.func)
        names = ("f", "body", "then_branch", "else_branch")
        return [node.attr[name].func for name in names if name in node.attr]

    def add_node(self, kind: str, inputs: Sequence[str], after: str | None = None) -> Any:
        controls = [f"^{after}"] if after else []
        return self.proto.node_def.add(name=self._fresh(), op=kind, input=[*inputs, *controls])

    def compute(self, kind: str, inputs: Sequence[str], **attrs: Any) -> str:
        """Add an op with one output. Its attributes are dtypes and integers."""
        node = self.add_node(kind, inputs)
        for name, value in attrs.items():
            if isinstance(value, int):
                node.attr[name].i = value
            else:
                node.attr[name].type = value.as_datatype_enum
        return f"{node.name}:{internals.op_definition(kind).output_arg[0].name}:0"

    def cast(self, tensor: str, old: Any, new: Any) -> str:
        return tensor if old == new else self.compute("Cast", [tensor], SrcT=old, DstT=new)

    def constant(self, integers: int | list[int]) -> str:
        name = self.compute("Const", [], dtype=tf.int32)
        proto = tf.make_tensor_proto(integers, tf.int32)
        self.proto.node_def[-1].attr["value"].tensor.CopyFrom(proto)
        return name

    def add_call(
        self, name: str, inputs: Sequence[tuple[str, int]], results: Sequence[int]
    ) -> list[str]:
        node = self.add_node("PartitionedCall", [tensor for tensor, _ in inputs])
        node.attr["f"].func.name = name
        node.attr["Tin"].list.SetInParent()
        node.attr["Tin"].list.type.extend(dtype for _, dtype in inputs)
        return [tensor for tensor, _ in self.extend_outputs(node, results)]

    def extend_outputs(self, node: Any, dtypes: Sequence[int]) -> list[tuple[str, int]]:
        types = node.attr["T" if node.op in internals.LOOPS else "Tout"].list.type
        start = len(types)
        types.extend(dtypes)
        node.attr.pop(internals.RESULT_SHAPES, None)
        return [(f"{node.name}:output:{start + i}", dtype) for i, dtype in enumerate(dtypes)]

    def pass_through(
        self, node: Any, tensors: Sequence[str], dtypes: Sequence[int], shapes: Sequence[Any]
    ) -> list[str]:
        """Give a call, loop or branch further inputs that come out again."""
        data = [name for name in node.input if not name.startswith("^")]
        node.input[:] = [*data, *tensors, *node.input[len(data) :]]
        if "Tin" in node.attr:
            node.attr["Tin"].list.type.extend(dtypes)
        if "output_shapes" in node.attr and node.attr["output_shapes"].list.shape:
            node.attr["output_shapes"].list.shape.extend(shape.as_proto() for shape in shapes)
        return [tensor for tensor, _ in self.extend_outputs(node, dtypes)]

    def add_arguments(self, dtypes: Sequence[int]) -> list[str]:
        self.proto.attr.pop(internals.ARGUMENT_SHAPES, None)
        add = self.proto.signature.input_arg.add
        return [add(name=self._fresh(), type=dtype).name for dtype in dtypes]

    def add_scalar(self, dtype: Any) -> str:
        """One more argument. The others keep their shapes, and so their optimisations."""
        if internals.ARGUMENT_SHAPES in self.proto.attr:
            self.proto.attr[internals.ARGUMENT_SHAPES].list.shape.add()
        add = self.proto.signature.input_arg.add
        return str(add(name=self._fresh(), type=dtype.as_datatype_enum).name)

    def add_results(self, results: Sequence[tuple[str, int]]) -> None:
        for tensor, dtype in results:
            name = self.proto.signature.output_arg.add(name=self._fresh(), type=dtype).name
            self.proto.ret[name] = tensor

    def must_run(self, node_name: str | None) -> None:
        self.proto.signature.is_stateful = True
        self.proto.signature.control_output.append(node_name)
        self.proto.control_ret[node_name] = node_name

    def _fresh(self) -> str:
        return f"gradscope_{next(self._serial)}"
