"""Every private PyTorch API that we use. A missing one fails at import, before any hook is set."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode

Node = Any

_C: Any = torch._C
_functorch = _C._functorch

#: (owner, attribute) of the functions that we wrap.
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
CALL_MODULE = (torch.nn.Module, "_call_impl")
#: `Function.apply` ends here, even where the user bound it to a name before the check.
APPLY_FUNCTION = (_SingleLevelFunction, "apply")
COMPILER_MODULE = "torch._dynamo"

AccumulateGrad: Any = _C._functions.AccumulateGrad
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
is_wrapped: Callable[[Tensor], bool] = _functorch.is_functorch_wrapped_tensor
_transforms_active = _C._are_functorch_transforms_active
_dispatch_modes = _C._len_torch_dispatch_stack
_NoOverrides = _C.DisableTorchFunction
_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def unobserved() -> AbstractContextManager[object]:
    """Hide our own ops from modes (ours too), tensor subclasses and `torch.func` transforms."""
    if not (_transforms_active() or _dispatch_modes()):
        return _NoOverrides()  # type: ignore[no-any-return]
    guards = ExitStack()
    for guard in (_NoOverrides, _C._DisableFuncTorch, _C._DisableTorchDispatch):
        guards.enter_context(guard())
    return guards


def apply_function(function: type, *args: Any, **kwargs: Any) -> Any:
    return vars(_C._FunctionBase)["apply"].__get__(None, function)(*args, **kwargs)


def node_number(node: Node) -> int:
    return int(node._sequence_nr())


def in_backward() -> bool:
    """Whether this thread is running a node of a backward pass."""
    return bool(_C._current_graph_task_id() != -1)


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """Of dense tensors; in a few kernels where they are of one dtype and on one accelerator."""
    return list(torch._foreach_norm(tensors))


def version(tensor: Tensor) -> int:
    """Counts the writes to a tensor and its views."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def unwrap(tensor: Tensor) -> Tensor:
    """The real tensor inside the wrappers of `torch.func` transforms."""
    while is_wrapped(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def unbatch(tensor: Tensor) -> Tensor:
    """The tensor that autograd sees inside the wrappers of `vmap`."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def has_plain_numbers(tensor: Tensor) -> bool:
    return type(
        tensor
    ).__torch_dispatch__ is _PLAIN_DISPATCH and not _functorch.is_legacy_batchedtensor(tensor)


def compiler_stance_hook() -> tuple[object, str]:
    """(owner, attribute) of a function that is asked on every call of compiled code."""
    return sys.modules[f"{COMPILER_MODULE}.eval_frame"], "_callback_from_stance"


def is_compiled_call(frame: FrameType) -> bool:
    """Whether the frame that asks is `torch.compile`'s, not `torch.compiler.disable`'s."""
    return frame.f_code.co_name == "compile_wrapper"


def _modes() -> list[TorchFunctionMode]:
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


def push_mode(mode: TorchFunctionMode) -> bool:
    """Make a mode active in this thread; false if it already was.

    It goes beneath the user's own, which pop whatever is on top when they end, but above the
    default device's, which insists on being at the bottom.
    """
    modes = _modes()
    if mode in modes:
        return False
    floor = int(bool(modes) and type(modes[0]).__name__ == "DeviceContext")
    _replace_modes([*modes[:floor], mode, *modes[floor:]])
    return True


def remove_mode(mode: TorchFunctionMode) -> bool:
    """Take a mode out from wherever it is in this thread's stack; false if it was not there."""
    modes = _modes()
    if mode not in modes:
        return False
    _replace_modes([other for other in modes if other is not mode])
    return True


def _replace_modes(modes: list[TorchFunctionMode]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def gradient_count(node: Node) -> int:
    """How many gradients a node takes: one for each result of its forward op."""
    return len(node._input_metadata)
