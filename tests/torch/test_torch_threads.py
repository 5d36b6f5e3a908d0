"""A healthy check wakes no threads of NumPy's, which would spin on the framework's cores."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")

SCRIPT = """
import contextlib, time, torch, jupyter_gradscope
torch.set_num_threads(1)
layers = [each for _ in range(3) for each in (torch.nn.Linear(64, 64), torch.nn.ReLU())]
model = torch.nn.Sequential(*layers).to(torch.{dtype})
optimizer = torch.optim.Adam(model.parameters())
time.sleep(0.5)
others = time.process_time() - time.thread_time()
with {guard}():
    for _ in range(20):
        optimizer.zero_grad()
        model(torch.randn(256, 64, dtype=torch.{dtype})).square().mean().backward()
        optimizer.step()
    time.sleep(0.2)
print(time.process_time() - time.thread_time() - others)
"""


def time_of_other_threads(guard, dtype):
    command = [sys.executable, "-c", SCRIPT.format(guard=guard, dtype=dtype)]
    threads = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    return float(subprocess.check_output(command, text=True, env=threads).split()[-1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_other_thread_takes_processor_time(dtype):
    taken = time_of_other_threads("jupyter_gradscope.check", dtype)
    if taken >= 0.02 and time_of_other_threads("contextlib.nullcontext", dtype) >= 0.02:
        pytest.skip("this build of PyTorch wakes those threads itself")
    assert taken < 0.02
