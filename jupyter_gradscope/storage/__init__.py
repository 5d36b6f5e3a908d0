"""Reports in files: versioned JSON that `load` opens, and an HTML page for a browser."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..report import Report


def load(path: str | os.PathLike[str]) -> Report:
    """Open a report that `report.save("name.json")` wrote. It needs no framework.

    Raises `ValueError`, with the cause, for a file that is truncated, damaged, too large, from a
    newer release, or no report at all.
    """
    from .reading import read_report  # brings in NumPy, which importing the package should not

    return read_report(Path(path).expanduser())
