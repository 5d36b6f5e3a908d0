"""From a file to a report, or to a message that says what is wrong with the file."""

from __future__ import annotations

import json
import re
import stat
from pathlib import Path
from typing import Any

from ..report import Report
from .bulk import collector_paused
from .schema import REPORT
from .shapes import Damaged
from .versions import migrate, present_version

FORMAT = "jupyter-gradscope-report"
#: A report takes several times its file's size in memory. `save` stays below this.
MAX_BYTES = 256 * 2**20

_OPENING = f'{{"format":"{FORMAT}"'
_MARK = re.compile(rf'"format"\s*:\s*"{FORMAT}"')


class Unreadable(ValueError):
    """Its message goes on from the name of the file."""


@collector_paused()
def read_report(path: Path) -> Report:
    try:
        return _decode(_parse(_text_of(path)))
    except Unreadable as problem:
        raise ValueError(f"{path} {problem}") from None


def _text_of(path: Path) -> str:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise Unreadable("is not a regular file")
    if status.st_size > MAX_BYTES:
        raise Unreadable(
            f"is too large: it has {status.st_size / 2**20:,.0f} MB, "
            f"and a saved report has at most {MAX_BYTES / 2**20:,.0f} MB"
        )
    data = path.read_bytes()
    # An editor or a shell may have saved it again, with a BOM or as UTF-16.
    return data.decode(json.detect_encoding(data), errors="replace")


def _parse(text: str) -> dict[str, Any]:
    start = text[:1000].strip()
    if not start:
        raise Unreadable("is empty")
    if start.lower().startswith(("<!doctype html", "<html")):
        raise Unreadable("is an HTML page, for a browser; only a report saved as .json loads")
    foreign = Unreadable("is not a jupyter-gradscope report")
    if _OPENING.startswith(start):
        raise Unreadable("is truncated: it ends in its first line")
    if not (start.startswith("{") and _MARK.search(text)):
        raise foreign
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        # The parser points to the start of a word, number or string that it could not finish.
        if error.msg.startswith("Unterminated") or not re.search(r"[\]},]", text[error.pos :]):
            raise Unreadable(f"is truncated: it ends after {len(text):,} characters") from None
        raise Unreadable(f"is damaged: it is not valid JSON ({error})") from None
    except (RecursionError, ValueError) as error:
        raise Unreadable(f"is damaged: {error}") from None
    if data.get("format") != FORMAT:
        raise foreign
    return dict(data)


def _decode(data: dict[str, Any]) -> Report:
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise Unreadable("is damaged: it has no valid format version")
    if version > present_version():
        raise Unreadable(
            f"is from a newer jupyter-gradscope: it has format version {version}, and this release "
            f"reads up to version {present_version()}. Upgrade jupyter-gradscope to open it"
        )
    try:
        migrate(data, version)
        report: Report = REPORT.read(data)
    except (Damaged, LookupError, TypeError, OverflowError) as damage:
        raise Unreadable(f"is damaged: {damage}") from None
    return report
