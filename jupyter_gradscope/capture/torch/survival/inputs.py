"""The data that the current step has read, for `report.batch`."""

from __future__ import annotations

import inspect
import itertools
import sys
import weakref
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
        self._site: Site | None = None
        #: What the call at another place read before this one, such as a generator's noise.
        self._earlier: list[weakref.ref[Tensor]] = []
        self._earlier_site: Site | None = None
        self._frozen: Notes | None = None

    def note_call(self, module: nn.Module, args: Iterable[Any], kwargs: Mapping[str, Any]) -> None:
        if not torch.is_grad_enabled() and self._notes:
            return  # an evaluation
        notes = self._open()
        for argument, given in itertools.chain(enumerate(args), kwargs.items()):
            for key, tensor in _items(given):
                if len(notes) < MAX_INPUTS and tensor.is_leaf:
                    notes.setdefault(id(tensor), _Note(tensor, type(module), argument, key))

    def note_operands(self, operands: Iterable[Any]) -> None:
        """Of an op outside any module whose result has a gradient."""
        notes = self._open()
        for operand in operands:
            for _, tensor in _items(operand):
                if len(notes) < MAX_INPUTS and not tensor.requires_grad:
                    notes.setdefault(id(tensor), _Note(tensor))

    def end_round(self, site: Site) -> None:
        """A gradient call has freed its graph. Its data counts until other data comes."""
        self._round_is_over, self._site = True, site

    def so_far(self) -> Notes:
        return dict(self._notes)

    def insist_on(self, notes: Notes | None) -> None:
        """These, and not the latest, are the inputs that did the damage."""
        self._frozen = notes

    def batch(self) -> dict[str, Tensor]:
        notes = list((self._frozen or self._notes).values())
        variables = users_variables(sys._getframe())
        names = _names(variables)
        if self._earlier_site is not self._site and not self._frozen:
            own = {id(thing) for _, thing in variables}
            earlier = (ref() for ref in self._earlier)
            notes[:0] = [_Note(t) for t in earlier if t is not None and id(t) in own]
        batch: dict[str, Tensor] = {}
        seen, unnamed = set(), itertools.count()
        for note in notes:
            tensor = _as_the_user_holds_it(note.tensor, names)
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
            self._earlier = [weakref.ref(note.tensor) for note in self._notes.values()]
            self._earlier_site = self._site
            self._notes, self._round_is_over = {}, False
        return self._notes


def _items(thing: Any) -> Iterator[tuple[Any, Tensor]]:
    """A tensor, or those in a batch that is a tuple, list or mapping, with their keys."""
    if isinstance(thing, Tensor):
        yield None, thing
    elif issubclass(type(thing), Mapping | tuple | list) and len(thing) <= MAX_INPUTS:
        pairs = thing.items() if isinstance(thing, Mapping) else enumerate(thing)
        yield from ((key, item) for key, item in pairs if isinstance(item, Tensor))


def _names(variables: list[tuple[str, Any]]) -> dict[int, str]:
    """The outermost variable that holds each tensor; else its key in a mapping."""
    keys = {
        id(tensor): key
        for _, thing in variables
        if type(thing) is dict
        for key, tensor in _items(thing)
        if isinstance(key, str)
    }
    return keys | {id(thing): name for name, thing in variables if issubclass(type(thing), Tensor)}


def _as_the_user_holds_it(tensor: Tensor, names: dict[int, str]) -> Tensor:
    """`labels` for `labels[1:]` or `labels.view(-1)`, but not a data set for one batch of it."""
    base = internals.base_of(tensor)
    is_most_of_it = id(base) in names and 2 * tensor.numel() > base.numel()
    return base if id(tensor) not in names and is_most_of_it else tensor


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
