"""Every private PyTorch API that we use. A missing one fails at import, before any hook is set."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import FrameType, FunctionType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode

from ...source import is_own
from ...source.scopes import frames_from

Node = Any

_C: Any = torch._C
_functorch = _C._functorch

#: (owner, attribute) of the functions that we wrap.
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
#: `Function.apply` ends here, even where the user bound it to a name before the check.
APPLY_FUNCTION = (_SingleLevelFunction, "apply")
#: Runs a custom function's backward rule.
APPLY_BACKWARD = (torch.autograd.function.BackwardCFunction, "apply")
COMPILER_MODULE = "torch._dynamo"
#: What `torch.compile` returns, from PyTorch 2.8 on and before.
_COMPILED_WRAPPERS = (".compile_wrapper", "._fn")

AccumulateGrad: Any = _C._functions.AccumulateGrad
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
is_wrapped: Callable[[Tensor], bool] = _functorch.is_functorch_wrapped_tensor
_is_legacy_batched: Callable[[Tensor], bool] = _functorch.is_legacy_batchedtensor
in_transform: Callable[[], bool] = _C._are_functorch_transforms_active
_mode_count, _mode_at = _C._len_torch_function_stack, _C._get_function_stack_at
_dispatch_modes = _C._len_torch_dispatch_stack
no_overrides: Callable[[], AbstractContextManager[object]] = _C.DisableTorchFunction
_NO_CHANGE = nullcontext()
#: Where `torch.func` is written.
TRANSFORMS_FOLDER = os.path.dirname(torch._functorch.__file__)
_CAST_NODE = _C._functions.ToCopyBackward0
_HANDLE_OVERRIDE = torch.overrides.handle_torch_function.__code__
#: The decorator through which reflected operators come.
_REFLECTED_OPERATOR = Tensor.__rsub__.__code__
_is_jit_tracing: Callable[[], bool] = _C._is_tracing
_TRACING_MODES = (_C._TorchDispatchModeKey.FAKE, _C._TorchDispatchModeKey.PROXY)
#: The packages that call `torch.compile` themselves, and cannot do without it.
_NEED_COMPILER = ("torch._higher_order_ops", "torch.export", "torch.nn.attention")
_MODULE_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_MODULE_GLOBALS = vars(torch.nn.modules.module)
_own_hooks = operator.itemgetter(*(f"_{name}" for name in _MODULE_HOOKS))
_global_hooks = operator.itemgetter(*(f"_global_{name}" for name in _MODULE_HOOKS))
_WIDENED = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def unobserved() -> AbstractContextManager[object]:
    """Hide our own ops from modes (ours too), tensor subclasses and `torch.func` transforms."""
    if not (in_transform() or _dispatch_modes()):
        return no_overrides()
    guards = ExitStack()
    for guard in (no_overrides, _C._DisableFuncTorch, _C._DisableTorchDispatch):
        guards.enter_context(guard())
    return guards


def no_autocast() -> AbstractContextManager[object]:
    return _C._DisableAutocast() if is_autocast_on() else _NO_CHANGE


def apply_function(function: type, *args: Any, **kwargs: Any) -> Any:
    return vars(_C._FunctionBase)["apply"].__get__(None, function)(*args, **kwargs)


def applies_directly() -> bool:
    """Whether `Function.apply` is the C function itself, and so never comes to `APPLY_FUNCTION`."""
    return vars(torch.autograd.Function)["apply"] is vars(_C._FunctionBase)["apply"]


def is_checkpoint(function: type) -> bool:
    return function.__name__ == torch.utils.checkpoint.CheckpointFunction.__name__


def is_cast(node: Node) -> bool:
    return type(node) is _CAST_NODE


def caller_of(frame: FrameType) -> FrameType:
    """The frame that made the call which a function mode, called by `frame`, is handling."""
    if (code := frame.f_code) is _HANDLE_OVERRIDE and frame.f_back and frame.f_back.f_back:
        frame = frame.f_back.f_back
        code = frame.f_code
    return (frame.f_back or frame) if code is _REFLECTED_OPERATOR else frame


def other_tracer() -> str:
    """The tracer that is recording this thread's ops, whose tensors may have no numbers."""
    if _is_jit_tracing():
        return "torch.jit.trace"
    if _dispatch_modes() and any(_C._get_dispatch_mode(key) is not None for key in _TRACING_MODES):
        return "a tracer such as torch.export"
    return ""


