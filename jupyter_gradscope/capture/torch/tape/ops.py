"""Writes each call that the user's code makes into PyTorch to the tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ....source import Site
from ...core.recorder import MAX_SEGMENT_OPS, MAX_UNTRACKED_OPS
from .. import internals
from ..calls import tensors_in
from ..catalogue import Kind
from ..hooks.layer import Hooks
from ..hooks.tracer import Args, Keywords, Proceed
from ..identity import ByIdentity
from . import layers
from .roles import UNKNOWN, Plan, Role, plan_of, targets_of
from .tape import Entry, Slot, Tape

#: Bytes of data after which a stretch that has no gradient, such as an evaluation, ends a section.
MAX_UNTRACKED_BYTES = 64 * 2**20
MAX_SECTION_BYTES = 2**30
AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
#: Chains are made anew this often: through a layer's hooks one may keep its own module alive.
_CHAIN_SECTIONS = 32
_OP = Role.OP
_NO_KEYWORDS: Keywords = {}


class Listener(Protocol):
    def end_update(self) -> None: ...

    def before_write(self, target: Tensor, entry: Entry) -> None: ...

    def after_outer_op(self, entry: Entry, args: Sequence[Any], result: Tensor) -> None:
        """An op outside any module, or where a loss was made before, has a tracked result."""

    def note_gradient(self, gradient: Tensor | None, replaced: bool) -> None: ...

    def tape_hook(self, entry: Entry, hook: Callable[..., Any]) -> Callable[..., Any]: ...


class OpTape:
    def __init__(self, hooks: Hooks, listener: Listener) -> None:
        self._hooks = hooks
        self._recorder = hooks.recorder
        self._position = hooks.position
        self._listener = listener
        self.tape = Tape(hooks.variables.known)
        #: False while another tracer records the same step, and the tape is only on trial.
        self.reporting = True
        #: The weights that a hand-written update has written so far.
        self.update: dict[int, Any] = {}
        #: Where the losses of earlier gradient calls were made.
        self.loss_sites: set[object] = set()
        self._begin_untracked()
        self._chains = ByIdentity[nn.Module, layers.Chain]()
        #: The ids of those that this section has found to be none.
        self._no_chains: set[int] = set()

    @property
    def is_taping(self) -> bool:
        """Of a backward pass only the user's own rules and hooks are taped."""
        return not self._hooks.in_gradient_call or self.tape.in_body

    def call_op(
        self, proceed: Proceed, op: Any, args: Args, kwargs: Keywords, caller: FrameType
    ) -> Any:
        if self._hooks.in_gradient_call and not self.tape.in_body:
            return proceed(op, args, kwargs)
        try:
            plan = plan_of(op)
        except TypeError:  # an unhashable callable
            plan = UNKNOWN
        if self.update and _is_tracked(plan, args):
            self._listener.end_update()
        entry = None
        try:
            if plan.is_pure and not (kwargs or internals.in_transform()):
                entry = self.entry(op, plan.kind, args, kwargs, self._position.site_of(caller))
            elif plan.role is _OP:
                entry = self._begin(plan, op, args, kwargs, caller)
            else:
                with internals.no_overrides():  # a subclass must not see our own calls
                    entry, args = self._begin_special(plan, op, args, kwargs, caller)
        except Exception as fault:
            self._recorder.give_up(fault)
        if entry is not None:
            return self._perform(entry, proceed, op, args, kwargs)
        result = proceed(op, args, kwargs)
        if plan.role is Role.READ_GRADIENT:
            self._listener.note_gradient(result, replaced=False)
        return result

    def call_module(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Keywords) -> Any:
        plain = len(args) == 1 and type(args[0]) is Tensor and not kwargs
        if not plain or id(module) in self._no_chains or internals.in_transform():
            return proceed(module, args, kwargs)
        if self.update and torch.is_grad_enabled():
            self._listener.end_update()
        hooks, entry, mode = self._hooks, None, internals.pop_innermost_mode()
        try:
            try:
                if mode is hooks:  # the user's own mode may change the ops
                    entry = self._begin_layers(module, args)
            except Exception as fault:
                self._recorder.give_up(fault)
            if entry is not None:
                hooks.aside = True
                return self._perform(entry, layers.run, module, args, kwargs)
        finally:
            hooks.aside = False
            internals.push_innermost_mode(mode)
        return proceed(module, args, kwargs)

    def entry(self, function: Any, kind: Kind, args: Args, kwargs: Keywords, site: Site) -> Entry:
        tape = self.tape
        refer = tape.refer
        entry = Entry(
            function,
            kind,
            (refer(args[0]),) if len(args) == 1 else (*map(refer, args),),
            {key: refer(argument) for key, argument in kwargs.items()} if kwargs else kwargs,
            site,
            self._position.scope,
            torch.is_grad_enabled(),
        )
        if internals.is_autocast_on():
            entry.autocast = _autocast_state()
        tape.entries.append(entry)
        if tape.discarded:
            tape.discarded.pop()
        return entry

    def finish(self, entry: Entry, args: Sequence[Any], result: Any) -> None:
        tape = self.tape
        section = tape.section
        if isinstance(result, Tensor):
            if (known := section.slots.get(id(result))) is None or known() is not result:
                slot = section.slots[id(result)] = Slot(result)
                entry.results = (slot,)
        elif results := tensors_in(result):
            entry.results = [None if tape.find(each) else tape.add(each) for each in results]
            result = results[0]
        if entry.grad_enabled and isinstance(result, Tensor) and result.requires_grad:
            self._begin_untracked()
            if not entry.scope or entry.site in self.loss_sites:
                self._listener.after_outer_op(entry, args, result)
            if len(tape.entries) <= MAX_SEGMENT_OPS and section.size <= MAX_SECTION_BYTES:
                return
        else:
            self._untracked_left -= 1
            if self._untracked_left >= 0 and section.size <= self._untracked_size:
                return
        if not (tape.in_body or self.update):
            self.end_section()

    def end_section(self) -> None:
        self.tape.end_section()
        self._no_chains.clear()
        if not self.tape.section.number % _CHAIN_SECTIONS:
            self._chains.clear()
        self._begin_untracked()

    def clear(self) -> None:
        for kept in (self.tape, self._chains, self._no_chains):
            kept.clear()

    def _begin_untracked(self) -> None:
        """How many more ops without a gradient the section takes, and up to what size."""
        self._untracked_left = MAX_UNTRACKED_OPS
        self._untracked_size = self.tape.section.size + MAX_UNTRACKED_BYTES

    def _perform(
        self, entry: Entry, proceed: Proceed, op: Any, args: Args, kwargs: Keywords
    ) -> Any:
        entry.failed = True
        result = proceed(op, args, kwargs)
        entry.failed = False
        try:
            if type(result) is Tensor:
                self.finish(entry, args, result)
            else:
                with internals.no_overrides():
                    self.finish(entry, args, result)
        except Exception as fault:
            self._recorder.give_up(fault)
        return result

    def _begin_layers(self, module: nn.Module, args: Args) -> Entry | None:
        tape, position = self.tape, self._position
        chain: layers.Chain | None = self._chains.get(module)
        number = tape.section.number
        if not (
            chain
            and chain.is_of(module)
            and (chain.section == number or chain.has_settings_of(module, position.scope))
        ):
            if not layers.is_chain(module):
                self._no_chains.add(id(module))
                self._chains.pop(module, None)
                return None
            variables = self._hooks.variables
            chain = self._chains[module] = layers.Chain(module, position.scope, variables)
        if chain.section != number:
            chain.section, chain.slots = number, [*map(tape.refer, chain.weights)]
        assert position.site is not None
        entry = self.entry(chain.layers, layers.LAYERS, args, _NO_KEYWORDS, position.site)
        entry.args += (chain.slots,)
        return entry

    def _begin(
        self,
        plan: Plan,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        caller: FrameType,
    ) -> Entry | None:
        if internals.in_transform():
            self.tape.unseen = "a torch.func transform"
            return None
        kind = plan.kind
        entry = self.entry(function, kind, args, kwargs, self._position.site_of(caller))
        if plan.draws:
            with internals.no_overrides():
                entry.random = _random_state(args, kwargs)
        if kind.in_place or plan.keeps_statistics or (kwargs and _asks_to_write(kwargs)):
            with internals.no_overrides():
                self._note_writes(entry, targets_of(plan, args, kwargs))
        return entry

    def _note_writes(self, entry: Entry, targets: list[Tensor]) -> None:
        find = self.tape.find
        changed = (*map(find, targets), *(find(internals.base_of(t)) for t in targets))
        entry.written = tuple(slot for slot in changed if slot is not None)
        for target in targets if entry.kind.name != "identity" else ():
            self._listener.before_write(target, entry)

    def _begin_special(
        self,
        plan: Plan,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        caller: FrameType,
    ) -> tuple[Entry | None, Sequence[Any]]:
        """The result of a call that gets no entry is an outside tensor, and is kept as it is."""
        tape, taped = self.tape, False
        match plan.role:
            case Role.OP:
                taped = True
            case Role.READ_GRADIENT:
                taped = tape.in_body  # a checkpoint passes on its input's
            case Role.ALLOCATE:
                taped = not tape.in_body
            case Role.WRAP:
                taped = not any(isinstance(x, np.ndarray) for x in (*args, *kwargs.values()))
            case Role.SET_GRADIENT:
                self._listener.note_gradient(None, replaced=True)
            case Role.COLLECTIVE:
                first, *others = *args, *kwargs.values(), None
                targets = tensors_in(first)
                tape.receive(targets, tensors_in(others) or targets, self._position.site_of(caller))
                if "c10d_functional" in function.__module__:  # it returns its result instead
                    tape.unseen = "another process"
                self._listener.note_gradient(None, replaced=True)
            case Role.HOOK if len(args) == 2 and not (args[0].is_leaf or internals.in_transform()):
                entry = self.entry(
                    function, plan.kind, args[:1], {}, self._position.site_of(caller)
                )
                entry.written = (entry.args[0],)
                return entry, (args[0], self._listener.tape_hook(entry, args[1]))
        return self._begin(plan, function, args, kwargs, caller) if taped else None, args


def _asks_to_write(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("inplace") is True or kwargs.get("out") is not None


def _is_tracked(plan: Plan, args: Sequence[Any]) -> bool:
    """Whether a call's result will have a gradient."""
    kind = plan.kind
    if plan.role is not _OP or kind.in_place or kind.name in ("detach", "item", "numpy"):
        return False
    with internals.no_overrides():
        tracked = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(list(args)))
    return tracked and not kind.name.endswith("_like")


def _autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    return tuple(
        (device, torch.get_autocast_dtype(device))
        for device in AUTOCAST_DEVICES
        if torch.is_autocast_enabled(device)
    )


def _random_state(
    args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[torch.Generator, Tensor], ...]:
    generator = kwargs.get("generator")
    if generator is None:
        first = args[0] if args and isinstance(args[0], Tensor) else None
        device = kwargs.get("device") or (
            internals.default_device() if first is None else first.device
        )
        generator = internals.default_generator(torch.device(device))
    return () if generator is None else ((generator, generator.get_state()),)
