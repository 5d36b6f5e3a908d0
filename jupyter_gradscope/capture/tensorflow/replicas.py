"""Follows `MirroredStrategy` into the threads of its replicas.

Those threads run strictly in turn, each up to its next merge, so they are recorded as one stream,
like the micro-batches of one step. A stop waits for the user's thread, which runs every merge.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from ...source import NOWHERE
from ..core.patches import hide_own_frames
from ..core.stopping import Halt
from . import internals
from .engine import PLAIN
from .graph.notes import Mark, Seen
from .record.writer import Origin
from .stage import Stage, Turn


class Replicas:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        #: The latest halt whose inputs were kept.
        self._halt: Halt | None = None
        stage.hooks.replace(internals.RUN_REPLICAS, self._run)
        stage.hooks.replace(internals.MERGE_REPLICAS, self._merge)
        for target, name in (internals.REDUCE_REPLICAS, "sum"), (internals.GATHER_REPLICAS, "join"):
            stage.hooks.replace(target, functools.partial(self._cross, f"{name} over replicas"))

    def _run(
        self, original: Callable[..., Any], strategy: Any, function: Any, *arguments: Any
    ) -> Any:
        outer, caller = self._stage.turn(), self._stage.site()

        def in_replica(*args: Any, **kwargs: Any) -> Any:
            replica, deputy = internals.replica_index(), threading.get_ident()
            self._resume(outer._replace(replica=replica, deputy=deputy, caller=caller))
            try:
                with internals.hidden_from_op_tracebacks(os.path.dirname(__file__)):
                    result = function(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise
            self._pause()
            return result

        try:
            result = original(strategy, in_replica, *arguments)
        finally:
            self._resume(outer)
        self._stop_if_due()
        return result

    def _merge(
        self, original: Callable[..., Any], context: Any, function: Any, *arguments: Any
    ) -> Any:
        own = self._stage.turn()

        # Only the first replica's is called, once all of them have paused.
        def merged(*args: Any, **kwargs: Any) -> Any:
            self._resume(own._replace(replica=None, deputy=threading.get_ident(), caller=NOWHERE))
            self._stop_if_due()
            return function(*args, **kwargs)

        self._pause()
        result = original(context, merged, *arguments)
        self._resume(own)
        return result

    def _cross(
        self, name: str, original: Callable[..., Any], strategy: Any, *args: Any, **named: Any
    ) -> Any:
        """No op shows that each replica's result has a share of every replica's operand."""
        stage = self._stage
        results = original(strategy, *args, **named)
        pairs = next((arg for arg in args if isinstance(arg, list | tuple)), ())
        with stage.aside:
            origin = Origin(stage.site(), "", PLAIN)
            for (operand, _), result in zip(pairs, results, strict=False):
                given, made = internals.copies_of(operand), internals.copies_of(result)
                if not (stage.updating or stage.deriving):
                    link = functools.partial(self._link, name, origin, len(given))
                    stage.emit(Mark(link, [*given, *made]))
        return results

    def _link(self, name: str, origin: Origin, count: int, seen: Seen) -> None:
        given = seen.values[:count]
        made = [value for value in seen.values[count:] if value and value not in given]
        if not all(value.finite for value in made):
            self._stage.writer.op(name, origin, given, made)

    def _pause(self) -> None:
        with self._stage.aside:
            self._stage.emit(Mark(self._keep_inputs, glance=self._keep_inputs))

    def _keep_inputs(self, _: object) -> None:
        stage, halt = self._stage, self._stage.recorder.stops.held
        if halt and halt is not self._halt and not stage.writer.withholding:
            self._halt = halt
            stage.hold_inputs()

    def _resume(self, turn: Turn) -> None:
        stage = self._stage
        stage.resume(turn)
        with stage.aside:
            switch = functools.partial(self._switch, turn.replica)
            stage.emit(Mark(switch, glance=switch))

    def _switch(self, replica: int | None, _: object) -> None:
        """A stop is held until every replica has had its turn: a later one may hold the cause."""
        writer, recorder = self._stage.writer, self._stage.recorder
        writer.switch_to(replica)
        if not writer.withholding:
            recorder.stops.hold(replica is not None)
            if replica is None:
                recorder.stops.release()

    def _stop_if_due(self) -> None:
        if internals.executing_eagerly():
            self._stage.raise_if_stopped()
