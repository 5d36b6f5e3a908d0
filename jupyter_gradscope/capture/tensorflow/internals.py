"""Every private TensorFlow and Keras API that this back end relies on.

Other files name a private module, class or attribute only through this one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import random
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.core.framework import function_pb2
from tensorflow.core.function.polymorphism import function_cache
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.client import session
from tensorflow.python.distribute import distribute_lib, mirrored_run
from tensorflow.python.eager import backprop, context, execute, imperative_grad, record
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    polymorphic_function,
    tracing_compilation,
)
from tensorflow.python.framework import (
    auto_control_deps_utils,
    composite_tensor_gradient,
    constant_op,
    dtypes,
    errors_impl,
    op_callbacks,
    op_def_registry,
    ops,
    tensor_shape,
    tensor_util,
)
from tensorflow.python.ops import (
    gen_resource_variable_ops,
    gradients_util,
    handle_data_util,
    resource_variable_ops,
    script_ops,
)
from tensorflow.python.ops.parallel_for import control_flow_ops as vectorizing
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.saved_model import save_context
from tensorflow.python.training import optimizer as v1_optimizer
from tensorflow.python.types import distribute as distribute_types
from tensorflow.python.util import nest, tf_stack

from ...source import is_own

Tensor = Any
Operation = Any
Graph = Any

EagerTensor: Any = ops.EagerTensor
ResourceVariable: Any = resource_variable_ops.BaseResourceVariable
DistributedValues: Any = distribute_types.DistributedValues
FunctionDef: Any = function_pb2.FunctionDef

# What is replaced during a check, as (owner, attribute).
RUN_OP = pywrap_tfe, "TFE_Py_FastPathExecute"
RUN_CONVERTED_OP = pywrap_tfe, "TFE_Py_Execute"
MAKE_EAGER_CONSTANT = constant_op, "convert_to_eager_tensor"
MAKE_GRAPH_CONSTANT = ops, "_create_graph_constant"
MAKE_GRAPH_OP = ops.Graph, "_create_op_internal"
VARIABLE_HANDLE = ResourceVariable, "handle"
EAGER_TENSOR_BASE = ops._EagerTensorBase
TAPE_OP = execute, "record_gradient"
TAPE_FUNCTION = record, "record_operation"
TAPE_GRADIENT = imperative_grad, "imperative_grad"
TAPE_OPEN = backprop.GradientTape, "_push_tape"
TAPE_CLOSE = backprop.GradientTape, "_pop_tape"
GRAPH_GRADIENT = gradients_util, "_GradientsHelper"
GRAPH_GRADIENT_RULE = ops, "get_gradient_function"
VECTORIZE = vectorizing, "_pfor_impl"
VECTORIZE_TENSOR = pfor.PFor, "_add_conversion"
TRACE_FUNCTION = tracing_compilation, "_maybe_define_function"
DEFINE_FUNCTION = atomic_function, "from_func_graph"
CALL_FUNCTION = atomic_function.AtomicFunction, "call_flat"
RUN_FUNCTION = context.Context, "call_function"
RUN_SESSION = session.BaseSession, "run"
RUN_REPLICAS = mirrored_run, "_call_for_each_replica"
MERGE_REPLICAS = mirrored_run._MirroredReplicaContext, "_merge_call"
REDUCE_REPLICAS = distribute_lib.StrategyExtendedV2, "batch_reduce_to"
GATHER_REPLICAS = distribute_lib.StrategyExtendedV2, "_batch_gather_to"

executing_eagerly: Callable[[], bool] = context.executing_eagerly
default_graph: Callable[[], Graph] = ops.get_default_graph
op_definition: Callable[[str], Any] = op_def_registry.get
is_taped: Callable[[Sequence[Tensor]], bool] = record.should_record_backprop
not_taping = record.stop_recording
any_tape_is_open: Callable[[], bool] = record.could_possibly_record
is_saving: Callable[[], bool] = save_context.in_save_context
add_op_callback = op_callbacks.add_op_callback
remove_op_callback = op_callbacks.remove_op_callback
taped_gradient_rule = backprop._gradient_function
set_taped_gradient_rule = pywrap_tfe.TFE_Py_RegisterGradientFunction


@dataclasses.dataclass(frozen=True)
class OptimizerFamily:
    """Where one generation of optimizers keeps what an update is read from."""

    module: str
    cls: str
    apply: str
    #: Whether `apply` takes (gradient, variable) pairs rather than two lists.
    pairs: bool = True
    #: The method that multiplies the loss by the loss scale.
    scale_loss: str | None = None
    #: Whether it skips updates that are not finite, and whether it gets gradients still scaled.
    skips: bool = False
    unscales: bool = False


_KERAS, _TF_KERAS = "keras.src.optimizers.", "tf_keras.src."
_TF_KERAS_SCALERS = _TF_KERAS + "mixed_precision.loss_scale_optimizer"
OPTIMIZER_FAMILIES = (
    OptimizerFamily(_KERAS + "base_optimizer", "BaseOptimizer", "apply", False, "scale_loss"),
    OptimizerFamily(
        _KERAS + "loss_scale_optimizer",
        "LossScaleOptimizer",
        "apply",
        False,
        "scale_loss",
        skips=True,
        unscales=True,
    ),
    OptimizerFamily(_TF_KERAS + "optimizers.optimizer", "_BaseOptimizer", "apply_gradients"),
    OptimizerFamily(_TF_KERAS + "optimizers.legacy.optimizer_v2", "OptimizerV2", "apply_gradients"),
    *(
        OptimizerFamily(_TF_KERAS_SCALERS, cls, "apply_gradients", True, "get_scaled_loss", True)
        for cls in ("LossScaleOptimizer", "LossScaleOptimizerV3")
    ),
    OptimizerFamily(v1_optimizer.__name__, "Optimizer", "apply_gradients"),
)
#: Methods that get the gradients once they are clipped: (module, class, method, pairs).
CLIPPED_STEPS = (
    ("keras.src.backend.tensorflow.optimizer", "TFOptimizer", "_backend_update_step", False),
    (_TF_KERAS + "optimizers.optimizer", "Optimizer", "_internal_apply_gradients", True),
)


def keras_runs_on_tensorflow() -> bool:
    from keras.src.backend import config

    return bool(config.backend() == "tensorflow")


def host_array(tensor: Tensor) -> Any:
    """The numbers of an eager tensor, not copied if it is on the host."""
    return tensor._numpy()


def untaped_alias(tensor: Tensor) -> Tensor:
    """The same buffer under a new identity, which keeps no tape entry alive."""
    return tensor._copy_nograd(device_name=tensor.device)


def handle_of(variable: Any) -> Tensor:
    """What ops take in order to read or write a variable."""
    return variable._ref() if hasattr(variable, "_ref") else variable.handle


def unwatched_handle(variable: Any) -> Tensor:
    """A check that saw the handle being asked for would count the variable among the cell's."""
    handle = vars(variable).get("_handle")
    return variable.handle if handle is None else handle


