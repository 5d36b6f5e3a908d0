"""A notebook file: its code cells, and the same file with some of them changed."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..source import split_lines
from .console import UsageError

_SOURCE = re.compile(r'"source"\s*:\s*')


class Cell(NamedTuple):
    #: Among all the notebook's cells.
    position: int
    text: str
    tags: list[str]


class NotebookFile:
    def __init__(self, name: str) -> None:
        self.name, self.path = name, Path(name).absolute()
        try:
            self.data = self.path.read_bytes()
            self._encoding = json.detect_encoding(self.data)
            self._text = self.data.decode(self._encoding)
            content = json.loads(self._text)
        except OSError as problem:
            raise UsageError(f"{name} cannot be read: {problem.strerror}") from None
        except (ValueError, RecursionError) as problem:
            raise UsageError(f"{name} is not a notebook: it is not JSON ({problem})") from None
        try:
            language = _language(content.get("metadata") or {})
            cells = [_cell(*pair) for pair in enumerate(content["cells"]) if _is_code(pair[1])]
        except (AttributeError, LookupError, TypeError):
            raise UsageError(f"{name} is not a notebook in the format nbformat 4") from None
        if not language.lower().startswith(("python", "ipython")):
            raise UsageError(f"{name} is a notebook in {language}, not in Python")
        #: The cells that run. The first is `Cell [1]`, as after Restart and Run All.
        self.cells = [c for c in cells if c.text.strip() and "skip-execution" not in c.tags]

    def with_sources(self, sources: dict[int, str]) -> bytes:
        """The file with new texts for the cells at these positions, and no other byte changed."""
        text = self._text
        for position, source in sources.items():
            text = _with_source(text, position, source)
        return text.encode(self._encoding)


def _language(metadata: dict[str, Any]) -> str:
    named = (metadata.get("kernelspec") or {}).get("language")
    return str(named or (metadata.get("language_info") or {}).get("name") or "python")


def _is_code(cell: dict[str, Any]) -> bool:
    """An unknown type raises, since passing over such a cell could pass over the fault."""
    return {"code": True, "markdown": False, "raw": False}[cell["cell_type"]]


def _cell(position: int, cell: dict[str, Any]) -> Cell:
    return Cell(position, "".join(cell["source"]), (cell.get("metadata") or {}).get("tags") or [])


def _with_source(text: str, position: int, source: str) -> str:
    old = json.loads(text)["cells"][position]["source"]
    new = source if isinstance(old, str) else split_lines(source)
    # Other cells, outputs and metadata may hold the same text, so each place is tried.
    for key in _SOURCE.finditer(text):
        value, end = json.JSONDecoder().raw_decode(text, key.end())
        if value == old:
            gap = key[0].partition(":")[2]
            edited = text[: key.end()] + _laid_out(new, text[key.end() : end], gap) + text[end:]
            if json.loads(edited)["cells"][position]["source"] == new:
                return edited
    raise ValueError("its cell was not found in the file")


def _laid_out(new: str | list[str], old: str, gap: str) -> str:
    """`new` as JSON, laid out as `old` is. `gap` follows a comma in a list on one line."""

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=old.isascii())

    if isinstance(new, str):
        return quoted(new)
    inside = old[1:-1]
    before, after = inside[: -len(inside.lstrip())], inside[len(inside.rstrip()) :]
    return f"[{before}{f',{before or gap}'.join(map(quoted, new))}{after}]"
