"""Keras chooses its back end once for a process, so `keras_on_torch.py` runs in another."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(not (find_spec("keras") and find_spec("torch")), reason="needs both")
def test_keras_on_its_torch_back_end():
    tests = Path(__file__).with_name("keras_on_torch.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(tests)],
        env=os.environ | {"KERAS_BACKEND": "torch"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
