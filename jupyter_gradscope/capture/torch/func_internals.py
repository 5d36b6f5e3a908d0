"""The private APIs by which the probe repeats an op that ran under `torch.func` transforms."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack

from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from .internals import _C, _functorch, is_wrapped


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
