"""Hooks ops, module calls, custom functions and gradient calls."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ...core.patches import Around, hide_own_frames, patch, surround
from ...core.recorder import Recorder
from .. import internals
from ..calls import tensors_in
from ..catalogue import is_silent
from ..internals import caller_of, has_mode, other_tracer
from ..keras import internals as keras_internals
from ..rollback.rollback import Rollback
from ..variables import Variables
from .functions import route_custom_functions
from .position import Position
from .stand_in import StandIns
from .tracer import Args, Keywords, Tracer

_WITH_FAST_PATH = {nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention}
_NO_KEYWORDS: Keywords = {}


class Hooks(TorchFunctionMode):
    """It is itself the function mode that sees each op."""

    def __init__(self, recorder: Recorder, variables: Variables, rollback: Rollback) -> None:
        super().__init__()
        self.recorder = recorder
        self.variables = variables
        self.rollback = rollback
        self.position = Position(recorder.sites)
        self.tracer = Tracer()
        #: The loss scaler of the coming gradient call.
        self.scaler: Any = None
        #: PyTorch's own gradient call; `engine` also has what other ranks need around it.
        self.engine = self.plain_engine = getattr(*internals.RUN_BACKWARD)
        self.in_gradient_call = False
        #: Set while a tracer that has taken the mode off runs a module.
        self.aside = False
        #: Called after each gradient call that frees its graph.
        self.after_round: Callable[[], None] = lambda: None
        #: Puts the mode back on, if an optimizer's step has raised.
        self.resume: Callable[[], None] = lambda: None
        self._stand_ins = StandIns()

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Keywords | None = None
    ) -> Any:
        if is_dynamo_compiling():  # reached without a compiled call, as by torch.export
            return func(*args, **(kwargs or {}))
        kwargs = kwargs or _NO_KEYWORDS
        try:
            silent = is_silent(func)
        except TypeError:  # an unhashable callable
            silent = False
        try:
            if silent:
                return func(*args, **kwargs)
            caller = caller_of(sys._getframe(1))
            proceed = self._stand_ins.at(caller)
            if not self.recorder.live or (other_tracer() and self._step_aside()):
                return proceed(func, args, kwargs)
            return self.tracer.call_op(proceed, func, args, kwargs, caller)
        except BaseException as error:
            hide_own_frames(error)
            raise

    def attach(self, undo: ExitStack) -> None:
        undo.callback(internals.remove_mode, self)
        self._hook_modules(undo)
        self._hook_gradient_calls(undo)
        # `swap_tensors` refuses a tensor that has a weak reference, which is how we hold them all.
        patch(undo, torch.utils, "weakref", SimpleNamespace(getweakrefs=lambda _: []))
        surround(undo, self.recorder, torch.utils, "swap_tensors", self._swapping)
        internals.push_mode(self)

    def attach_to_functions(self, undo: ExitStack) -> None:
        run_rule = getattr(*internals.APPLY_BACKWARD)

        def apply(function: type, *args: Any, **kwargs: Any) -> Any:
            try:
                if not (self.recorder.live and has_mode(self)) or other_tracer():
                    return _apply(function, args, kwargs)
                caller = sys._getframe(1).f_back or sys._getframe(1)
                return self.tracer.call_function(_apply, function, args, kwargs, caller)
            except BaseException as error:
                hide_own_frames(error)
                raise

        def proceed(node: Any, args: Args, kwargs: Keywords) -> Any:
            return run_rule(node, *args, **kwargs)

        def apply_rule(node: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return self.tracer.call_rule(proceed, node, args, kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise

        internals.never_compile(apply, _apply, apply_rule, proceed, Tracer.call_rule)
        route_custom_functions(undo)
        patch(undo, *internals.APPLY_FUNCTION, classmethod(apply))
        patch(undo, *internals.APPLY_BACKWARD, apply_rule)

    def untraced(self, *_: Any, **__: Any) -> Around:
        removed = internals.remove_mode(self)
        try:
            yield
        finally:
            if removed:
                internals.push_mode(self)

    def guarded(self, action: Callable[..., object], *args: Any) -> None:
        """Do work of our own, which no mode sees and whose faults do not reach the user."""
        if self.recorder.live:
            try:
                with internals.unobserved():
                    action(*args)
            except Exception as fault:
                self.recorder.give_up(fault)

    def _step_aside(self) -> bool:
        self.recorder.add_blind_spot(f"The ops that ran under {other_tracer()} were not checked.")
        self.tracer.note_unseen(other_tracer())
        return True

    def _hook_modules(self, undo: ExitStack) -> None:
        original, position, recorder = nn.Module.__call__, self.position, self.recorder

        def proceed(module: nn.Module, args: Args, kwargs: Keywords) -> Any:
            return original(module, *args, **kwargs)

        def fused(module: nn.Module, args: Args, kwargs: Keywords) -> Any:
            internals.remove_mode(self)
            try:
                return original(module, *args, **kwargs)
            finally:
                internals.push_mode(self)

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(module, *args, **kwargs)
            outer = None
            try:
                if (
                    self.aside
                    or not ((has_mode(self) or self._is_back_on()) and recorder.live)
                    or other_tracer()
                ):
                    return original(module, *args, **kwargs)
                outer = position.scope, position.site, position.frame
                if not self._enter(module, args, kwargs, sys._getframe(1)):
                    return original(module, *args, **kwargs)
                position.frame = sys._getframe()
                if (kind := type(module)) in self.tracer.whole:
                    return self.tracer.call_module(proceed, module, args, kwargs)
                if kind in _WITH_FAST_PATH and _may_take_fast_path(module, args):
                    return self.tracer.call_fused(fused, module, args, kwargs)
                return original(module, *args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                if outer is not None:
                    position.scope, position.site, position.frame = outer

        internals.never_compile(call)
        patch(undo, nn.Module, "__call__", functools.wraps(original)(call))

    def _is_back_on(self) -> bool:
        if self.recorder.in_users_thread:
            self.resume()
        return has_mode(self)

    def _enter(self, module: nn.Module, args: Args, kwargs: Keywords, caller: FrameType) -> bool:
        position = self.position
        is_model = not (position.scope or self.in_gradient_call)
        if is_model:
            self.tracer.before_model()
        try:
            if (scope := self.variables.sole_path(module)) is None:
                if keras_internals.is_layer(module) and keras_internals.infers_shapes():
                    return False
                with internals.unobserved():
                    scope = self.variables.path_of(module, position.scope)
            site = position.site_of(caller)
            if is_model:
                self.rollback.before_model(module, args, kwargs, site)
        except Exception as fault:
            self.recorder.give_up(fault)
            return False
        position.scope, position.site = scope, site
        return True

    def _hook_gradient_calls(self, undo: ExitStack) -> None:
        recorder = self.recorder

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            try:
                if recorder.live and not recorder.in_users_thread:
                    recorder.miss_gradients(
                        "Gradients computed in another thread were not checked."
                    )
                elif recorder.live and not other_tracer():
                    if self.in_gradient_call:
                        return self.tracer.call_backward(plainly, self.engine, args, kwargs)
                    return self._differentiate(args, kwargs)
                return self.engine(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise

        internals.never_compile(run_backward, callees=True)
        patch(undo, *internals.RUN_BACKWARD, run_backward)
        # An accelerator's nodes run on a thread of their own, checkpoints and custom rules too.
        recorder.accept_deputies(lambda: self.in_gradient_call and internals.in_backward())

    def _differentiate(self, args: Args, kwargs: Keywords) -> Any:
        final = not args[2]
        self.resume()
        self.tracer.end_update()
        self.guarded(self.rollback.before_pass, final)
        self.in_gradient_call = True
        try:
            result = self.tracer.call_backward(plainly, self.engine, args, kwargs)
        finally:
            self.in_gradient_call = False
            self.scaler = None if final else self.scaler
        if final and self.recorder.live:
            with self.recorder.guard:
                self.after_round()
        self.recorder.raise_if_stopped()
        self.guarded(self.rollback.after_healthy_pass, final)
        return result

    def _swapping(self, *args: Any, **kwargs: Any) -> Around:
        yield
        for tensor in (*args, *kwargs.values()):
            if isinstance(tensor, Tensor):
                self.tracer.forget(tensor)


def plainly(function: Callable[..., Any], args: Args, kwargs: Keywords) -> Any:
    return function(*args, **kwargs)


def _apply(function: type, args: Args, kwargs: Keywords) -> Any:
    return internals.apply_function(function, *args, **kwargs)


def _may_take_fast_path(module: nn.Module, args: Args) -> bool:
    """Inference has fused kernels, with other results, that any function mode turns off."""
    if module.training:
        return False
    operands = (*tensors_in(args), *internals.all_parameters(module))
    with internals.unobserved():
        return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands))
