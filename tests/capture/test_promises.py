"""Every back end leaves a run as it was, and puts all of it back at a stop or a restore.

The oracles are a plain run, a deep copy of the state, and a run that skipped the bad batch.
"""

import math

import numpy as np
import pytest

from jupyter_gradscope import GradientError
from jupyter_gradscope.capture.core import calm

DATA = """
import numpy as np, jupyter_gradscope as gs
batches = np.random.default_rng(0).normal(size=(7, 4, 3)).astype("float32")
spoiled = batches.copy()
spoiled[4, 1, 2] = np.nan
start = np.float32([[0.5], [-1.0], [2.0]])
"""
# Each has weights, Adam's state, a running mean that the forward pass writes, and an average of
# the weights that the loop writes. `build` makes them anew, and `state` copies them.
TORCH = """
import torch
def build():
    global model, optimizer, average
    model = torch.nn.Linear(3, 1, bias=False)
    model.weight.data = torch.tensor(start.T)
    model.register_buffer("mean", torch.zeros(3))
    average = torch.nn.Module()
    average.register_buffer("weight", torch.tensor(start.T))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
def step(x):
    x = torch.tensor(x)
    optimizer.zero_grad()
    model.mean.lerp_(x.mean(0), 0.1)
    model(x - model.mean).square().mean().backward()
    optimizer.step()
    average.weight.lerp_(model.weight.detach(), 0.1)
def state():
    moments = [each for held in optimizer.state.values() for each in held.values()]
    return [t.detach().numpy().copy() for t in (model.weight, model.mean, average.weight, *moments)]
"""
TENSORFLOW = """
import tensorflow as tf
def build():
    global w, mean, average, optimizer, step
    w, optimizer = tf.Variable(start), tf.keras.optimizers.Adam(0.1)
    mean, average = tf.Variable(tf.zeros(3), trainable=False), tf.Variable(start, trainable=False)
    optimizer.build([w])
    @{}
    def step(x):
        mean.assign(0.9 * mean + 0.1 * tf.reduce_mean(x, 0))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(((x - mean) @ w) ** 2)
        optimizer.apply([tape.gradient(loss, w)], [w])
        average.assign(0.9 * average + 0.1 * w)
def state():
    return [variable.numpy().copy() for variable in (w, mean, average, *optimizer.variables)]
"""
JAX = """
import jax, jax.numpy as jnp, optax
adam = optax.adam(0.1)
def build():
    global held
    held = dict(w=jnp.array(start), mean=jnp.zeros(3), average=jnp.array(start))
    held["moments"] = adam.init(held["w"])
@jax.jit
def advance(held, x):
    mean = 0.9 * held["mean"] + 0.1 * x.mean(0)
    gradient = jax.grad(lambda w: (((x - mean) @ w) ** 2).mean())(held["w"])
    change, moments = adam.update(gradient, held["moments"])
    w = held["w"] + change
    return dict(w=w, mean=mean, average=0.9 * held["average"] + 0.1 * w, moments=moments)
def step(x):
    global held
    held = advance(held, x)
def state():
    return [np.array(leaf) for leaf in jax.tree.leaves(held)]
"""
PROGRAMS = {
    "torch": ("torch", TORCH),
    "eager": ("tensorflow", TENSORFLOW.format("(lambda function: function)")),
    "graph": ("tensorflow", TENSORFLOW.format("tf.function")),
    "jax": ("optax", JAX),
}
GUARDS = {"check": "%%gradcheck", "stop": "%%gradcheck --stop", "watch": "%%gradwatch"}
STOPPING = ["stop", "watch"]


@pytest.fixture(params=PROGRAMS)
def run(request, notebook):
    """Runs a cell, under a guard if one is named, and gives the state afterwards."""
    needed, program = PROGRAMS[request.param]
    pytest.importorskip(needed)
    notebook.run(DATA + program)

    def run(cell, guard=None):
        notebook.run(f"{GUARDS[guard]} -o report\n{cell}" if guard else cell)
        return notebook["state"]()

    return run


