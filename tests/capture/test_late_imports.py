"""A library that the checked code is the first to import is hooked then, and unhooked later."""

import subprocess
import sys

import pytest

PROGRAM = """
import gc, importlib, sys, types
import jupyter_gradscope
from jupyter_gradscope.source import is_own

def is_ours(thing):
    return type(thing) is types.FunctionType and is_own(thing.__code__.co_filename)

def hooked():
    kinds = type, types.ModuleType
    owners = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    return {
        (home, name)
        for owner in owners
        if type(home := vars(owner).get("__module__", vars(owner).get("__name__"))) is str
        if not home.startswith(("jupyter_gradscope", "__main__"))
        for name, thing in list(vars(owner).items())
        if is_ours(thing)
    }

framework, *libraries = sys.argv[1:]
importlib.import_module(framework)
with jupyter_gradscope.check():
    for library in libraries:
        assert library not in sys.modules, library
        before = hooked()
        importlib.import_module(library)
        assert hooked() > before, library
assert not hooked(), hooked()

if framework == "torch":
    import torch

    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    double(torch.ones(1))
    assert graphs, "torch.compile is still off"
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "modules", [("torch", "torch._dynamo"), ("jax", "optax")], ids=lambda m: m[0]
)
def test_nothing_stays_patched(modules):
    pytest.importorskip(modules[0])
    pytest.importorskip(modules[1])
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *modules], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
