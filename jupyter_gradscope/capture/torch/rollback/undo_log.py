"""What the current step has changed, so that it can be undone."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ....source import Site
from .. import internals, norms, state
from ..identity import ByIdentity
from ..keras.internals import tensor_behind
from ..optimizers import KerasOptimizer, trained_by

#: A buffer up to this size is copied in every step. A larger one is usually a constant, and is
#: copied only when a write to it is seen, or before code whose writes cannot be seen.
SMALL_BUFFER = 2**18
#: Copies of this size are always made; larger ones where the device has room to spare.
_ALWAYS_COPIED = 64 * 2**20
_HOST_LIMIT = 4 * 2**30
_is_given = functools.partial(operator.is_not, None)


class Content(NamedTuple):
    #: None where none was made.
    copy: Tensor | None
    version: int
    #: The memory that the tensor had, since `.data` may be assigned.
    memory: Tensor | None = None


class Buffer(NamedTuple):
    before: Tensor
    #: Another tensor than `before`, if one has been assigned to this attribute of this module.
    now: Tensor
    module: nn.Module | None = None
    name: str = ""


class Changes:
    """Tensors and modules' buffers as they were before some writes. It keeps no model alive."""

    def __init__(self) -> None:
        self.contents = ByIdentity[Tensor, Content]()
        self.bindings = ByIdentity[nn.Module, dict[str, Any]]()
        #: Whether the writes are known to be a part of the training loop.
        self.in_loop = False

    def save(self, tensor: Tensor, copied: bool) -> Tensor | None:
        """Before a write. Gives the copy, if it has made one: only the first counts."""
        saved = self.contents.get(tensor)
        if saved is not None and (saved.copy is not None or saved.memory is not None):
            return None
        memory = tensor.detach()
        copy = memory.clone() if copied and is_plain(tensor) and has_room([tensor]) else None
        self.contents[tensor] = Content(copy, internals.version(tensor), memory)
        return copy

    def save_bindings(self, module: nn.Module) -> None:
        if module not in self.bindings:
            self.bindings[module] = dict(internals.buffers_of(module).items())

    def written(self) -> ByIdentity[object, None]:
        found = ByIdentity[object, None]()
        found.update((thing, None) for thing in (*self.contents, *self.bindings))
        return found

    def buffers(self, is_buffer: Callable[[Tensor], bool]) -> Iterator[Buffer]:
        """Those that may have changed."""
        for module, saved in self.bindings.items():
            for name, now in internals.buffers_of(module).items():
                before = saved.get(name)
                if now is not before and now is not None and before is not None:
                    yield Buffer(before, now, module, name)
        for tensor, content in self.contents.items():
            if content.copy is not None and is_buffer(tensor):
                yield Buffer(tensor, tensor)

    def undo(self, only_damage: bool) -> list[Tensor]:
        """Gives the tensors that should have been put back, and of which there is no copy."""
        for module, saved in self.bindings.items():
            buffers = internals.buffers_of(module)
            for name, now in list(buffers.items()):
                spared = only_damage and (now is None or norms.is_finite(now))
                if now is not saved.get(name, now) and not spared:
                    buffers[name] = saved[name]
        missed = []
        for tensor, (copy, version, memory) in self.contents.items():
            if only_damage and norms.is_finite(tensor):
                continue
            if copy is None:
                written = memory is not None or internals.version(tensor) != version
                missed += [tensor] * (written and not only_damage)
                continue
            if memory is not None and internals.storage_key(memory) != internals.storage_key(
                tensor
            ):
                tensor.data = memory
            state.put_content(tensor, copy)
        return missed


