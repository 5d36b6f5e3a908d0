"""Capture for JAX.

A step runs compiled, and shows only its loss and gradients. Since JAX's functions are pure, the
steps that matter are then run again op by op from their arguments. docs/jax.md has the details.
"""

from __future__ import annotations

from contextlib import ExitStack

from ..recorder import Recorder
from . import internals
from .deriving import hook_differentiation
from .hooks import hook_evaluation
from .retracing import hook_tracing
from .session import Session


def attach(recorder: Recorder, undo: ExitStack) -> None:
    undo.callback(internals.forget_paths)
    hook_differentiation(recorder, undo)
    hook_tracing(recorder, undo)
    hook_evaluation(recorder, undo, Session(recorder, undo))