def is_variable_itself(variable: Any) -> bool:
    """False while it is being built, and for the stand-in that a write returns."""
    is_result = isinstance(variable, resource_variable_ops._UnreadVariable)
    return hasattr(variable, "_trainable") and not is_result


def replica_index() -> int:
    """Asked in a replica's thread."""
    return int(distribute_lib.get_replica_context()._replica_id)


def mirror_of(handle: Tensor) -> Any:
    """The distributed variable of which this is one replica's copy, once that has been built."""
    container = getattr(handle, "_distributed_container", None)
    return container and container()


def copies_of(thing: Any) -> Sequence[Any]:
    """The replicas' parts of a distributed value; anything else stands for itself."""
    return (
        vars(thing).get("_values", (thing,)) if isinstance(thing, DistributedValues) else (thing,)
    )


def first_copy(thing: Any) -> Any:
    return copies_of(thing)[0]


def stored_type(handle: Tensor) -> Any:
    """The dtype of the one tensor behind a graph's resource handle, if that is known."""
    data = handle_data_util.get_resource_handle_data(handle)
    return data.shape_and_type[0].dtype if data.is_set and len(data.shape_and_type) == 1 else None


def stored_shape(handle: Tensor) -> Any:
    if handle.dtype != dtypes.resource:  # a variable of the oldest kind
        return handle.shape
    data = handle_data_util.get_resource_handle_data(handle)
    return tensor_shape.TensorShape(data.shape_and_type[0].shape)


