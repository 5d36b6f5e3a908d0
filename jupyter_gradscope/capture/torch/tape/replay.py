"""Performs the tape again under the full capture, on stand-ins, leaving no trace on the run."""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ....source import name_of
from ....trace import Op, Value
from ...core.protocols import Lost
from .. import internals, norms
from ..calls import tensors_in
from ..engine import engine_for
from ..hooks.layer import Hooks, plainly
from ..rollback.undo_log import is_plain
from .callbacks import CUSTOM, Callback
from .layers import LAYERS
from .ops import AUTOCAST_DEVICES
from .replay_capture import ReplayCapture
from .roles import HOOK, plan_of, targets_of
from .selection import GRADIENT_CALL, select
from .tape import Body, Entry, Outside, Received, Section, Slot, Tape

#: A stand-in up to this size has memory of its own; a larger one reads the original's.
_CLONED = 2**20


class Replay:
    def __init__(
        self, tape: Tape, hooks: Hooks, recorded: Callable[[Tensor], Value | None], undo: ExitStack
    ) -> None:
        self._tape = tape
        self._engine = hooks.plain_engine
        #: Gives a tensor's value from before the tape began.
        self._recorded = recorded
        undo.enter_context(_apart_from_the_run())
        self.capture = ReplayCapture(hooks)
        undo.callback(self.capture.values.clear)
        undo.callback(self._let_go)
        self._tensors: dict[Slot, Tensor] = {}
        self._reads: Counter[Slot] = Counter()
        #: One stand-in serves all sections, so that a weight's gradients add up.
        self._shared: dict[tuple[int, bool], Tensor] = {}
        #: The first value of each outside tensor that was not computed again.
        self._given: dict[Outside, Value] = {}
        #: Storage that is the user's own, and must not be written to.
        self._borrowed: set[int] = set()
        self._call_number: int | None = None
        #: Why the first entry that was left out had to be.
        self._trouble: Lost | None = None
        #: The code off the tape that a gradient would have had to pass through.
        self.cut = ""

    def run(
        self, goals: Iterable[Slot] = (), last: Entry | None = None, final: Section | None = None
    ) -> None:
        """Up to the end of the tape or of `final`. Raises `Lost` if the goals cannot be reached."""
        try:
            self._run(list(goals), last, final or self._tape.section)
        except (torch.OutOfMemoryError, MemoryError):
            raise Lost("there was not enough memory") from None

    def _run(self, goals: list[Slot], last: Entry | None, final: Section) -> None:
        self.capture.variables.noted = final.variables
        selection = select(self._tape, goals, last, final)
        self._reads = selection.reads
        for entry in selection.entries:
            try:
                self._perform(entry)
            except Lost as trouble:
                self._trouble = self._trouble or trouble
                if entry is last:
                    raise self._trouble from None
        if not all(isinstance(goal, Outside) or goal in self._tensors for goal in goals):
            raise self._trouble or Lost("its first ops are no longer on record")
        if fault := self.capture.recorder.fault:
            raise fault
        for slot in selection.sources:
            self._account_for(slot)
        for slot, value in self._given.items():
            if slot.received and not value.finite:
                self._add_collective(slot.received, value)
            elif (
                not (value.finite or value.variable or value.producer)
                and (tensor := slot()) is not None
            ):
                value.name = name_of(tensor, sys._getframe())

    def value_of(self, slot: Slot | None) -> Value | None:
        """Of a goal, as the replay left it."""
        tensor = self._tensors.get(slot) if slot else None
        return None if tensor is None else self.capture.values.find(tensor)

    def _let_go(self) -> None:
        self._tensors.clear()
        self._shared.clear()
        for op in self.capture.recorder.ops:
            if op.custom:
                op.function = None  # its body ran on this replay's tensors

    def _add_collective(self, received: Received, value: Value) -> None:
        share = tuple(filter(None, map(self.value_of, received.share)))
        ops = self.capture.recorder.ops
        place = next((n for n, op in enumerate(ops) if value in op.inputs), len(ops))
        op = Op(
            "receive", received.site, engine_for(None), tuple(v for v in share if v is not value)
        )
        ops.insert(place, op.produce((value,)))

    def _account_for(self, slot: Outside) -> None:
        """A NaN from code that is not on the tape must not pass for one in the data."""
        value = self._given.get(slot)
        if value is None or value.producer or slot.received:
            return
        source = slot.unseen or ("" if slot.is_leaf else "ops that are not on record")
        if not slot.is_leaf:
            self.cut = self.cut or source
        if not value.finite and source and value.variable is None:
            raise Lost(f"the damage came out of {source}")
        if not value.finite and slot.overwritten and slot.copy is None:
            raise Lost("a tensor that was too large to copy has been overwritten")

    def _perform(self, entry: Entry) -> None:
        args = [self._fill(argument) for argument in entry.args]
        kwargs = {key: self._fill(argument) for key, argument in entry.kwargs.items()}
        if entry.written and self._would_write_to_original(entry, args, kwargs):
            return
        self.capture.recorder.sites.site = entry.site
        self.capture.hooks.position.scope = entry.scope
        try:
            with _as_it_ran(entry):
                result = self._call(entry, args, kwargs)
        except (Lost, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if entry.failed:
                return
            raise Lost(f"{entry.kind.spelling} raised {type(error).__name__}") from error
        items = result if entry.kind in (GRADIENT_CALL, CUSTOM) and result else tensors_in(result)
        for slot, tensor in zip(entry.results, (x for x in items if x is not None), strict=False):
            self._bind(slot, tensor)

    def _call(self, entry: Entry, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if entry.kind is GRADIENT_CALL:
            return self._differentiate(entry, args, kwargs)
        if entry.kind is CUSTOM:
            return self._apply(entry, args)
        if entry.kind is LAYERS:
            return self._run_layers(entry, *args)
        if entry.kind is HOOK:
            return args[0].register_hook(lambda gradient: self._call_back(entry.detail, [gradient]))
        if any(callable(x) and not isinstance(x, type) for x in (*args, *kwargs.values())):
            raise Lost(f"{entry.kind.spelling} would have called your function again")
        return self.capture.tracer.call_op(plainly, entry.function, args, kwargs, sys._getframe())

    def _run_layers(self, entry: Entry, x: Tensor, weights: list[Tensor | None]) -> Tensor:
        unused = iter(weights)
        with self.capture.every_op():
            for layer in entry.function:
                self.capture.hooks.position.scope = layer.path
                x = layer.rebuilt(unused).forward(x)
        return x

    def _differentiate(self, entry: Entry, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if not all(isinstance(x, Tensor) for x in (*args[0], *args[4])):
            raise Lost("it was differentiated at a GradientEdge")
        outer = self._call_number
        if outer is None:
            self._call_number, scale = entry.detail
            self.capture.hooks.scaler = SimpleNamespace(get_scale=lambda: scale)
        try:
            return self.capture.tracer.call_backward(plainly, self._engine, args, kwargs)
        finally:
            self._call_number = outer

    def _apply(self, entry: Entry, args: list[Any]) -> Any:
        callback: Callback = entry.detail
        body = callback.forward
        assert body is not None
        if entry.failed:
            self._play(body, [])
            return ()

        def forward(context: Any, *given: Any) -> Any:
            results = self._play(body, [])
            context.mark_dirty(*(given[position] for position in callback.dirty))
            pairs = zip(results, callback.tracked, strict=True)
            context.mark_non_differentiable(*(r for r, on in pairs if r is not None and not on))
            return tuple(results)

        methods = {
            "forward": staticmethod(forward),
            "backward": staticmethod(lambda _, *gradients: self._call_back(callback, gradients)),
        }
        function: Any = type(entry.function.__name__, (torch.autograd.Function,), methods)
        return self.capture.tracer.call_function(
            lambda *_: function.apply(*args), function, args, {}, sys._getframe()
        )

    def _call_back(self, callback: Callback, gradients: Sequence[Tensor | None]) -> Any:
        body = callback.backward.get(self._call_number or 0)
        if body is None:
            raise Lost("a custom backward rule ran without being recorded")
        return self._play(body, gradients)

    def _play(self, body: Body, arguments: Sequence[Tensor | None]) -> Any:
        for slot, argument in zip(body.parameters, arguments, strict=False):
            self._bind(slot, argument)
        for entry in body.entries:
            self._perform(entry)
        return self._fill(body.result)

    def _bind(self, slot: Slot | None, tensor: Tensor | None) -> None:
        if slot is not None and tensor is not None and self._reads[slot]:
            self._tensors[slot] = tensor
            self.capture.variables.assign(tensor, slot)

    def _fill(self, argument: Any) -> Any:
        if isinstance(argument, Outside):
            if argument not in self._tensors:
                self._tensors[argument] = self._stand_in(argument)
            return self._tensors[argument]
        if isinstance(argument, Slot):
            if argument not in self._tensors:
                raise Lost("its first ops are no longer on record")
            self._reads[argument] -= 1
            return self._tensors[argument] if self._reads[argument] else self._tensors.pop(argument)
        if type(argument) in (tuple, list):
            return type(argument)(map(self._fill, argument))
        return argument

    def _stand_in(self, slot: Outside) -> Tensor:
        content = slot.content()
        again = self._tensors.get(slot.origin) if slot.origin else None
        with internals.no_overrides():
            if again is not None and (content is None or _agree(again, content)):
                return again
            if content is None:
                raise Lost("a tensor that it read was too large to keep")
            key = id(content), slot.tracked
            if (stand_in := self._shared.get(key)) is None or slot.overwritten:
                stand_in = self._shared[key] = self._detached(slot, content)
                self.capture.variables.assign(stand_in, slot)
                if (value := self._recorded(content)) and value.producer and not value.finite:
                    self.capture.values.adopt(stand_in, value)
            self._given[slot] = self.capture.values.read(stand_in)
        return stand_in

    def _detached(self, slot: Outside, content: Tensor) -> Tensor:
        dense = content.layout is torch.strided
        if internals.layout_over_ranks(content):
            raise Lost("an op on a DTensor may be a collective")
        if dense and not (is_plain(content) or content.is_inference()):
            raise Lost(f"the numbers in a {type(content).__name__} cannot be read")
        if internals.is_freed(content):
            raise Lost("FSDP has freed its weights, which were too large to copy")
        alias = content.detach()
        already_written = slot.overwritten and slot.copy is None
        small = not dense or slot.copy is not None or alias.nbytes <= _CLONED
        if (small and not already_written) or alias.is_inference():
            alias = alias.clone()
        else:
            self._borrowed.add(internals.storage_key(alias))
        alias.requires_grad_(slot.tracked)
        return alias

    def _would_write_to_original(self, entry: Entry, args: Any, kwargs: Any) -> bool:
        if entry.kind is HOOK or entry.kind.name == "identity":
            return False
        targets = targets_of(plan_of(entry.function), args, kwargs)
        return any(internals.storage_key(target) in self._borrowed for target in targets)


def _agree(again: Tensor, content: Tensor) -> bool:
    """Whether an earlier result came out the same, although weights may have moved since."""
    if again.shape != content.shape or not (is_plain(again) and is_plain(content)):
        return False
    if not norms.is_measurable(content):
        return torch.equal(again, content)
    again, content = again.detach(), content.detach()
    scale = float(content.abs().nan_to_num(0, 0).max()) if content.numel() else 0
    return torch.allclose(again, content, rtol=0, atol=1e-3 * scale, equal_nan=True)


@contextmanager
def _apart_from_the_run() -> Iterator[None]:
    caching = torch.is_autocast_cache_enabled()
    with (
        torch.inference_mode(False),
        torch.autograd.set_detect_anomaly(False),
        _drawing_from([(each, each.get_state()) for each in internals.default_generators()]),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.set_autocast_cache_enabled(False)
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(caching)


@contextmanager
def _as_it_ran(entry: Entry) -> Iterator[None]:
    casting = dict(entry.autocast)
    with ExitStack() as undo:
        undo.enter_context(torch.set_grad_enabled(entry.grad_enabled))
        if entry.random:
            undo.enter_context(_drawing_from(entry.random))
        for device in AUTOCAST_DEVICES if casting or internals.is_autocast_on() else ():
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            undo.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            torch.set_autocast_enabled(device, device in casting)
            if device in casting:
                torch.set_autocast_dtype(device, casting[device])
        yield


@contextmanager
def _drawing_from(states: Sequence[tuple[torch.Generator, Tensor]]) -> Iterator[None]:
    with ExitStack() as undo:
        for generator, state in states:
            undo.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
        yield
