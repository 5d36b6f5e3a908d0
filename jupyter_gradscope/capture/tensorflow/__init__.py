"""Captures TensorFlow: eager code as it runs, and graphs through instrumented copies."""

from __future__ import annotations

from contextlib import ExitStack

from ..recorder import Recorder


def attach(recorder: Recorder, undo: ExitStack) -> None:
    from .eager import EagerOps
    from .escapes import watch_escapes
    from .functions import Functions
    from .gradients import Gradients
    from .optimizers import Optimizers
    from .replicas import Replicas
    from .sessions import Sessions
    from .stage import Stage
    from .tracing import Tracing
    from .vectorizing import Vectorizing

    stage = Stage(recorder, undo)
    eager = EagerOps(stage)
    watch_escapes(stage)
    Gradients(stage, eager)
    Optimizers(stage)
    Tracing(stage)
    Vectorizing(stage)
    Functions(stage, eager)
    Sessions(stage)
    Replicas(stage)
    undo.callback(stage.close)