def eager_scope() -> str:
    return str(context.context().scope_name)


def describe_status(error: BaseException) -> str:
    """`Type: message` for the exception that a failed op is about to become."""
    code = getattr(error, "code", None)
    if isinstance(code, int):
        kind = errors_impl.exception_type_from_error_code(code).__name__
        return f"{kind}: {getattr(error, 'message', error)}"
    return f"{type(error).__name__}: {error}"


def is_op_failure(error: BaseException) -> bool:
    return type(error).__name__ == "_NotOkStatusException" or isinstance(error, errors_impl.OpError)


def reword(error: Any, unwanted: re.Pattern[str]) -> None:
    """Remove something from the message of a failed op."""
    error._message = unwanted.sub("", error.message)


class CustomCall(NamedTuple):
    """A call of a function that is decorated with `custom_gradient`."""

    body: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    #: The tensors that the body returned.
    returned: list[Tensor]
    reads_variables: bool

    @property
    def is_recomputation(self) -> bool:
        return getattr(self.body, "__qualname__", "").startswith("recompute_grad.")

    @property
    def is_collective(self) -> bool:
        """A replica's `all_reduce` or `all_gather`, which cannot run without the others."""
        return bool(getattr(self.body, "__module__", None) == distribute_lib.__name__)

    @property
    def name(self) -> str:
        if self.is_collective:
            return "all_gather" if "all_gather" in self.body.__qualname__ else "all_reduce"
        return "recompute_grad" if self.is_recomputation else str(self.body.__name__)

    @property
    def results(self) -> int:
        return len(self.returned)


def custom_gradient_call(frame: FrameType | None) -> CustomCall | None:
    """The call that is about to tell the tapes of itself, if our nearest caller is one."""
    while frame is not None and is_own(frame.f_code.co_filename):
        frame = frame.f_back
    if not frame or frame.f_code.co_name not in ("_eager_mode_decorator", "_graph_mode_decorator"):
        return None
    own = frame.f_locals
    returned = composite_tensor_gradient.get_flat_tensors_for_gradients(nest.flatten(own["result"]))
    return CustomCall(own["f"], own["args"], own["kwargs"], returned, bool(own["variables"]))


def taker_of_gradient(frame: FrameType | None) -> str | None:
    """The part of TensorFlow that is taking a tape's gradient for its own ends, if one is."""
    while frame is not None and (
        is_own(frame.f_code.co_filename) or frame.f_globals.get("__name__") == backprop.__name__
    ):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__")) if frame else ""
    package, _, name = module.rpartition(".")
    is_inner = name in ("forwardprop", "custom_gradient", "script_ops")
    return name if is_inner and package.startswith("tensorflow.") else None


def hidden_from_op_tracebacks(folder: str) -> contextlib.AbstractContextManager[object]:
    """Keep a folder's frames out of the stacks that errors in a graph cite."""

    class Filter(tf_stack.StackTraceFilter):  # type: ignore[misc]
        def get_filtered_filenames(self) -> frozenset[str]:
            inherited = self.parent.get_filtered_filenames() if self.parent else ()
            return frozenset([*inherited, *map(str, Path(folder).rglob("*.py"))])

    return Filter()


def autograph_lines() -> dict[tuple[str, int], tuple[str, int, str]]:
    """From lines of the generated code now running to the lines that they were made from."""
    mappers = tf_stack._source_mapper_stacks[threading.get_ident()]
    return dict(mappers[-1].get_effective_source_map()) if mappers else {}


