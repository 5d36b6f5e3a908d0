"""Writes an edit to one of the user's files."""

from __future__ import annotations

import contextlib
import importlib.util
import linecache
import os

from ..atomic import write_atomically


def replace_content(path: str, data: bytes) -> None:
    """Write atomically, and drop what Python has cached of the old text."""
    write_atomically(path, data)
    linecache.cache.pop(path, None)
    # Python trusts its cache if the size and the second of the last change are as before.
    with contextlib.suppress(OSError, NotImplementedError):
        os.unlink(importlib.util.cache_from_source(path))