class UndoLog:
    def __init__(self) -> None:
        self.step = Changes()
        #: By their site: writes before the step's gradient and outside any module, which may
        #: instead be the end of the previous step, as an average of the weights is.
        self.between: dict[Site, Changes] = {}
        self._states = ByIdentity[Optimizer, Any]()
        #: The copies of buffers, which are filled again in each step.
        self._spares = ByIdentity[Tensor, Content]()

    def commit(self) -> None:
        """The step was healthy."""
        self.step.contents.clear()
        self.step.bindings.clear()
        self._states.clear()
        self.between = {}

    def copy_of(self, tensor: Tensor) -> Tensor | None:
        for changes in (self.step, *self.between.values()):
            if (saved := changes.contents.get(tensor)) is not None:
                return saved.copy  # type: ignore[no-any-return]
        return None

    def buffers(self, is_buffer: Callable[[Tensor], bool]) -> list[Buffer]:
        every = (self.step, *self.between.values())
        return [
            b for each in every if each.contents or each.bindings for b in each.buffers(is_buffer)
        ]

    def save_buffers(self, root: nn.Module, unseen: bool) -> None:
        """Before a model runs, since kernels write to buffers without saying so."""
        step, tensors, copies = self.step, [], []
        modules = [root]
        for module in modules:
            if children := internals.children_of(module):
                modules += filter(_is_given, children.values())
        for module in filter(internals.buffers_of, modules):
            hidden = unseen or isinstance(module, torch.jit.ScriptModule)
            step.save_bindings(module)
            for tensor in internals.buffers_of(module).values():
                if tensor is not None and (copy := self._spare_for(tensor, hidden)) is not None:
                    tensors.append(tensor.detach())
                    copies.append(copy)
        if copies:
            internals.copy_all(copies, tensors)

    def save_optimizer(self, optimizer: Optimizer) -> bool:
        """Before a step: its weights and its state. False if there is no room for them."""
        tensors, current = trained_by(optimizer), None
        if isinstance(optimizer, KerasOptimizer):  # its state lasts, and is written in place
            found = map(tensor_behind, optimizer.original.variables)
            tensors += [tensor for tensor in found if tensor is not None]
        elif optimizer in self._states:
            return True
        else:
            current = state.optimizer_state(optimizer)
        if not has_room([*tensors, *state.tensors_of(current)]):
            return False
        if current is not None:
            self._states[optimizer] = state.map_state(current, Tensor, _copy)
        for tensor in tensors:
            self.step.contents.setdefault(tensor, Content(_copy(tensor), 0))
        return True

    def roll_back(self, is_in_step: Callable[[Site], bool]) -> list[Tensor]:
        """Gives the tensors that the step has changed, and of which there is no copy."""
        with torch.no_grad():
            missed = self.step.undo(only_damage=False)
            for site, changes in reversed(self.between.items()):
                missed += changes.undo(only_damage=not is_in_step(site))
            for optimizer, saved in self._states.items():
                state.put_optimizer_state(optimizer, saved)
        self.commit()
        return missed

    def _spare_for(self, tensor: Tensor, unseen: bool) -> Tensor | None:
        """Puts a buffer in the log, and gives the copy that is still to be filled."""
        saved = self.step.contents.get(tensor)
        if saved is not None and (saved.copy is not None or saved.memory is not None or not unseen):
            return None
        spare, version = self._spares.get(tensor), internals.version(tensor)
        if spare is None or not _alike(spare.copy, tensor):
            if not is_plain(tensor):
                return None
            if tensor.nbytes > SMALL_BUFFER and not (unseen and has_room([tensor])):
                self.step.contents[tensor] = Content(None, version)
                return None
            with torch.inference_mode(False):
                spare = Content(torch.empty_like(tensor, requires_grad=False), version)
            self._spares[tensor] = spare
        self.step.contents[tensor] = spare
        return spare.copy  # type: ignore[no-any-return]


def is_plain(tensor: Tensor) -> bool:
    """Whether it is dense and has numbers that can be copied and put back."""
    return (
        tensor.layout is torch.strided
        and not nn.parameter.is_lazy(tensor)
        and state.has_numbers(tensor.detach())
    )


def has_room(tensors: list[Tensor]) -> bool:
    """Whether copies of these leave the user's own code the memory that it needs."""
    sizes: dict[torch.device, int] = {}
    for tensor in map(internals.shard_of, tensors):
        if not internals.has_plain_numbers(tensor):
            return False
        sizes[tensor.device] = sizes.get(tensor.device, 0) + tensor.numel() * tensor.element_size()
    return all(size <= _ALWAYS_COPIED or size <= _room(on) for on, size in sizes.items())


def _room(device: torch.device) -> int:
    if device.type == "cpu":
        return _HOST_LIMIT
    if device.type != "cuda":
        return 0
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return (free - torch.cuda.memory_allocated(device)) // 2


def _alike(copy: Tensor, tensor: Tensor) -> bool:
    return (
        copy.shape == tensor.shape and copy.dtype is tensor.dtype and copy.device == tensor.device
    )


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
