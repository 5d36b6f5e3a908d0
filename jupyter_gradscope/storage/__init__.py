"""Reports in files: versioned JSON that `load` opens, and an HTML page for a browser."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..report import Report


def load(path: str | os.PathLike[str]) -> Report:
    """Open a report that `report.save("name.json")` wrote. It needs no framework.

    The files of many ranks are merged: give their folder, or the name that they were saved under.

    Raises `ValueError`, with the cause, for a file that is truncated, damaged, too large, from a
    newer release, or no report at all, and for files that are not the ranks of one run.
    """
    # These bring in NumPy, which importing the package should not.
    from ..report.merging import merge, rank_files
    from .reading import read_report

    path = Path(path).expanduser()
    if files := [] if path.is_file() else rank_files(path):
        return merge({file: read_report(file) for file in files})
    if path.is_dir():
        raise FileNotFoundError(f"there is no .json report in the folder {path}")
    return read_report(path)
