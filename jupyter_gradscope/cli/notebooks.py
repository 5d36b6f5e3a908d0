"""Runs a notebook's cells in an IPython shell in this process, as a kernel would."""

from __future__ import annotations

import os
import sys
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from ..notebook import load_ipython_extension
from .ipynb import NotebookFile


class Shell(InteractiveShell):
    def enable_gui(self, gui: Any = None) -> None:
        """`%matplotlib` asks for an event loop, which a batch run has no use for."""

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        if not issubclass(etype, SystemExit):
            print(self.InteractiveTB.stb2text(stb), file=sys.stderr)


class Notebook:
    def __init__(self, name: str) -> None:
        self.file = NotebookFile(name)

    def run_code(self) -> None:
        """Raises what the first failing cell did."""
        os.chdir(self.file.path.parent)
        os.environ.setdefault("MPLBACKEND", "agg")  # or `pyplot.show()` would wait for a person
        sys.argv[:] = [self.file.name]
        if not sys.flags.safe_path:
            sys.path[0] = str(self.file.path.parent)
        config = Config(HistoryManager={"enabled": False})
        if not sys.stderr.isatty():
            config.InteractiveShell.colors = "nocolor"
        shell: Any = Shell.instance(config=config)
        load_ipython_extension(shell)
        for cell in self.file.cells:
            result = shell.run_cell(cell.text, store_history=True, cell_id=str(cell.position))
            if "raises-exception" not in cell.tags or not isinstance(
                result.error_in_exec or result.error_before_exec, Exception
            ):
                result.raise_error()

    def show_failure(self, error: BaseException) -> None:
        """The shell has shown it."""
