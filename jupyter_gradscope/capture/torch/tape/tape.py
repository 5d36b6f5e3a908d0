"""The light record of the latest steps: enough to compute them again, and none of their results."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....source import Site
from ....trace import Pass, Variable
from .. import internals
from ..catalogue import Kind
from ..keras.internals import tensor_behind

#: A section can be replayed for this many more: a generator is differentiated updates after it ran.
RECENT_SECTIONS = 6
#: Older ones are kept while the recent ones read their results, such as an epoch's preprocessing.
MAX_SECTIONS = 12
#: Outside tensors up to this size are kept with an old section; larger ones only by their owners.
SMALL = 2**16
#: A longer list is searched for tensors only if it starts with one.
_SEARCHED_LENGTH = 32
_LAST_READ = operator.attrgetter("last_read")
_CONSTANTS = frozenset({int, float, bool, str, slice, type(None), torch.Size, torch.dtype})


class Slot(weakref.ref[Tensor]):
    """Stands for a tensor that an entry made. Calling it gives the tensor, while that lives."""

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Outside(Slot):
    """Stands for a tensor that a section did not make: data, a weight, an earlier result."""

    # Most tensors leave these as they are, so the class holds them.
    tracked = False
    is_leaf = True
    #: Its numbers without its graph, where the tensor itself is not kept alive.
    alias: Tensor | None = None
    #: Its content as first read, where the section has `overwritten` that and could afford a copy.
    copy: Tensor | None = None
    overwritten = False
    #: Its slot in the earlier section that made it, or that last wrote to it.
    origin: Slot | None = None
    #: The code that is not on the tape and may have made it, as a phrase.
    unseen = ""
    received: Received | None = None

    def content(self) -> Tensor | None:
        """As it was first read, as far as that is known."""
        return next((t for t in (self.copy, self(), self.alias) if t is not None), None)


class Received(NamedTuple):
    """A collective has written to this tensor's memory. A replay reads what it left there."""

    tensor: weakref.ref[Tensor]
    site: Site
    #: What this rank put in.
    share: list[Slot]


@dataclass(slots=True, eq=False)
class Entry:
    """One call, with slots in place of its tensors."""

    function: Any
    kind: Kind
    args: Any
    kwargs: dict[str, Any]
    site: Site
    #: The path of the running module.
    scope: str
    grad_enabled: bool
    #: The dtype for each device type that autocast was on for.
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    #: For each tensor of the result; None where it gave back one that was known.
    results: list[Slot | None] | tuple[Slot | None, ...] = ()
    #: What it wrote to, with the tensors that those are views of.
    written: tuple[Slot, ...] = ()
    #: The states of the generators that it may have drawn from.
    random: tuple[tuple[torch.Generator, Tensor], ...] = ()
    failed: bool = False
    #: Of a custom function, a hook or a gradient call.
    detail: Any = None


@dataclass(slots=True, eq=False)
class Body:
    """One run of the user's Python that PyTorch called: a custom function's, or a hook's."""

    parameters: list[Slot | None] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    result: Any = None


@dataclass(slots=True, eq=False)
class Section:
    """The entries up to a final gradient call or an update."""

    number: int
    entries: list[Entry] = field(default_factory=list)
    #: By the tensor's id, which a later tensor may get too.
    slots: dict[int, Slot] = field(default_factory=dict)
    outside: list[Outside] = field(default_factory=list)
    #: Keep outside tensors alive: the small ones for good, the others until `let_go`.
    kept: list[Tensor] = field(default_factory=list)
    kept_for_good: list[Tensor] = field(default_factory=list)
    #: The slots whose copy or alias goes then too.
    large: list[Outside] = field(default_factory=list)
    #: By storage.
    received: dict[int, Received] = field(default_factory=dict)
    #: The bytes that we may be alone in keeping.
    size: int = 0
    #: The latest section that read one of its results.
    last_read: int = 0
    #: Whether its gradient call may yet be replayed, although the run has gone on.
    held: bool = False
    #: Noted for that replay, by when the tensors may be gone.
    variables: dict[Slot, Variable] = field(default_factory=dict)
    #: Its light gradient calls that kept their graph.
    open_calls: list[Pass] = field(default_factory=list)

    def let_go(self) -> None:
        self.held = False
        for slot in self.large:
            slot.alias = slot.copy = None
        self.large.clear()
        self.kept.clear()