def is_built_module(thing: object) -> bool:
    """Whether `Module.__init__` has run."""
    return "_modules" in vars(thing)


def forget_unscaling(scaler: Any) -> None:
    """A stop between `unscale_` and `update` would make the next `unscale_` raise."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def node_number(node: Node) -> int:
    return int(node._sequence_nr())


def in_backward() -> bool:
    """Whether this thread is running a node of a backward pass."""
    return bool(_C._current_graph_task_id() != -1)


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """Of dense tensors; in a few kernels where they are of one dtype and on one accelerator."""
    return list(torch._foreach_norm(tensors, dtype=_WIDENED.get(tensors[0].dtype)))


def row_norms(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, 2, 1, dtype=_WIDENED.get(matrix.dtype))  # type: ignore[no-any-return]


def by_device_and_dtype(tensors: list[Tensor]) -> list[tuple[list[Tensor], list[int]]]:
    """Groups, each with its tensors' positions."""
    groups = _C._group_tensors_by_device_and_dtype([tensors], True) if tensors else {}
    return [(lists[0], positions) for lists, positions in groups.values()]


copy_alike: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    for group, positions in by_device_and_dtype(targets):
        torch._foreach_copy_(group, [sources[position] for position in positions])


def storage_key(tensor: Tensor) -> int:
    """The same for tensors that share memory; 0 for one that has none of its own."""
    try:
        return int(_C._storage_id(tensor))
    except RuntimeError:
        return 0


def is_same_view(one: Tensor, other: Tensor) -> bool:
    shared = storage_key(one) == storage_key(other) != 0
    return shared and one.dtype is other.dtype and one.is_set_to(other)


