import subprocess
import sys

import pytest


@pytest.fixture
def python(tmp_path):
    """Runs Python in an empty folder, and returns the finished process."""

    def run(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        options = {"cwd": tmp_path, "encoding": "utf-8", "errors": "replace", **options}
        return subprocess.run(command, capture_output=True, timeout=300, **options)

    return run


@pytest.fixture
def command(python):
    return lambda *arguments, **options: python("-m", "jupyter_gradscope", *arguments, **options)
