"""Work is counted in calls, which a loaded machine does not disturb."""

import cProfile
import pstats

import pytest

import jupyter_gradscope
from jupyter_gradscope.source import is_own

pytest.importorskip("torch")


def calls_made(notebook, cell):
    profile = cProfile.Profile()
    profile.runcall(notebook.check, cell)
    return pstats.Stats(profile).total_calls


def long_cell(size):
    pair = "w{0} = torch.ones(2, requires_grad=True)\nl = l + torch.sqrt(w{0}).sum()\n"
    return "l = 0\n" + "".join(map(pair.format, range(size))) + "l.backward()"


def deep_recursion(size):
    return f"descend(torch.ones(2, requires_grad=True), {2 * size}).sum().backward()"


@pytest.mark.parametrize("program", [long_cell, deep_recursion])
def test_four_times_the_size_is_at_most_five_times_the_work(notebook, program):
    notebook.run("import torch\ndef descend(x, n): return descend(x * 1.0, n - 1) if n else x")
    _, small, large = (calls_made(notebook, program(size)) for size in (2, 50, 200))
    assert large <= 5 * small


def test_a_tensor_that_many_ops_read_costs_the_same_for_each(notebook):
    def reading(count):
        return f"w = torch.ones({count}, requires_grad=True)\n" + (
            "torch.stack([w[n] for n in range(len(w))]).sum().backward()"
        )

    notebook.run("import torch")
    _, small, large = (calls_made(notebook, reading(count)) for count in (2, 250, 1000))
    assert large <= 4.5 * small


def test_a_light_step_takes_few_calls_for_each_weight(monkeypatch):
    import torch

    def own_calls(depth):
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(depth)))
        optimizer, profile = torch.optim.SGD(model.parameters(), 0.01), cProfile.Profile()
        with jupyter_gradscope.watch():
            for step in range(10):
                if step == 6:
                    profile.enable()
                optimizer.zero_grad()
                model(torch.ones(4)).square().sum().backward()
                optimizer.step()
            profile.disable()
        rows = pstats.Stats(profile).stats.items()
        return sum(row[1] for (filename, *_), row in rows if is_own(filename)) / 4

    monkeypatch.setenv("JUPYTER_GRADSCOPE_RESTORE_MB", "0")  # its copies are spaced by time
    assert (own_calls(12) - own_calls(2)) / 20 <= 3
