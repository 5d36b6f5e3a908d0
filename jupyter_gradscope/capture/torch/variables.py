"""Parameters, buffers and modules, under the names that the user knows them by."""

from __future__ import annotations

import sys
import weakref
from types import FrameType
from typing import Any

from torch import Tensor, nn

from ...source.scopes import attributes_of, frames_from, locals_of, users_variables
from ...trace import Variable
from ..core.recorder import Recorder
from . import internals, state
from .identity import ByIdentity
from .keras import internals as keras_internals

_UNNAMED = "an unnamed tensor"
#: A longer list or dict is data, and is not searched for a tensor's name.
_SEARCHED_ITEMS = 1000
#: The user's variables are searched for so many unknown tensors in a segment, and then ever less.
_SEARCHES = 32


class Variables:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._variables = ByIdentity[Tensor, Variable]()
        recorder.on_release(self._variables.clear)
        #: For each module, every path to it, since blocks may share one. Empty for a Keras
        #: layer, and for a helper that belongs to no model and has no state.
        self._paths = ByIdentity[nn.Module, list[str]]()
        #: A leaf that is made anew in every step is the same variable to the user.
        self._leaves: dict[str, tuple[Variable, int]] = {}
        #: What the latest search found, by id; and a segment with its count of unknown tensors.
        self._names: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self._unknown = -1, 0

    def known(self, tensor: Tensor) -> Variable | None:
        variable: Variable | None = self._variables.get(tensor)
        return variable

    def tensors(self) -> list[tuple[Tensor, Variable]]:
        return self._variables.items()

    def of(self, tensor: Tensor) -> Variable | None:
        """The variable that a tensor is, if it is a parameter, a buffer or a trainable leaf."""
        variable = self.known(tensor)
        if variable is None and (variable := self._meet(tensor)):
            self._variables[tensor] = variable
        if variable is not None:
            self._recorder.before_change("torch", tensor)
        return variable

    def join(self, module: nn.Module, name: str, shard: Tensor, whole: Tensor) -> None:
        """FSDP's two tensors for one parameter are one variable, which lasts in the shard."""
        path = f"{self.path_of(module, '')}.{name}"
        variable = self.known(shard) or Variable(path, True)
        self._variables[shard] = self._variables[whole] = variable
        state.transient[whole] = shard

    def sole_path(self, module: nn.Module) -> str | None:
        """Of a module that is known and is at one place in its model, as nearly all are."""
        paths = self._paths.get(module)
        return paths[0] if paths and len(paths) == 1 else None

    def path_of(self, module: nn.Module, parent: str) -> str:
        if path := self.sole_path(module):
            return path
        if keras_internals.is_layer(module):
            if module not in self._paths:
                self._adopt_layer(module)
            return f"{parent}/{module.name}".lstrip("/")
        if module not in self._paths:
            # It may have joined the running model since that was named.
            self._survey(again=bool(parent and _state_of(module)) and self._may_search())
        own = type(module).__name__
        if module not in self._paths:
            if parent and not any(_state_of(m) for _, m in internals.modules_in(module)):
                self._paths[module] = []
            else:
                name = f"{parent}.{own}" if parent else _attribute_that_is(module) or own
                self._adopt(module, name, rename=False, unlisted=bool(parent))
        paths: list[str] = self._paths[module]
        if not paths:
            return parent if parent.endswith(f".{own}") else f"{parent}.{own}".lstrip(".")
        return next((path for path in paths if path.startswith(f"{parent}.")), paths[0])

    def _meet(self, tensor: Tensor) -> Variable | None:
        if isinstance(tensor, nn.Parameter):
            if searching := self._may_search():
                self._survey()
                if tensor.requires_grad and not self.known(tensor):
                    self._survey(again=True)  # it has joined a model since
            if known := self.known(tensor):
                return known
            # Keras keeps its metrics, counters and seeds in parameters too.
            name = self._name(tensor, searching)
            if not (name or tensor.requires_grad):
                return None
            return Variable(name or _UNNAMED, True, unlisted=not name)
        if not (tensor.requires_grad and tensor.is_leaf):
            return None
        base = internals.base_of(tensor)  # a view taken under `no_grad` passes for a leaf
        if base is not tensor and base.requires_grad and not internals.is_wrapped(tensor):
            return None
        # `torch.func.grad` differentiates a wrapper around the user's tensor.
        own = internals.unwrap(tensor)
        name = known.name if (known := self.known(own)) else self._name(own, self._may_search())
        name = name or (self._name(tensor, True) if own is not tensor else None) or _UNNAMED
        segment = self._recorder.segment_number
        variable, met_in = self._leaves.get(name, (None, segment))
        if variable is None or met_in == segment:
            variable = Variable(name, True)
        self._leaves[name] = variable, segment
        return variable

    def _may_search(self) -> bool:
        segment = self._recorder.segment_number
        count = 1 + (self._unknown[1] if self._unknown[0] == segment else 0)
        self._unknown = segment, count
        return count <= _SEARCHES or count.bit_count() == 1

    def _name(self, tensor: Tensor, searching: bool) -> str | None:
        if searching:
            self._names = _named_tensors()
        found = self._names.get(id(tensor))
        return found[1] if found and found[0]() is tensor else None

    def find_holder(self, tensor: Tensor) -> None:
        """Name the model that has this tensor's memory, if the running code can reach one."""
        key, frames = internals.storage_key(tensor), frames_from(sys._getframe())
        things = [thing for _, thing in _users_variables()]
        things += (held for f in frames for name, held in locals_of(f).items() if name == "self")
        things += [held for thing in things for held in list(attributes_of(thing).values())]
        models = {id(x): x for x in things if issubclass(type(x), nn.Module)}.values()
        parts = [internals.modules_in(x) for x in models if internals.is_built_module(x)]
        for modules in sorted(parts, key=len, reverse=True):
            if any(internals.storage_key(t) == key for _, m in modules for t in _state_of(m)):
                self.path_of(modules[0][1], "")
                return

    def _survey(self, again: bool = False) -> None:
        """Name the modules that the user's variables hold; a whole model renames its parts."""
        found = {
            id(thing): (name, thing)
            for name, thing in users_variables(_outside_forward())
            if issubclass(type(thing), nn.Module)
            if (again or thing not in self._paths) and internals.is_built_module(thing)
        }
        for name, module in sorted(
            found.values(), key=lambda pair: len(internals.modules_in(pair[1]))
        ):
            self._adopt(module, name, rename=True)

    def _adopt(self, root: nn.Module, name: str, rename: bool, unlisted: bool = False) -> None:
        if keras_internals.is_layer(root):
            return self._adopt_layer(root)
        paths: dict[int, list[str]] = {}
        modules, named = internals.modules_in(root, name), set()
        for path, module in modules:
            paths.setdefault(id(module), []).append(_tidy(path))
        for _, module in modules:
            if keras_internals.is_layer(module):
                self._adopt_layer(module)
            elif rename or not self._paths.get(module):
                self._paths[module] = paths[id(module)]
        for trainable, own in ((True, internals.parameters_of), (False, internals.buffers_of)):
            for path, tensor in ((f"{p}.{k}", t) for p, m in modules for k, t in own(m).items()):
                lent = trainable and not isinstance(tensor, nn.Parameter)  # by `functional_call`
                if tensor is None or lent or id(tensor) in named:
                    continue
                named.add(id(tensor))
                variable = self._variables.setdefault(tensor, Variable(_UNNAMED, trainable))
                if rename or variable.name == _UNNAMED:
                    variable.unlisted = unlisted
                if (rename and "/" not in variable.name) or variable.name == _UNNAMED:
                    variable.name = _tidy(path)
        return None

    def _adopt_layer(self, layer: Any) -> None:
        """A Keras weight goes by its path, as on Keras' other back ends."""
        tensors = [(weight, keras_internals.tensor_behind(weight)) for weight in layer.weights]
        for weight, tensor in tensors:
            if tensor is not None and "/" in weight.path:  # else a wrapped module's, named there
                variable = self._variables.setdefault(tensor, Variable(_UNNAMED, True))
                variable.name, variable.trainable = weight.path, weight.trainable
        if layer.built and all(tensor is not None for _, tensor in tensors):
            self._paths[layer] = []


