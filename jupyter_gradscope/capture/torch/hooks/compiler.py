"""`torch.compile`: a check runs its code eagerly, and a watch steps aside for it."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import nn

from ....source import is_own
from ....source.scopes import users_variables
from ...core.patches import patch
from .. import internals
from .layer import Hooks

COMPILED_CODE = "compiled functions"
_WAS_OFF = (
    "torch.compile was off during the check, so that its ops could be seen: a fault that only the "
    "compiled code has would not show, and rounding and random numbers are those of eager mode."
)


def attach(hooks: Hooks, undo: ExitStack) -> None:
    coverage = hooks.recorder.coverage
    for owner, name in internals.copies_of_module_call():
        if is_own((noted := getattr(owner, name)).__code__.co_filename):
            setattr(owner, name, noted.__wrapped__)
    if not hooks.recorder.light:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        # Without this hook, compiled code must still run eagerly.
        coverage.attach("torch", COMPILED_CODE, lambda own: _note_eager_calls(hooks, own), undo)
    coverage.attach("torch", COMPILED_CODE, lambda own: _step_aside(hooks, own), undo)


def _note_eager_calls(hooks: Hooks, undo: ExitStack) -> None:
    owner, name = internals.compiler_stance_hook()
    original = getattr(owner, name)

    def choose(callback: Any, *args: Any, **kwargs: Any) -> Any:
        if internals.is_compiled_call(frame := sys._getframe(1)):
            if internals.needs_compiler(frame):
                return callback
            hooks.recorder.add_blind_spot(_WAS_OFF)
        return original(callback, *args, **kwargs)

    patch(undo, owner, name, choose)


def _step_aside(hooks: Hooks, undo: ExitStack) -> None:
    """With a mode on, the compiler would compile the function again, and the mode into it."""
    owner, name = internals.compiler_switch()
    original = getattr(owner, name)
    entered: list[tuple[FrameType, str]] = []

    def switch(callback: Any, *args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        if entered and frame is entered[-1][0]:
            internals.push_mode(hooks)
            hooks.tracer.note_unseen(entered.pop()[1])
        elif callback and internals.is_compiled_call(frame) and internals.has_mode(hooks):
            code = "compiled code, which a watch leaves compiled"
            if internals.needs_compiler(frame):
                code = "code that PyTorch compiles itself, as for torch.cond or torch.export"
                hooks.recorder.add_blind_spot(f"The ops in {code}, were not checked.")
            hooks.guarded(_save_models, hooks, frame)
            hooks.tracer.note_unseen(code)
            internals.remove_mode(hooks)
            entered.append((frame, code))
        return original(callback, *args, **kwargs)

    patch(undo, owner, name, switch)


def _save_models(hooks: Hooks, frame: FrameType) -> None:
    """No call of a module is seen from here on, so any of the user's may run."""
    site = hooks.recorder.sites.of(frame.f_back)
    if not hooks.position.scope:
        hooks.rollback.note_operands(internals.compiled_arguments(frame), site)
    for _, thing in users_variables(frame):
        if issubclass(type(thing), nn.Module) and internals.is_built_module(thing):
            hooks.variables.path_of(thing, "")
            hooks.rollback.before_unseen_code(thing, site)
