"""What it means for a check that some of its hooks were off."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ..capture import FRAMEWORKS, Recorder
from ..capture.core.coverage import WHOLE, Gap
from ..capture.core.protocols import Part
from ..capture.self_test import trials_of
from ..source import cells, is_own, is_users, read_file
from ..source.files import compiled
from ..source.reachable import Scope, reachable, runs_unnamed_code
from ..source.scopes import frames_from, locals_of

_NAMES = {"torch": "PyTorch", "tensorflow": "TensorFlow", "jax": "JAX"}
#: Packages that stand for a framework, and those that import one without needing it.
_ALIASES = {"jaxlib": "jax", "tf_keras": "tensorflow", **{name: name for name in FRAMEWORKS}}


class Shortfall(NamedTuple):
    sentence: str
    #: Set if something that the user asked for has gone unchecked.
    fault: Exception | None


def shortfalls(recorder: Recorder, numeric: bool, first_cell: int) -> list[Shortfall]:
    """A gap matters only if the code may have used its framework."""
    needed = {WHOLE, *[Part.CUSTOM_RULES] * numeric, *[Part.UPDATES] * recorder.stopping}
    scopes = list(_checked_code(recorder, first_cell))
    return [
        Shortfall(_describe(gap), reason if gap.part in needed else None)
        for gap, reason in recorder.coverage.gaps.items()
        if gap.framework in recorder.trace.frameworks or _may_use(gap.framework, scopes)
    ]


def _checked_code(recorder: Recorder, first_cell: int) -> Iterator[Scope]:
    """The code around the check, its cells or script, and what has called other frameworks."""
    for frame in frames_from(sys._getframe()):
        if is_users(frame.f_code.co_filename):
            yield Scope(frame.f_code, {**frame.f_globals, **locals_of(frame)})
    main = vars(sys.modules["__main__"])
    is_script = "__file__" in main and not cells.running_shell()
    script = read_file(main["__file__"]) if is_script else None
    for text in [script.text] if script and script.editable else cells.python_since(first_cell):
        yield from (Scope(code, main) for code in compiled(text)[:1])
    for span in {id(span.code): span for span in recorder.sites.spans()}.values():
        if span.code:
            yield Scope(span.code, span.namespace)


def _describe(gap: Gap) -> str:
    trials, name = trials_of(gap.framework), _NAMES[gap.framework]
    what = f"{name}'s {gap.part} were not followed" if gap.part else f"{name} was not checked"
    return (
        f"{what}: the hooks do not work on {name} {trials.release()}. jupyter-gradscope is tested "
        f"with {trials.TESTED[0]} to {trials.TESTED[-1]}."
    )


def _may_use(framework: str, scopes: Sequence[Scope]) -> bool:
    if not scopes or any(map(runs_unnamed_code, scopes)):
        return True
    packages = {package for thing in reachable(scopes) for package in _packages_of(thing)}
    return any(_is_built_on(package, framework) for package in packages)


def _packages_of(thing: Any) -> set[str]:
    kind = type(thing)
    if issubclass(kind, ModuleType):
        modules = [vars(thing).get("__name__")]
    elif kind is FunctionType:
        modules = [thing.__globals__.get("__name__")]
    else:
        modules = [base.__module__ for base in (thing if issubclass(kind, type) else kind).__mro__]
    return {str(module).partition(".")[0] for module in modules}


def _is_built_on(package: str, framework: str) -> bool:
    """TensorFlow imports JAX and Keras imports all that it finds, whatever they compute with."""
    if package in _ALIASES:
        return _ALIASES[package] == framework
    top = sys.modules.get(package)
    if package == "keras":
        return bool(top and top.backend.backend() == framework)
    filename = getattr(top, "__dict__", {}).get("__file__")
    if not filename or is_own(filename) or is_users(filename):
        return False  # the user's own modules have been looked into
    modules = (m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package)
    held = (thing for module in modules for thing in list(getattr(module, "__dict__", {}).values()))
    return any(issubclass(type(t), ModuleType) and framework in _packages_of(t) for t in held)