@contextlib.contextmanager
def detached_eager_mode() -> Iterator[None]:
    """Run ops at once, whatever is being built, and off the user's stream of op seeds."""
    own = context.context()
    stream = vars(own).get("_rng")
    if stream is not None:
        own._rng = random.Random(-1)
    try:
        with context.eager_mode():
            yield
    finally:
        if stream is not None:
            own._rng = stream


def constant_of(tensor: Tensor) -> Any:
    """The numbers of a `Const` op. Asking `get_static_value` would forbid feeding it."""
    return tensor_util.MakeNdarray(tensor.op.get_attr("value"))


def feed_initializer(run: Callable[..., Any], variable: Any, content: Any) -> None:
    """Write to a `Session`'s variable with no new op, as its graph may be finalized."""
    initializer = variable.initializer
    value, forbidden = initializer.inputs[1], initializer.graph._unfeedable_tensors
    was_forbidden = value in forbidden
    forbidden.discard(value)
    try:
        run(initializer, {value: content})
    finally:
        if was_forbidden:
            forbidden.add(value)


def is_stateful(op: Operation) -> bool:
    return bool(op._is_stateful)


def in_v1_control_flow(op: Operation) -> bool:
    """A call of a compiled function has a context too, which is neither kind."""
    around = op._control_flow_context
    return around is not None and bool(around.IsCondContext() or around.IsWhileContext())


def written_resources(op: Operation) -> list[Tensor]:
    return list(auto_control_deps_utils.get_read_write_resource_inputs(op)[1])


def read_only_arguments(graph: Graph) -> set[int]:
    return set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))


def with_own_cache(options: Any, caches: dict[int, Any]) -> Any:
    """Tracing options whose traces go to a cache of ours rather than to the function's."""
    theirs = options.function_cache
    _, ours = caches.setdefault(id(theirs), (theirs, function_cache.FunctionCache()))
    return dataclasses.replace(options, function_cache=ours)


def function_definition(name: str) -> Any:
    return context.context().get_function_def(name)


def add_function(definition: Any) -> None:
    context.context().add_function_def(definition)


def remove_function(name: str) -> None:
    context.context().remove_function(name)


def run_function(name: str, inputs: Sequence[Tensor], count: int) -> list[Tensor]:
    return list(context.context().call_function(name.encode(), list(inputs), count) or ())


def has_accelerator() -> bool:
    return any(each.device_type != "CPU" for each in context.context().list_physical_devices())


def can_nest_calls() -> bool:
    """A sink takes up one of the threads that run graphs, so it needs another to run one itself."""
    threads = context.context().inter_op_parallelism_threads
    count = threads or int(os.environ.get("TF_NUM_INTEROP_THREADS", 0)) or os.cpu_count()
    return bool(count != 1)


def read_variables(handles: list[Tensor], type_numbers: list[int]) -> list[Tensor]:
    """With one op, of which no tape hears. Each tensor shares its variable's buffer."""
    attrs = "N", len(handles), "dtypes", type_numbers
    run = execute.quick_execute
    return list(run(b"_ReadVariablesOp", len(handles), handles, attrs, context.context()))


def empty_handle(dtype: Any, shape: Any, device: str) -> Tensor:
    """A variable that nobody else knows of, without a value."""
    with ops.device(device):
        name = context.anonymous_name()
        return gen_resource_variable_ops.var_handle_op(dtype, shape, shared_name=name)


def new_handle(content: Tensor, device: str) -> Tensor:
    handle = empty_handle(content.dtype, content.shape, device)
    with ops.device(device):
        gen_resource_variable_ops.assign_variable_op(handle, content)
    return handle


def tape_behind(tape: Any) -> Any:
    """What a `GradientTape` that has been opened passes to the gradient call."""
    return tape._tape


