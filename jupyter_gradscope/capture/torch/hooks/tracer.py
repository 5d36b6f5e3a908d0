"""What the hooks report to: `full/` records every op, and `tape/` only notes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ....trace import Update

Args = Sequence[Any]
Keywords = dict[str, Any]
#: Makes the call that was hooked, given what is called and its arguments.
Proceed = Callable[[Any, Args, Keywords], Any]


class Tracer:
    """A `call_` method makes its call through `proceed`. By itself it records nothing."""

    #: The kinds of module whose calls go to `call_module`.
    whole: frozenset[type[nn.Module]] = frozenset()

    def call_op(
        self, proceed: Proceed, op: Any, args: Args, kwargs: Keywords, caller: FrameType
    ) -> Any:
        return proceed(op, args, kwargs)

    def call_module(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Keywords) -> Any:
        return proceed(module, args, kwargs)

    def call_fused(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Keywords) -> Any:
        """A module whose ops are not seen, because it would compute otherwise if they were."""
        return proceed(module, args, kwargs)

    def call_function(
        self, proceed: Proceed, function: type, args: Args, kwargs: Keywords, caller: FrameType
    ) -> Any:
        """The `apply` of a custom `autograd.Function`."""
        return proceed(function, args, kwargs)

    def call_rule(self, proceed: Proceed, node: Any, args: Args, kwargs: Keywords) -> Any:
        """The backward rule of a custom function."""
        return proceed(node, args, kwargs)

    def call_backward(self, proceed: Proceed, engine: Any, args: Args, kwargs: Keywords) -> Any:
        """A gradient call. A reentrant checkpoint makes another inside it."""
        return proceed(engine, args, kwargs)

    def before_model(self) -> None:
        """A module is called from outside any other. A stop may be raised here."""

    def end_update(self) -> None:
        """A hand-written update, if there was one, is over. A stop may be raised here."""

    def before_step(self, optimizer: Optimizer, closure_next: bool, begins: bool) -> None:
        """An optimizer's step `begins`, or else its closure has just returned."""

    def after_step(self, optimizer: Optimizer, update: Update) -> None:
        """It has ended, or a loss scaler has left it out. `update` has no changes yet."""

    def note_unseen(self, code: str) -> None:
        """Code runs whose ops are not seen. It is named by a phrase."""

    def forget(self, tensor: Tensor) -> None:
        """Its content has been swapped for another's."""


class Both(Tracer):
    """One step under two tracers. The inner one is nearer to the call, and hears of it first."""

    def __init__(self, outer: Tracer, inner: Tracer) -> None:
        for name in ("call_op", "call_fused", "call_function", "call_rule", "call_backward"):
            setattr(self, name, partial(_nest, getattr(outer, name), getattr(inner, name)))
        notices = "before_model", "end_update", "before_step", "after_step", "note_unseen", "forget"
        for name in notices:
            setattr(self, name, partial(_tell, getattr(inner, name), getattr(outer, name)))


def _nest(outer: Any, inner: Any, proceed: Proceed, *call: Any) -> Any:
    return outer(lambda *given: inner(proceed, *given, *call[3:]), *call)


def _tell(first: Any, second: Any, *args: Any) -> None:
    first(*args)
    second(*args)
