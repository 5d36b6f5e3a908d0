"""A watched step saves its own variables. The oracle is a copy that was taken before the step."""

import contextlib

import numpy as np
import psutil
import pytest

from jupyter_gradscope import GradientError, watch

pytest.importorskip("tensorflow")

import keras
import tensorflow as tf
from tf_loops import BATCH, FEATURES, SPOILED, Line, batches, fit, network, state

from jupyter_gradscope.capture.tensorflow import internals


def assert_equal(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(mine, other)


def test_healthy_steps_read_no_variable_and_give_the_same_bits(monkeypatch):
    plain, watched, reads = network(keras), network(keras), []
    fit(plain, slice(None), epochs=5)
    read = internals.read_variables
    monkeypatch.setattr(internals, "read_variables", lambda *a: reads.append(1) or read(*a))
    with watch() as report:
        fit(watched, slice(None), epochs=1)
        reads.clear()
        fit(watched, slice(None), epochs=4)
    assert report.ok and len(reads) < 4 * len(FEATURES) / BATCH / 2
    assert_equal(state(watched), state(plain))


def test_a_stop_puts_back_rows_and_counters_and_strings():
    table = tf.Variable(np.linspace(1, 2, 12, dtype="float32").reshape(6, 2))
    calls, tags = tf.Variable(0), tf.Variable("")

    @tf.function
    def step(rows, scale):
        calls.assign_add(1)
        tags.assign(tags + "x")
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(scale * tf.gather(table, rows)))
        gradient = tape.gradient(loss, table)
        table.scatter_sub(tf.IndexedSlices(0.01 * gradient.values, gradient.indices))

    with pytest.raises(GradientError), watch():
        for n in range(6):
            step(tf.constant([n, 0]), tf.constant(1.0))
        before = [v.numpy() for v in (table, calls, tags)]
        step(tf.constant([1, 2]), tf.constant(0.0))
    assert_equal([v.numpy() for v in (table, calls, tags)], before)


def test_one_function_keeps_the_variables_of_two_models_apart():
    @tf.function
    def step(w, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(x * w))
        w.assign_sub(0.01 * tape.gradient(loss, w))

    one, other = tf.Variable([1.0, 2.0]), tf.Variable([3.0, 4.0])
    with pytest.raises(GradientError), watch():
        for _ in range(4):
            step(one, tf.ones(2))
            step(other, tf.ones(2))
        step(one, tf.ones(2))
        before = one.numpy(), other.numpy()
        step(other, tf.zeros(2))
    assert_equal((one.numpy(), other.numpy()), before)


def test_a_stop_undoes_all_calls_of_a_step_that_accumulates():
    w, total, seen = tf.Variable([1.0, 2.0]), tf.Variable(tf.zeros(2), False), tf.Variable(0)
    optimizer = keras.optimizers.SGD(0.01)

    @tf.function
    def add(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(x * w))
        total.assign_add(tape.gradient(loss, w))
        seen.assign_add(1)

    with pytest.raises(GradientError), watch():
        for step in range(4):
            before = w.numpy(), seen.numpy()
            for part in range(3):
                add(tf.fill([2], float((step, part) != (3, 2))))
            optimizer.apply([total.value()], [w])
            total.assign(tf.zeros(2))
    assert_equal((w.numpy(), seen.numpy(), total.numpy()), (*before, [0, 0]))


def test_an_error_after_a_write_is_explained_from_the_numbers_before_it():
    w, level = tf.Variable([1.0]), tf.Variable(4.0, trainable=False)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            left = level.assign_sub(1.5)
            loss = tf.debugging.check_numerics(tf.math.log(left * w * w), "loss")
        w.assign_sub(0.0 * tape.gradient(loss, w))

    with pytest.raises(tf.errors.InvalidArgumentError), watch() as report:
        for _ in range(3):
            step()
    finding = report.findings[0]
    assert (finding.op, finding.step) == ("log", 2) and "-0.5" in finding.explanation
    assert level.numpy() == 1


def test_a_stop_after_a_caught_error_goes_back_one_step_only():
    line = Line()
    step = tf.function(line.step, input_signature=[tf.TensorSpec([None, None])] * 2)
    with pytest.raises(GradientError), watch():
        for n, (x, y) in enumerate(batches(SPOILED)):
            if n in (2, 4):
                with pytest.raises(tf.errors.InvalidArgumentError):
                    step(tf.ones((BATCH, 5)), y)
            before = line.state
            step(x, y)
    assert_equal(line.state, before)


@pytest.mark.parametrize("pure", [True, False])
def test_a_weight_that_is_read_between_steps_is_replayed_as_it_was(pure):
    w, optimizer = tf.Variable([1.0, 2.0], name="w"), keras.optimizers.Adam(1e-3)

    @tf.function
    def step(x):
        x = x if pure else x * tf.random.uniform((), 1, 2)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(x * w))
        optimizer.apply([tape.gradient(loss, w)], [w])

    with watch() as report:
        for n in range(12):
            assert np.isfinite(tf.math.log(w).numpy()).all()
            with contextlib.suppress(GradientError):
                step(tf.fill([2], float(n not in (8, 9))))
    assert [(finding.op, finding.step) for finding in report.findings] == [("sqrt", 8)]
    assert report.tensors["w"].value.finite


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_a_variable_may_grow_in_a_step(wrap):
    w, seen = tf.Variable([1.0, 2.0]), tf.Variable(tf.zeros(0), False, shape=[None])

    @wrap
    def step(x):
        with tf.GradientTape() as tape:
            seen.assign(tf.concat([seen, x], 0))
            loss = tf.reduce_sum(tf.sqrt(x * w))
        w.assign_sub(0.01 * tape.gradient(loss, w))

    with pytest.raises(GradientError), watch():
        for x in (1.0, 2.0, 3.0, 0.0):
            step(tf.fill([2], x))
    assert seen.numpy().tolist() == [1, 1, 2, 2, 3, 3]


def test_functions_that_are_not_running_keep_no_copy_of_the_model():
    w = tf.Variable(tf.ones(2**23))  # 32 MB

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(x) * tf.reduce_mean(w * w)
        w.assign_sub(0.01 * tape.gradient(loss, w))

    sizes = []
    with watch():
        for length in range(1, 14):
            for _ in range(2):
                step(tf.ones(length))
            sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[2] < 6 * 2**25
