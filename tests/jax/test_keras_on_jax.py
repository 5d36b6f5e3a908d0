import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["jax", "keras"])), reason="needs both")
def test_fit_is_checked_watched_mended_and_restored():
    run = subprocess.run(
        [sys.executable, Path(__file__).with_name("keras_on_jax.py")],
        env={**os.environ, "KERAS_BACKEND": "jax"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.stdout.split()[-1:] == ["diverging"] and not run.returncode, run.stderr
