"""Traces once more a function whose gradients were traced before the check, and so are unmarked."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..patches import patch
from ..recorder import Recorder
from . import internals
from .deriving import deriving
from .engine import muted
from .marker import holds_marker

#: For each function, another that JAX does not know yet. They last, and so does their trace.
_doubles = weakref.WeakKeyDictionary[Any, Callable[..., Any]]()
_stale = weakref.WeakKeyDictionary[Any, bool]()


def hook_tracing(recorder: Recorder, undo: ExitStack) -> None:
    def retracing(trace: Callable[..., Any], jaxpr_of: Callable[[Any], Any]) -> Callable[..., Any]:
        @functools.wraps(trace)
        def traced(function: Any, *args: Any, **kwargs: Any) -> Any:
            if muted.active or deriving.active or not (recorder.live and recorder.in_users_thread):
                return trace(function, *args, **kwargs)
            calls = deriving.calls
            found, double = trace(function, *args, **kwargs), None
            with recorder.guard:
                if calls == deriving.calls and _is_stale(jaxpr_of(found)):
                    double = _double(function)
            if double is None:
                return found
            again = trace(double, *args, **kwargs)
            name = getattr(function, "__name__", "A function")
            if deriving.calls != calls:
                recorder.add_blind_spot(
                    f"{name} had been traced by JAX before the check, and was traced once more: "
                    "its Python ran again."
                )
            return again

        for name in ("evict_weakref", "cache_clear"):
            if hasattr(trace, name):
                setattr(traced, name, getattr(trace, name))
        return traced

    jit, body = internals.JIT_TRACE, internals.BODY_TRACE
    patch(undo, *jit, retracing(getattr(*jit), lambda found: found[0].params["jaxpr"]))
    patch(undo, *body, retracing(getattr(*body), lambda found: found[0]))


def _double(function: Any) -> Callable[..., Any]:
    if function not in _doubles:
        original = weakref.ref(function)

        def double(*args: Any, **kwargs: Any) -> Any:
            return original()(*args, **kwargs)  # type: ignore[misc]

        double.__name__ = getattr(function, "__name__", "function")
        _doubles[function] = double
    return _doubles[function]


def _is_stale(jaxpr: Any) -> bool:
    if jaxpr not in _stale:
        params = {"jaxpr": jaxpr}
        _stale[jaxpr] = _pulls_back(params) and not holds_marker(params)
    return _stale[jaxpr]


def _pulls_back(params: Any) -> bool:
    return any(
        "transpose" in internals.transforms_of(equation.source_info) or _pulls_back(equation.params)
        for jaxpr in internals.inner_jaxprs(params)
        for equation in jaxpr.eqns
    )