class Tape:
    def __init__(self, variable_of: Callable[[Tensor], Variable | None]) -> None:
        self._variable_of = variable_of
        self.section = Section(0)
        self.earlier: deque[Section] = deque()
        #: By the site of their gradient call.
        self.held: dict[Site, Section] = {}
        #: Old entries, freed one for each new one. A heap that does not grow is not collected,
        #: and a collection goes through all of the user's objects.
        self.discarded: list[Entry] = []
        #: Where entries go: to the section, or to the body that is running.
        self.entries = self.section.entries
        #: What has run in this section without being taped.
        self.unseen = ""
        #: Past this `size`, a section no longer keeps what its bodies read.
        self.limit: float = float("inf")
        self._by_storage: dict[int, list[Outside]] = {}
        self._indexed = 0

    @property
    def in_body(self) -> bool:
        return self.entries is not self.section.entries

    def refer(self, argument: Any) -> Any:
        """An argument with slots for its tensors."""
        if type(argument) in _CONSTANTS:
            return argument
        if isinstance(argument, Tensor):
            slot = self.section.slots.get(id(argument))
            return slot if slot is not None and slot() is argument else self._meet(argument)
        if isinstance(argument, (tuple, list)):
            kind = list if isinstance(argument, list) else tuple
            if len(argument) <= _SEARCHED_LENGTH or isinstance(argument[0], Tensor | None):
                return kind(map(self.refer, argument))
            return kind(argument)
        if type(argument).__name__ == "Variable" and (own := tensor_behind(argument)) is not None:
            return self.refer(own)
        return argument

    def find(self, tensor: Tensor) -> Slot | None:
        slot = self.section.slots.get(id(tensor))
        return slot if slot is not None and slot() is tensor else None

    def made(self, tensor: Tensor) -> bool:
        return type(self.find(tensor)) is Slot

    def add(self, tensor: Tensor) -> Slot:
        slot = self.section.slots[id(tensor)] = Slot(tensor)
        return slot

    def forget(self, tensor: Tensor) -> None:
        """It has been changed in a way that cannot be replayed, so it is outside from here on."""
        self.section.slots.pop(id(tensor), None)

    def receive(self, targets: list[Tensor], share: list[Tensor], site: Site) -> None:
        slots = self.refer(share)
        for tensor in targets:
            self.forget(tensor)
            received = Received(weakref.ref(internals.base_of(tensor)), site, slots)
            self.section.received[internals.storage_key(tensor)] = received

    def sharing_memory_with(self, tensor: Tensor) -> list[Outside]:
        """The outside tensors that a write to this one changes."""
        outside = self.section.outside
        for slot in outside[self._indexed :]:
            if (other := slot()) is not None and (key := internals.storage_key(other)):
                self._by_storage.setdefault(key, []).append(slot)
        self._indexed = len(outside)
        return self._by_storage.get(internals.storage_key(tensor), [])

    def sources_of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The living tensors from which this step has computed these."""
        found: dict[Slot, None] = {}
        for section in (*list(self.earlier)[-1:], self.section):
            for tensor in tensors:
                if (slot := section.slots.get(id(tensor))) is not None and slot() is tensor:
                    found[slot] = None
            for entry in reversed(section.entries):
                if any(slot in found for slot in (*entry.results, *entry.written)):
                    found |= dict.fromkeys(slots_in([entry.args, entry.kwargs]))
        return [source for slot in found if (source := slot()) is not None]

    def overwrite(self, slot: Outside, copy: Tensor | None) -> None:
        slot.overwritten, slot.copy = True, copy
        if copy is not None and copy.nbytes > SMALL:
            self.section.large.append(slot)
        if self.held and (tensor := slot()) is not None:
            self.overwrite_in_held([tensor], [copy])

    def overwrite_in_held(self, tensors: Sequence[Tensor], copies: Sequence[Tensor | None]) -> None:
        """Give the held sections the old content of tensors that are about to change."""
        for section in self.held.values():
            slots = section.slots
            for tensor, copy in zip(tensors, copies, strict=True):
                slot = slots.get(id(tensor))
                if type(slot) is not Outside or slot() is not tensor:
                    continue
                if not slot.overwritten:
                    slot.overwritten, slot.copy = True, copy
                    section.large.append(slot)
                elif slot.copy is copy:  # which has been filled again
                    slot.copy = None

    def end_section(self) -> None:
        old = self.section
        if not old.entries:
            return
        if not old.held:
            old.let_go()
        old.last_read = old.number
        self.section = Section(old.number + 1)
        self.entries, self.unseen = self.section.entries, ""
        self._by_storage, self._indexed = {}, 0
        earlier = self.earlier
        earlier.append(old)
        if len(earlier) > RECENT_SECTIONS:
            # The first stays: what is computed before the loop may be read at any time.
            idle = min(itertools.islice(earlier, 1, None), key=_LAST_READ)
            if idle.last_read <= old.number - RECENT_SECTIONS or len(earlier) > MAX_SECTIONS:
                earlier.remove(idle)
                self.discarded = max(self.discarded, idle.entries[:], key=len)

    def clear(self) -> None:
        self.earlier.clear()
        self.held.clear()
        self.discarded.clear()
        self.section = Section(self.section.number + 1)
        self.entries, self._by_storage, self._indexed = self.section.entries, {}, 0

    def _meet(self, tensor: Tensor) -> Outside:
        section = self.section
        slot = section.slots[id(tensor)] = Outside(tensor)
        section.outside.append(slot)
        if type(tensor) is nn.Parameter and not section.received:
            slot.tracked = tensor.requires_grad
            return slot
        with internals.no_overrides():  # a subclass must not see our own calls
            received = section.received and section.received.get(internals.storage_key(tensor))
            if received and received.tensor() is not None:
                slot.received = received
            if tracked := tensor.requires_grad:
                slot.tracked, slot.is_leaf = True, tensor.is_leaf
            if isinstance(tensor, nn.Parameter):
                return slot
            size = tensor.numel() * tensor.element_size() if type(tensor) is Tensor else 0
            if not self._trace_back(tensor, slot):
                slot.unseen = self.unseen
                section.size += size
            if size > SMALL and section.size > self.limit:
                return slot
            # A deleted model must go, and a graph would bring stale nodes into the next step.
            if tracked or self._variable_of(tensor):
                slot.alias = tensor.detach()
                section.large += [slot] * (size > SMALL)
            else:
                (section.kept if size > SMALL else section.kept_for_good).append(tensor)
        return slot

    def _trace_back(self, tensor: Tensor, slot: Outside) -> bool:
        """Whether an earlier section knows the tensor."""
        known, key = False, id(tensor)
        for section in reversed(self.earlier):
            if key in section.slots and (earlier := section.slots[key])() is tensor:
                known = True
                if not isinstance(earlier, Outside) or _can_be_written_again(earlier):
                    slot.origin, section.last_read = earlier, self.section.number
                    break
                slot.unseen = earlier.unseen
                if earlier.origin is None:
                    break
        return known


def _can_be_written_again(slot: Outside) -> bool:
    """Whether it is data that its section changed in place, from content that is still known."""
    return slot.copy is not None and not slot.tracked


def slots_in(argument: Any) -> Iterator[Slot]:
    if isinstance(argument, Slot):
        yield argument
    elif type(argument) in (tuple, list):
        if len(argument) <= _SEARCHED_LENGTH or isinstance(argument[0], Slot | None):
            for item in argument:
                yield from slots_in(item)
    elif type(argument) is dict:
        for item in argument.values():
            yield from slots_in(item)
