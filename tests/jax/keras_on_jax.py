"""Run by `test_keras_on_jax.py`, since Keras chooses its back end once for a process."""

import warnings

import keras
import numpy as np
import pytest
from keras import ops

import jupyter_gradscope

assert keras.backend.backend() == "jax"
warnings.simplefilter("error", jupyter_gradscope.CaptureWarning)

X = np.random.default_rng(0).normal(size=(20, 3)).astype("float32")
BLANK = np.where(np.arange(20)[:, None] == 9, 0, X)  # in the third batch


def distance(y, prediction):
    return ops.sqrt(ops.sum(ops.square(prediction - y), axis=-1))


keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, use_bias=False, name="head")])
model.compile(keras.optimizers.Adam(0.01), distance)
model.optimizer.build(model.trainable_variables)


def state():
    return [np.array(variable) for variable in (*model.variables, *model.optimizer.variables)]


START = state()


def fit(x, epochs=1):
    return model.fit(x, x, batch_size=4, epochs=epochs, shuffle=False, verbose=0)


def plainly(x, epochs=1):
    fit(x, epochs)
    found = state()
    for variable, value in zip((*model.variables, *model.optimizer.variables), START, strict=True):
        variable.assign(value)
    return found


def assert_state(expected):
    for got, wanted in zip(state(), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-7)


def healthy():
    for guard in (jupyter_gradscope.check, jupyter_gradscope.watch):
        expected = plainly(X, epochs=3)
        with guard() as report:
            fit(X, epochs=3)
        assert report.ok, report
        assert_state(expected)
        report.restore()
        assert_state(START)


def faulty():
    with jupyter_gradscope.check() as report:
        fit(BLANK)
    (finding,) = report.findings
    assert (finding.kind, finding.op, finding.step) == ("nonfinite", "sqrt", 2), report
    assert "head/kernel" in str(report), report
    fix = finding.fixes[0]
    assert fix.verified and "ops.where(" in fix.diff and "jnp" not in fix.diff, report
    report.restore()
    assert_state(START)


def stopped():
    for x, steps in ((BLANK, 2), (BLANK[8:], 0)):
        expected = plainly(x[: 4 * steps]) if steps else START
        with pytest.raises(jupyter_gradscope.GradientError), jupyter_gradscope.watch() as report:
            fit(x)
        assert report.resume_step == steps, report
        assert list(report.batch) == ["x", "y"], list(report.batch)
        np.testing.assert_array_equal(report.batch["x"], BLANK[8:12])
        assert_state(expected)
        report.restore()


def diverging():
    with jupyter_gradscope.check() as report:
        model.compile(keras.optimizers.SGD(5.0), "mse")
        fit(X, epochs=3)
    finding = report.findings[0]
    assert (finding.kind, finding.op) == ("exploding", "SGD"), report
    assert "SGD(0.5)" in finding.fixes[0].diff, report


for scenario in (healthy, faulty, stopped, diverging):
    scenario()
    print(scenario.__name__)