def register_sink(receive: Callable[[list[Tensor]], None]) -> tuple[str, object]:
    """The token by which an `EagerPyFunc` node calls `receive`, valid while the object lives."""
    sink = _Sink(receive)
    return script_ops._py_funcs.insert(sink), sink


class _Sink(script_ops.EagerFunc):  # type: ignore[misc]
    def __init__(self, receive: Callable[[list[Tensor]], None]) -> None:
        self._receive = receive

    def __call__(self, device: str, token: str, tensors: list[Tensor]) -> None:
        with context.eager_mode():
            self._receive(tensors)


def stored_dtype(variable: Any) -> Any:
    """A mixed-precision wrapper gives its `dtype` as that of the computation."""
    return vars(variable).get("_variable", variable)._dtype


CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
LOOPS = {"While", "StatelessWhile"}
BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
#: Autograph turns a loop over a dataset into a scan that a reduction drives.
DATASET_LOOPS = {"ScanDataset", "ReduceDataset"}


def callees(op: Operation) -> list[str]:
    """The functions whose ops a call, loop or branch runs; a loop's condition is left out."""
    kind = op.type
    if kind in CALLS or kind in DATASET_LOOPS:
        return [op.get_attr("f").name]
    if kind in LOOPS:
        return [op.get_attr("body").name]
    if kind in ("If", "StatelessIf"):
        return [op.get_attr("then_branch").name, op.get_attr("else_branch").name]
    return [branch.name for branch in op.get_attr("branches")] if kind in BRANCHES else []


def attrs_of(op: Operation, names: Sequence[str]) -> dict[str, Any]:
    return {name: op.get_attr(name) for name in names}


def compiles(function_attrs: Any) -> bool:
    flag = (function_attrs or {}).get("_XlaMustCompile")
    return bool(getattr(flag, "b", flag))


ARGUMENT_SHAPES, RESULT_SHAPES = "_input_shapes", "_output_shapes"
SWAP_ATTRS = (
    "api_implements",
    "api_preferred_device",
    "forward_function_name",
    "backward_function_name",
)


def is_swappable(function_attrs: Any) -> bool:
    """On a GPU, Grappler runs cuDNN's kernel in the place of tf_keras's LSTM and GRU."""
    return SWAP_ATTRS[0] in (function_attrs or {}) and bool(context.num_gpus())


def builds_a_dataset() -> bool:
    """Whether the graph being traced, or one around it, is a step of an input pipeline."""
    graph = None if executing_eagerly() else default_graph()
    while graph is not None:
        name = str(getattr(graph, "name", ""))
        if name.startswith("Dataset_") and not name.startswith(("Dataset_scan", "Dataset_reduce")):
            return True
        graph = getattr(graph, "outer_graph", None)
    return False


def element_count(tensor: Tensor) -> int:
    return int(tensor._num_elements() if type(tensor) is EagerTensor else tensor.size)


def update_slice(buffer: Tensor, update: Tensor, start: Tensor) -> Tensor:
    return gen_xla_ops.xla_dynamic_update_slice(buffer, update, [start])


def padded_to_bound(vector: Tensor) -> Tensor:
    return gen_xla_ops.xla_remove_dynamic_dimension_size(vector, 0)


def registered_name(function: Any) -> str:
    """The name by which the runtime knows a concrete or atomic function."""
    return str(function.name.decode())


def forget_traces() -> None:
    """Drop the graphs of every live `tf.function`, and autograph's converted code."""
    autograph_api._TRANSPILER._cache._cache.clear()
    for thing in gc.get_objects():
        if type(thing) is polymorphic_function.Function:
            thing._function_cache.clear()


def variable_behind(weight: Any) -> Any:
    """A Keras 3 weight's `tf.Variable`; its public `value` may be a cast of it."""
    return vars(weight).get("_value")


def input_of(dataset: Any) -> Any:
    return dataset._input_dataset


def mapped_function(dataset: Any) -> Any:
    return dataset._map_func.function


def batch_size(dataset: Any) -> int:
    return int(dataset._batch_size)
