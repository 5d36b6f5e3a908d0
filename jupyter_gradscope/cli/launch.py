"""The other ranks that `torchrun` started on this machine, each under a `run` of its own."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from pathlib import Path

_POLL_SECONDS = 0.05


class Launch:
    """They meet in a scratch folder, because a script may have destroyed its process group."""

    def __init__(self) -> None:
        size = os.environ.get("LOCAL_WORLD_SIZE", "")
        self._size = int(size) if size.isdigit() and "TORCHELASTIC_RUN_ID" in os.environ else 1
        self._rank = os.environ.get("LOCAL_RANK", "0")
        # Each attempt has a folder with one for each rank's error file, unless logs are off.
        errors = os.environ.get("TORCHELASTIC_ERROR_FILE")
        attempt = os.getppid(), os.environ.get("TORCHELASTIC_RESTART_COUNT")
        identity = str(Path(errors).parent.parent if errors else attempt)
        name = f"jupyter-gradscope-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        self._folder = Path(tempfile.gettempdir(), name)

    def gather(self, stage: str, patience: float) -> None:
        """Wait until every rank has come to this stage, or for `patience` seconds."""
        if self._size > 1:
            with contextlib.suppress(OSError):
                self._folder.mkdir(mode=0o700, exist_ok=True)
                (self._folder / f"{stage}.{self._rank}").touch()
                deadline = time.monotonic() + patience
                while self._is_short_of(stage) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)

    def leave(self, patience: float) -> None:
        """The launcher kills all ranks once one ends with a status, so none may end early."""
        self.gather("done", patience)
        if self._size > 1 and not self._is_short_of("done"):
            shutil.rmtree(self._folder, ignore_errors=True)

    def take_the_edit(self) -> bool:
        """True for the first rank that asks."""
        try:
            if self._size > 1:
                (self._folder / "editor").touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError:
            return self._rank == "0"
        return True

    def _is_short_of(self, stage: str) -> bool:
        folder = self._folder
        return (
            len(list(folder.glob(f"{stage}.*"))) < self._size
            and (folder / f"{stage}.{self._rank}").exists()
        )