def _is_autocast_on_with_mps() -> bool:
    return bool(_C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps"))


is_autocast_on: Callable[[], bool] = (
    _is_autocast_on_with_mps if torch.backends.mps.is_built() else _C._is_any_autocast_enabled
)

#: A module's own, without a call of a method that the user may have overridden.
parameters_of: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffers_of: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
children_of: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_modules")


def modules_in(root: torch.nn.Module, name: str = "") -> list[tuple[str, torch.nn.Module]]:
    """As `named_modules` with duplicates, which the user may have overridden too."""
    found, pending = [], [(name, root)]
    while pending:
        found.append(pending.pop())
        path, module = found[-1]
        if children := module._modules:
            pending += [(f"{path}.{k}", m) for k, m in children.items() if m is not None][::-1]
    return found


def all_parameters(root: torch.nn.Module) -> list[Tensor]:
    return [p for _, m in modules_in(root) for p in m._parameters.values() if p is not None]


def is_stateless(module: torch.nn.Module) -> bool:
    return not (module._modules or module._parameters or module._buffers)


#: Of a class of modules.
functions_in_call: Callable[[type], Any] = operator.attrgetter("forward", "_call_impl", "__call__")


def runs_only_forward(module: torch.nn.Module) -> bool:
    """Whether a call of it is a call of PyTorch's own `forward`, and no more but for our hook."""
    own, base = vars(module), torch.nn.Module.__module__
    changed = "forward" in own or "_compiled_call_impl" in own
    if changed or has_hooks([own]):
        return False
    *functions, hook = functions_in_call(type(module))
    if not (isinstance(hook, FunctionType) and is_own(hook.__code__.co_filename)):
        return False
    homes = [getattr(f, "__globals__", {}).get("__name__") for f in (*functions, hook.__wrapped__)]  # type: ignore[attr-defined]
    return homes == [type(module).__module__, base, base]


def has_hooks(attributes: Sequence[dict[str, Any]]) -> bool:
    """Whether a call of any of the modules that have these attributes runs a hook."""
    return any(map(any, map(_own_hooks, attributes))) or any(_global_hooks(_MODULE_GLOBALS))


def without_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return {**vars(module), "_parameters": None}


def module_like(kind: type, attributes: dict[str, Any], parameters: dict[str, Any]) -> Any:
    """From what `without_parameters` gave."""
    module: Any = object.__new__(kind)
    vars(module).update(attributes, _parameters=parameters)
    return module


#: A leaf's hooks in which an optimizer may use its gradient up.
hooks_after_grad: Callable[[Tensor], object] = operator.attrgetter("_post_accumulate_grad_hooks")


def scale_of(scaler: Any) -> Tensor:
    """A loss scaler's factor, without the read-back of `get_scale`."""
    scale = getattr(scaler, "_scale", None)
    return torch.tensor(scaler.get_scale()) if scale is None else scale


def clipping_functions() -> list[tuple[object, str]]:
    """(owner, attribute) of the two halves of `clip_grad_norm_`, however that was imported."""
    owner = torch.nn.utils.clip_grad
    return [(owner, n) for n in ("_get_total_norm", "_clip_grads_with_norm_") if hasattr(owner, n)]


def default_device() -> torch.device:
    """PyTorch 2.6's `get_default_device` raises after `set_default_device(None)`."""
    setters: list[Any] = [mode for mode in _modes() if type(mode).__name__ == "DeviceContext"]
    return setters[-1].device if setters else torch.device(_C._get_default_device())


def default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    if device.type not in ("cuda", "xpu"):
        return None
    module = torch.get_device_module(device)
    current = module.current_device()  # which also makes the generators
    generator: torch.Generator = module.default_generators[
        current if device.index is None else device.index
    ]
    return generator


def default_generators() -> list[torch.Generator]:
    """Those of the devices that are in use."""
    return [torch.default_generator, *torch.cuda.default_generators, *torch.xpu.default_generators]


def stream_number(device: torch.device) -> int:
    """Tells the current stream from the device's others, many times faster than its object."""
    if device.type == "cuda":
        return int(_C._cuda_getCurrentRawStream(device.index))
    return torch.accelerator.current_stream(device).stream_id


def version(tensor: Tensor) -> int:
    """Counts the writes to a tensor and its views."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def unwrap(tensor: Tensor) -> Tensor:
    """The real tensor inside the wrappers of `torch.func` transforms, or this rank's shard."""
    while is_wrapped(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor if type(tensor) is Tensor else shard_of(tensor)


def shard_of(tensor: Any) -> Tensor:
    """A `DTensor`'s own numbers, on which no op is a collective; any other tensor as it is."""
    if type(tensor).__name__ == "DTensor":
        tensor = tensor._local_tensor
    is_awaited = type(tensor).__name__ == "AsyncCollectiveTensor"
    return tensor.trigger_wait() if is_awaited else tensor  # type: ignore[no-any-return]


def layout_over_ranks(tensor: Any) -> Callable[[Tensor], Tensor] | None:
    """For a `DTensor`, a function that makes another like it from a shard."""
    if type(tensor).__name__ != "DTensor":
        return None
    kind, spec = type(tensor), tensor._spec
    return lambda shard: kind(shard, spec, requires_grad=False)


def is_partial(tensor: Any) -> bool:
    """Whether it is a `DTensor` that still has to be reduced over the ranks."""
    return type(tensor).__name__ == "DTensor" and any(p.is_partial() for p in tensor.placements)


def is_freed(tensor: Tensor) -> bool:
    """FSDP takes the memory from under a tensor, and reading it then ends the process."""
    if tensor.layout is not torch.strided or is_wrapped(tensor):
        return False
    if type(tensor) is Tensor and tensor.data_ptr() and not tensor.storage_offset():
        return False  # which is quicker to tell than the size of its storage
    return not tensor.untyped_storage().nbytes() and tensor.numel() > 0


def unbatch(tensor: Tensor) -> Tensor:
    """The tensor that autograd sees inside the wrappers of `vmap`."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def batch_axes(tensor: Tensor) -> dict[int, int]:
    """For each level of `vmap`, outermost first: the axis of the real tensor that it maps over."""
    mapped = []
    while is_wrapped(tensor):
        if _functorch.is_batchedtensor(tensor):
            mapped.append((_functorch.maybe_get_level(tensor), _functorch.maybe_get_bdim(tensor)))
        tensor = _functorch.get_unwrapped(tensor)
    axes = list(range(tensor.dim()))
    return {level: axes.pop(axis) for level, axis in reversed(mapped)}


def outside_transforms() -> AbstractContextManager[object]:
    """Suspend the running `torch.func` transforms, and let new ones run even where `unobserved`."""
    guards = ExitStack()
    guards.enter_context(temporarily_clear_interpreter_stack())
    for key in ("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"):
        guards.enter_context(_C._SetExcludeDispatchKeyGuard(getattr(_C.DispatchKey, key), False))
    return guards


def is_any_wrapper(tensor: Tensor) -> bool:
    """Of `torch.func`, or of the older `vmap` behind `is_grads_batched`."""
    return is_wrapped(tensor) or _is_legacy_batched(tensor)


def has_plain_numbers(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH and not _is_legacy_batched(tensor)


def compiler_stance_hook() -> tuple[object, str]:
    """(owner, attribute) of a function that is asked on every call of compiled code."""
    return sys.modules[f"{COMPILER_MODULE}.eval_frame"], "_callback_from_stance"


def is_compiled_call(frame: FrameType) -> bool:
    """Whether the frame that asks is `torch.compile`'s, not `torch.compiler.disable`'s."""
    name = frame.f_code.co_qualname
    return name.startswith("_TorchDynamoContext.__call__.") and name.endswith(_COMPILED_WRAPPERS)


def needs_compiler(frame: FrameType) -> bool:
    """Whether PyTorch itself makes this compiled call, as for `torch.cond`."""
    modules = (str(caller.f_globals.get("__name__")) for caller in frames_from(frame))
    return any(name.startswith(_NEED_COMPILER) for name in modules)


def compiler_switch() -> tuple[object, str]:
    """(owner, attribute) of a function that a compiled call uses as it begins and as it ends."""
    return sys.modules[f"{COMPILER_MODULE}.eval_frame"], "_maybe_set_eval_frame"


def copies_of_module_call() -> list[tuple[Any, str]]:
    """(owner, attribute) where the compiler notes `Module.__call__` as it is imported."""
    owners = (sys.modules.get(f"{COMPILER_MODULE}.{n}") for n in ("utils", "variables.nn_module"))
    return [(each, name) for each in owners if hasattr(each, name := "unpatched_nn_module_call")]


def compiled_arguments(frame: FrameType) -> list[Any]:
    """Of the compiled call that this frame makes."""
    return [*frame.f_locals["args"], *frame.f_locals["kwargs"].values()]


def never_compile(*functions: Callable[..., Any], callees: bool = False) -> None:
    """Keep the compiler from taking our wrappers for frames of the code that it compiles."""
    frames = _C._dynamo.eval_frame
    if not hasattr(frames, "_FrameAction"):  # PyTorch 2.6 cannot spare the callees
        for function in functions:
            frames.skip_code(function.__code__)
        return
    inner = frames._FrameAction.SKIP if callees else frames._FrameAction.DEFAULT
    for function in functions:
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, inner)
        frames.set_code_exec_strategy(function.__code__, strategy)


def never_inline(*functions: Callable[..., Any]) -> None:
    """Have compiled code that calls these of our hooks leave its graph, without a warning."""
    never_compile(*functions, callees=True)
    for function in functions:
        vars(function)["_torchdynamo_disable"] = True


def has_mode(mode: TorchFunctionMode) -> bool:
    count = _mode_count()
    return bool(count) and (_mode_at(count - 1) is mode or mode in _modes())


#: For code that leaves the stack of modes as it is: take the innermost off, and put it back.
pop_innermost_mode: Callable[[], TorchFunctionMode] = _C._pop_torch_function_stack
push_innermost_mode: Callable[[TorchFunctionMode], None] = _C._push_on_torch_function_stack


def _modes() -> list[TorchFunctionMode]:
    return [_mode_at(i) for i in range(_mode_count())]


def push_mode(mode: TorchFunctionMode) -> bool:
    """Make a mode active in this thread; false if it already was.

    It goes beneath the user's own, which pop whatever is on top when they end, but above that
    of `set_default_device`, which insists on being at the bottom.
    """
    if not _mode_count():
        _C._push_on_torch_function_stack(mode)
        return True
    modes = _modes()
    if mode in modes:
        return False
    floor = int(hasattr(modes[0], "old_device"))  # which `with torch.device(...)` does not set
    _replace_modes([*modes[:floor], mode, *modes[floor:]])
    return True


def remove_mode(mode: TorchFunctionMode) -> bool:
    """Take a mode out from wherever it is in this thread's stack; false if it was not there."""
    count = _mode_count()
    if count and _mode_at(count - 1) is mode:
        _C._pop_torch_function_stack()
        return True
    modes = _modes()
    if mode not in modes:
        return False
    _replace_modes([other for other in modes if other is not mode])
    return True


def _replace_modes(modes: list[TorchFunctionMode]) -> None:
    for _ in range(_mode_count()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def gradient_count(node: Node) -> int:
    """How many gradients a node takes: one for each result of its forward op."""
    return len(node._input_metadata)
