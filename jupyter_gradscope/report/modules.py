"""Paths of modules and layers, such as `encoder.fc` in PyTorch and `encoder/dense` in Keras."""

from __future__ import annotations

import re
from collections.abc import Collection

_PATH = re.compile(r"([^\[\]()]+)[./][^./\[\]()]+")
_SEPARATOR = re.compile(r"(?=[./])")


def module_of_parameter(name: str, scopes: Collection[str]) -> str:
    """The module that holds a parameter, spelled as it is among the `scopes` of the ops."""
    held = _PATH.fullmatch(name)
    if held is None:
        return ""
    # The path of a Keras weight may leave out the models around its layer.
    longer = [scope for scope in scopes if scope.endswith(f"/{held[1]}")]
    return longer[0] if len(longer) == 1 and held[1] not in scopes else held[1]


def enclosing(module: str) -> list[str]:
    """`a`, `a.b` and `a.b.c` for the last."""
    parts = _SEPARATOR.split(module) if module else []
    return ["".join(parts[: depth + 1]) for depth in range(len(parts))]
