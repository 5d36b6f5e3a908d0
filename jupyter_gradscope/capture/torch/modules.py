"""Follows module calls, which give each op its path."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..patches import Around, surround
from ..recorder import Recorder
from . import internals, keras_internals
from .calls import tensors_in
from .catalogue import Kind, snake_case
from .forward import ForwardMode
from .variables import Variables

_WITH_FAST_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def watch_modules(
    recorder: Recorder,
    mode: ForwardMode,
    variables: Variables,
    before_call: Callable[[], None],
    undo: ExitStack,
) -> None:
    def in_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Around:
        if keras_internals.is_layer(module) and keras_internals.infers_shapes():
            yield
            return
        before_call()
        outer = mode.scope
        with internals.unobserved():
            if not outer:
                recorder.before_change("torch", module)
            mode.scope = variables.path_of(module, outer)
            whole = may_take_fast_path(module, args)
        try:
            if whole and internals.remove_mode(mode):
                yield from as_one_op(module, args, kwargs)
            else:
                yield
        finally:
            mode.scope = outer

    def as_one_op(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Around:
        name = snake_case(type(module).__name__)
        operands = (*args, list(module.parameters()))
        started = mode.start(
            Kind(name, name, repeatable=False), module, operands, kwargs, sys._getframe()
        )
        try:
            result = yield
        finally:
            internals.push_mode(mode)
        if started:
            mode.finish(started, result)

    surround(undo, recorder, *internals.CALL_MODULE, in_module)


def may_take_fast_path(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """Inference has fused kernels, with other results, that any function mode turns off."""
    if type(module) not in _WITH_FAST_PATH or module.training:
        return False
    operands = (*tensors_in(args), *module.parameters())
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands))
