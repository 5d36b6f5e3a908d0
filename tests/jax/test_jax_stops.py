"""What a stop and a restore leave, where the state is nothing but arrays in variables."""

import numpy as np
import pytest

from jupyter_gradscope import GradientError, check, watch

jax = pytest.importorskip("jax")
jnp = jax.numpy

#: `log` fails at the target of 0, in step 2.
SETUP = """
import jax, jax.numpy as jnp, numpy as np, jupyter_gradscope

targets = np.float32([[3, 3], [2, 2], [0, 2], [1, 1]])
w = first = jnp.array([1.0, 2.0])
slope = jax.grad(lambda w, y: jnp.sum((w - jnp.log(y)) ** 2))

@jax.jit
def step(w, y):
    return w - 0.25 * slope(w, y)

def train(w, ys):
    for y in ys:
        w = step(w, y)
    return w
"""


@pytest.fixture
def notebook(notebook):
    notebook.run(SETUP)
    return notebook


def stop_of(notebook, cell):
    error = notebook.attempt(cell).error_in_exec
    assert isinstance(error, GradientError)
    return error


@pytest.mark.parametrize("magic", ["%%gradwatch", "%%gradcheck --stop"])
@pytest.mark.parametrize("update", ["step(w, y)", "w - 0.25 * slope(w, y)"])
def test_the_variables_hold_the_last_healthy_step(notebook, magic, update):
    stop = stop_of(notebook, f"{magic}\nfor y in jnp.array(targets): w = {update}")
    np.testing.assert_allclose(notebook["w"], notebook.run("train(first, targets[:2])"), 1e-6)
    assert stop.report.resume_step == 2
    assert {name: array.tolist() for name, array in stop.report.batch.items()} == {"y": [0, 2]}


def test_training_goes_on_after_a_stop_that_is_caught(notebook):
    notebook.run(
        """
        %%gradwatch
        skipped = []
        for n in (0, 2, 2, 1, 2, 3):
            try:
                w = step(w, targets[n])
            except jupyter_gradscope.GradientError as stop:
                skipped.append((stop.report.resume_step, stop.report.findings[0].op))
        """
    )
    assert notebook["skipped"] == [(1, "log"), (1, "log"), (2, "log")]
    np.testing.assert_allclose(notebook["w"], notebook.run("train(first, targets[[0, 1, 3]])"))


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("w = train(w, targets)", "`w`, a local variable of train"),
        ("w, _ = jax.lax.scan(lambda w, y: (step(w, y), 0), w, targets)", "before step 0"),
    ],
)
def test_a_stop_says_which_steps_were_lost(notebook, cell, said):
    stop = stop_of(notebook, f"%%gradwatch\n{cell}")
    assert said in str(stop) and "resume from" not in str(stop)
    assert stop.report.findings[0].step == 2
    assert notebook["w"] is notebook["first"]


def test_restore_gives_variables_their_earlier_arrays(notebook, capsys):
    notebook.run("key, tree, data = jax.random.key(1), {'w': w}, jnp.array(targets)")
    data = notebook["data"]
    report = notebook.check(
        """
        for y in data:
            key, _ = jax.random.split(key)
            w, tree["w"] = step(w, y), step(tree["w"], y)
        """
    )
    capsys.readouterr()
    report.restore()
    assert notebook.run("w.tolist(), tree['w'].tolist()") == ([1, 2], [1, 2])
    assert notebook.run("bool(key == jax.random.key(1))") and notebook["data"] is data
    said = capsys.readouterr().out
    assert all(f"`{name}`" in said for name in ("key", "w", "tree")) and "data" not in said
    report.restore(undo=True)
    assert not np.isfinite(notebook["w"]).all()

    report = notebook.check("train(first, targets)")
    with pytest.raises(RuntimeError, match="JAX arrays that no global variable held"):
        report.restore()


def test_a_watch_restores_to_the_step_that_it_names(notebook, capsys):
    notebook.run("%%gradwatch -o report\nfor _ in range(25): w = step(w, targets[0])")
    notebook["report"].restore()
    assert "`w` as it was before step 9" in capsys.readouterr().out
    np.testing.assert_array_equal(notebook["w"], notebook.run("train(first, targets[[0] * 9])"))


@pytest.mark.parametrize("guard", [watch, lambda: check(stop=True)], ids=["watch", "stop"])
def test_a_later_gradient_call_of_the_failing_step_is_not_going_on(guard):
    @jax.jit
    def step(critic, generator, x):
        first = jax.grad(lambda w: jnp.sqrt(x * w).sum())(critic)
        second = jax.grad(lambda w: ((w - 1) ** 2).sum())(generator)
        return critic - 1e-3 * first, generator - 1e-3 * second

    critic, generator = jnp.ones(3), jnp.zeros(3)
    with pytest.raises(GradientError), guard() as report:
        for i in range(10):
            critic, generator = step(critic, generator, jnp.full(3, float(i != 6)))
    assert (report.resume_step, report.resume_at) == (6, "i=6")
