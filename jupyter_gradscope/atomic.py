"""Writes a file so that a crash or a full disk leaves the old one."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path


def write_atomically(path: str | Path, data: bytes) -> None:
    """Write through any symbolic link, and keep the permissions of a file that is there."""
    target = Path(path).resolve()
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError("the file is read-only")
    # Not `tempfile`, whose files only their owner may read.
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