def assert_same(got, wanted, atol=0):
    for one, other in zip(got, wanted, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-6, atol=atol, equal_nan=False)


@pytest.mark.parametrize("guard", GUARDS)
def test_a_healthy_run_is_as_it_would_have_been(run, guard):
    plain = run("build()\nfor x in batches: step(x)")
    run("build()")
    assert_same(run("for x in batches: step(x)", guard), plain)


@pytest.mark.parametrize("nested", ["", "with gs.check(): pass\n"], ids=["alone", "nested"])
@pytest.mark.parametrize("guard", STOPPING)
def test_a_stop_leaves_all_as_it_was_before_the_step(notebook, run, guard, nested):
    before = run("build()\nfor x in batches[:4]: step(x)")
    run("build()")
    with pytest.raises(GradientError):
        run(f"step(spoiled[0])\n{nested}for x in spoiled[1:]: step(x)", guard)
    assert_same(notebook["state"](), before)
    assert notebook["report"].resume_step == 4


@pytest.mark.parametrize("guard", STOPPING)
def test_going_on_after_a_stop_is_skipping_the_batch(run, guard):
    skipped = run("build()\nfor x in np.delete(batches, 4, 0): step(x)")
    run("build()")
    loop = "for x in spoiled:\n    try: step(x)\n    except gs.GradientError: pass"
    assert_same(run(loop, guard), skipped)


LONG_RUN = """
for epoch in range(10):
    for i, x in enumerate(batches):
        try: step(x * np.float32({factor}) if 7 * epoch + i == {step} else x)
        except gs.GradientError as error: print("stopped at", error.report.resume_at)
"""


@pytest.fixture
def waited(monkeypatch):
    """How many segments had waited, each time. They do so however slow the machine is."""
    counts, take = [], calm.CalmQueue.take
    monkeypatch.setattr(calm, "PATIENCE", math.inf)
    monkeypatch.setattr(calm.CalmQueue, "take", lambda q: counts.append(len(q.waiting)) or take(q))
    return counts


@pytest.mark.parametrize("step", [40, 45])
def test_a_stop_among_calm_steps_is_at_its_own_step(run, waited, capsys, step):
    skipped = run(f"build()\nfor n in range(70):\n    if n != {step}: step(batches[n % 7])")
    run("build()")
    assert_same(run(LONG_RUN.format(factor="'nan'", step=step), "watch"), skipped, atol=1e-6)
    assert f"stopped at epoch={step // 7}, i={step % 7}\n" in capsys.readouterr().out
    assert max(waited) > 10


@pytest.mark.parametrize("factor", [1, 1e4], ids=["healthy", "spike"])
def test_calm_steps_that_wait_give_the_same_report(notebook, run, waited, monkeypatch, factor):
    def watched():
        run("build()")
        run(LONG_RUN.format(factor=factor, step=47), "watch")
        report = notebook["report"]
        curves = report.history.loss, report.history.gradient_norm, report.history.update_size
        # The step that `restore()` goes back to depends on the clock.
        findings = [(f.step, f.explanation.partition("report.restore")[0]) for f in report.findings]
        return findings, [[(c.steps, c.values) for c in each.values()] for each in curves]

    together = watched()
    assert max(waited) > 10 and bool(together[0]) == (factor > 1)
    assert together[1][0][0][0] == tuple(range(70))
    waited.clear()
    monkeypatch.setattr(calm, "PATIENCE", -1)
    assert watched() == together and not waited


def test_restore_puts_back_all_that_the_cell_wrote(run):
    before = run("build()\nfor x in batches[:2]: step(x)")
    assert not np.isfinite(run("for x in spoiled[2:]: step(x)", "check")[0]).all()
    assert_same(run("report.restore()"), before)
