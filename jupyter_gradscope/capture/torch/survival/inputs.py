"""The data that the current step has read, for `report.batch`."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....source import Site
from ....source.scopes import users_variables
from .. import internals
from ..variables import Variables

MAX_INPUTS = 32


class _Note(NamedTuple):
    tensor: Tensor
    #: The module that it was passed to, and as which argument.
    module: type[nn.Module] | None = None
    argument: int | str = 0
    key: str | None = None


Notes = dict[int, _Note]


class Inputs:
    """Data is what has no gradient and goes into a model, or meets its results outside it."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._notes: Notes = {}
        self._round_is_over = False
        #: The previous round's, and whether this one goes on from its results, as a generator's
        #: does from the images that the critic has already seen.
        self._earlier: Notes = {}
        self._continues = False
        self._first_node = 0
        self._frozen: Notes | None = None

    def note_call(self, module: nn.Module, args: Iterable[Any], kwargs: Mapping[str, Any]) -> None:
        if not torch.is_grad_enabled() and self._notes:
            return  # an evaluation
        notes = self._open()
        for argument, given in itertools.chain(enumerate(args), kwargs.items()):
            for key, tensor in _items(given):
                if (node := tensor.grad_fn) is not None:
                    self._continues |= internals.node_number(node) < self._first_node
                elif len(notes) < MAX_INPUTS:
                    notes.setdefault(id(tensor), _Note(tensor, type(module), argument, key))

    def note_operands(self, operands: Iterable[Any]) -> None:
        """Of an op outside any module whose result has a gradient."""
        for operand in operands:
            for _, tensor in _items(operand):
                if not tensor.requires_grad and tensor.dim() and len(self._open()) < MAX_INPUTS:
                    self._notes.setdefault(id(tensor), _Note(tensor))

    def end_round(self, site: Site) -> None:
        """A gradient call frees its graph. Its data counts until other data comes."""
        self._round_is_over, self._first_node = True, internals.next_node_number()

    def so_far(self) -> Notes:
        return dict(self._notes)

    def insist_on(self, notes: Notes | None) -> None:
        """These, and not the latest, are the inputs that did the damage."""
        self._frozen = notes

    def batch(self) -> dict[str, Tensor]:
        notes = self._frozen or (self._earlier if self._continues else {}) | self._notes
        held = _held(users_variables(sys._getframe()))
        names = {id(tensor): name for name, tensor in held}
        batch: dict[str, Tensor] = {}
        seen, unnamed = set(), itertools.count()
        for note in notes.values():
            tensor = _as_the_user_holds_it(note.tensor, held)
            name = names.get(id(tensor)) or _argument_name(note)
            if id(tensor) in seen or not self._is_data(tensor, named=name is not None):
                continue
            seen.add(id(tensor))
            while name is None or name in batch:
                name = f"input_{next(unnamed)}"
            batch[name] = tensor.detach().clone()  # a loader may fill the same memory again
        self._frozen = None
        return batch

    def _is_data(self, tensor: Tensor, named: bool) -> bool:
        variable = self._variables.known(tensor)
        if isinstance(tensor, nn.Parameter) or (variable and not variable.trainable):
            return False
        readable = internals.has_plain_numbers(tensor) and not internals.is_wrapped(tensor)
        return readable and (named or tensor.dim() > 0)

    def _open(self) -> Notes:
        if self._round_is_over:
            self._earlier, self._continues = self._notes, False
            self._notes, self._round_is_over = {}, False
        return self._notes


def _items(thing: Any) -> Iterator[tuple[Any, Tensor]]:
    """A tensor, or those in a batch that is a tuple, list or mapping, with their keys."""
    if isinstance(thing, Tensor):
        yield None, thing
    elif issubclass(type(thing), Mapping | tuple | list) and len(thing) <= MAX_INPUTS:
        pairs = thing.items() if isinstance(thing, Mapping) else enumerate(thing)
        yield from ((key, item) for key, item in pairs if isinstance(item, Tensor))


def _held(variables: list[tuple[str, Any]]) -> list[tuple[str, Tensor]]:
    """Tensors by their keys in mappings, then by the user's variables, the outermost last."""
    mappings = (thing for _, thing in variables if type(thing) is dict)
    keyed = [(k, t) for thing in mappings for k, t in _items(thing) if isinstance(k, str)]
    return keyed + [(name, thing) for name, thing in variables if issubclass(type(thing), Tensor)]


def _as_the_user_holds_it(tensor: Tensor, held: list[tuple[str, Tensor]]) -> Tensor:
    """`labels` for `labels[1:]` or `labels.view(-1)`, but not a data set for one batch of it."""
    if any(other is tensor for _, other in held) or not (key := internals.storage_key(tensor)):
        return tensor
    for _, other in held:
        if internals.storage_key(other) == key and other.numel() < 2 * tensor.numel():
            start = other.storage_offset()
            if start <= tensor.storage_offset() < start + other.numel() >= start + tensor.numel():
                return other
    return tensor


def _argument_name(note: _Note) -> str | None:
    if note.module is None or isinstance(note.key, str):
        return note.key
    name = note.argument
    if isinstance(name, int):
        parameters = list(inspect.signature(note.module.forward).parameters.values())[1:]
        if name >= len(parameters) or parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            return None
        name = parameters[name].name
    return name if note.key is None else f"{name}[{note.key}]"
