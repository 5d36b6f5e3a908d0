"""Every version of the format that was ever written stays readable.

To change the format: edit `schema`, append a migration here, and add the new version's files to
`tests/storage/versions`. Only the present version has a schema; older data is brought up to it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

#: The first takes the JSON of a version 1 file and edits it into version 2, and so on.
MIGRATIONS: list[Callable[[dict[str, Any]], None]] = []


def present_version() -> int:
    return len(MIGRATIONS) + 1


def migrate(data: dict[str, Any], version: int) -> None:
    for migration in MIGRATIONS[version - 1 :]:
        migration(data)