def _state_of(module: nn.Module) -> list[Tensor]:
    own = (*internals.parameters_of(module).values(), *internals.buffers_of(module).values())
    return [tensor for tensor in own if tensor is not None]


def _attribute_that_is(module: nn.Module) -> str | None:
    """`trainer.model`, where no variable of the user's holds the model itself."""
    for name, thing in _users_variables():
        if held := [key for key, each in list(attributes_of(thing).items()) if each is module]:
            return f"{name}.{min(held, key=len)}"
    return None


def _tidy(path: str) -> str:
    return path.replace("._orig_mod", "")  # the wrapper of torch.compile


def _outside_forward() -> FrameType | None:
    """A variable of a running `forward`, such as a loop's, does not make a layer a model."""
    outside: FrameType | None = sys._getframe(2)
    for frame in frames_from(outside):
        if frame.f_code.co_name == "forward":
            outside = frame.f_back
    return outside


def _users_variables() -> list[tuple[str, Any]]:
    """Outermost first, since a cell's `model` says more than a function's argument."""
    return users_variables(sys._getframe())[::-1]


def _named_tensors() -> dict[int, tuple[weakref.ref[Tensor], str]]:
    variables = _users_variables()
    own = {id(thing): (thing, name) for name, thing in reversed(variables)}
    found = {key: pair for key, pair in own.items() if issubclass(type(pair[0]), Tensor)}
    for name, thing in reversed(variables):
        if type(thing) in (list, tuple, dict) and len(thing) <= _SEARCHED_ITEMS:
            items = dict(thing) if isinstance(thing, dict) else dict(enumerate(thing))
            # Where its fellows have no names of their own, a tensor's is only a loop variable.
            fellows = items.values()
            if all(isinstance(x, Tensor) for x in fellows) and any(
                id(x) not in own for x in fellows
            ):
                found |= {id(x): (x, f"{name}[{key!r}]") for key, x in reversed(items.items())}
    return {key: (weakref.ref(tensor), name) for key, (tensor, name) in found.items()}
