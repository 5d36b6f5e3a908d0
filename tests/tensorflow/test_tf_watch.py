"""What a watch of TensorFlow code sees, and what it costs."""

import gc
import sys

import numpy as np
import pytest

import jupyter_gradscope
from jupyter_gradscope import GradientError, watch

pytest.importorskip("tensorflow")

import keras
import tensorflow as tf
from tf_loops import (
    LOOPS,
    SPOILED,
    TARGETS,
    Line,
    assert_blames_the_root,
    assert_same,
    batches,
    fit,
    root_loss,
    state,
)

from jupyter_gradscope.capture.core import replay_policy
from jupyter_gradscope.capture.tensorflow import internals
from jupyter_gradscope.capture.tensorflow.light import gauges
from jupyter_gradscope.capture.tensorflow.record import measuring


@pytest.mark.parametrize("loop", ["eager", "graph"])
def test_a_step_that_draws_random_numbers_is_seen_with_the_same_ones(loop):
    def losses(guard, targets):
        tf.random.set_seed(3)
        line = Line(by_hand=True, noisy=True)
        with guard():
            LOOPS[loop](line, batches(targets))
        return line.state

    with pytest.raises(GradientError) as raised:
        losses(watch, SPOILED)
    assert_blames_the_root(raised.value.report)
    assert_same(losses(watch, TARGETS), losses(tf.GradientTape, TARGETS))


@pytest.mark.parametrize("loop", ["eager", "graph", "xla"])
@pytest.mark.parametrize("by_hand", [False, True], ids=["optimizer", "by-hand"])
def test_the_history_holds_every_step(loop, by_hand):
    line, reference = Line(by_hand), Line(by_hand)
    losses, sizes = [], []
    for x, y in batches(TARGETS):
        before = reference.weights.numpy()
        losses.append(float(reference.step(x, y)))
        sizes.append(np.linalg.norm(reference.weights.numpy() - before))
    with watch() as report:
        LOOPS[loop](line, batches(TARGETS))

    assert report.ok and not report.blind_spots
    assert_same(line.state, reference.state)
    [loss], history = report.history.loss.values(), report.history
    assert list(history.gradient_norm) == ["slope"]
    assert loss.steps == history.gradient_norm["slope"].steps == tuple(range(8))
    assert loss.values == pytest.approx(losses, rel=1e-4)
    assert history.update_size["slope"].values == pytest.approx(sizes, rel=1e-3)
    if by_hand:
        assert history.gradient_norm["slope"].values == pytest.approx(np.array(sizes) * 20, 1e-3)


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}], ids=["graph", "eager"])
def test_a_loss_scalers_skipped_steps_are_routine(options):
    def scaled():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, dtype="mixed_float16")])
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), 2.0**17)
        model.compile(optimizer, "mse", **options)
        return model

    model, reference = scaled(), scaled()
    history = fit(reference, slice(None))
    with watch() as report:
        fit(model, slice(None))
    assert report.ok, str(report)
    assert 0 < int(model.optimizer.iterations) < 8
    assert_same(state(model), state(reference))
    [loss] = report.history.loss.values()
    assert np.mean(loss.values) == pytest.approx(history.history["loss"][0], rel=1e-2)


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_a_second_tape_keeps_its_forward_pass_through_the_first_ones_update(wrap):
    critic, actor = tf.Variable([1.0]), tf.Variable([2.0])
    optimizers = keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.1)

    @wrap
    def step(y):
        with tf.GradientTape() as first, tf.GradientTape() as second:
            losses = tf.reduce_sum(critic * actor), root_loss(y, actor * critic)
        optimizers[0].apply_gradients([(first.gradient(losses[0], critic), critic)])
        optimizers[1].apply_gradients([(second.gradient(losses[1], actor), actor)])

    with pytest.raises(GradientError) as raised, watch():
        for y in (1.0, 0.0):
            step(tf.constant([y]))
    assert raised.value.report.findings[0].op == "sqrt"
    assert "healthy update before it" in str(raised.value)
    assert critic.numpy() == pytest.approx(0.8)


def test_a_tape_around_a_function_is_replayed_through_it():
    weights, loss_of = tf.Variable([1.0]), tf.function(root_loss)
    with pytest.raises(GradientError) as raised, watch():
        for y in (1.0, 2.0, 0.0):
            with tf.GradientTape() as tape:
                loss = loss_of(tf.constant([y]), weights * 2)
            weights.assign_sub(0.1 * tape.gradient(loss, weights))
    assert_blames_the_root(raised.value.report, step=2)


def test_a_nan_from_a_function_that_prepares_data_is_traced_into_it():
    weights = tf.Variable([1.0, 1.0])

    @tf.function
    def prepare(raw):
        return tf.math.log(raw)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(x * weights))
        weights.assign_sub(0.1 * tape.gradient(loss, weights))

    with pytest.raises(GradientError) as raised, watch():
        for raw in ([1.0, 2.0], [-1.0, 2.0]):
            step(prepare(tf.constant(raw)))
    assert raised.value.report.findings[0].op == "log"


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_an_exception_on_a_nan_is_explained(wrap):
    weights = tf.Variable([1.0])

    @wrap
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.debugging.check_numerics(tf.math.log(x * weights), "loss")
        weights.assign_sub(0.1 * tape.gradient(loss, weights))

    with pytest.raises(tf.errors.InvalidArgumentError), watch() as report:
        for x in (1.0, -1.0):
            step(tf.constant([x]))
    assert (report.findings[0].op, report.findings[0].step) == ("log", 1)


@pytest.mark.parametrize("loop", ["eager", "graph", "dataset"])
def test_a_watch_keeps_no_more_after_many_steps_than_after_a_few(loop):
    def alive():
        gc.collect()
        kinds = ("EagerTensor", "Frame", "Entry", "Later", "Rerun")
        return sum(type(thing).__name__ in kinds for thing in gc.get_objects())

    line, counts = Line(by_hand=True), []
    with watch():
        for repeats in (1, 6):
            LOOPS[loop](line, batches(TARGETS).repeat(repeats))
            counts.append(alive())
    assert counts[1] <= counts[0] + 10


@pytest.mark.parametrize("loop", ["eager", "graph"])
def test_a_watch_reads_numbers_back_from_an_accelerator_a_few_times_a_step(loop, monkeypatch):
    reads, read = [], internals.host_array

    def history_of_a_run():
        line = Line()
        with watch() as report:
            LOOPS[loop](line, batches(TARGETS))
        return report.history

    on_host = history_of_a_run()
    for module in (gauges, measuring):
        monkeypatch.setattr(module, "is_on_host", lambda tensor: False)
    monkeypatch.setattr(internals, "host_array", lambda t: reads.append(t.shape) or read(t))
    on_device = history_of_a_run()
    assert 8 <= len(reads) <= 8 * (3 if loop == "eager" else 1)
    assert all(shape.rank == 1 for shape in reads)
    for curves in ("gradient_norm", "update_size"):
        ours, theirs = (getattr(each, curves)["slope"].values for each in (on_device, on_host))
        assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_a_check_reads_back_in_batches_however_many_ops_a_step_has(wrap, monkeypatch):
    def checked(depth, targets=(1.0, 2.0, 3.0)):
        weights, optimizer = tf.Variable([1.0, 2.0]), keras.optimizers.SGD(0.1, momentum=0.5)

        @wrap
        def step(y):
            with tf.GradientTape() as tape:
                hidden = weights
                for _ in range(depth):
                    hidden = tf.sin(hidden) + weights
                loss = root_loss(y, hidden)
            optimizer.apply_gradients([(tape.gradient(loss, weights), weights)])

        with jupyter_gradscope.check() as report:
            for y in targets:
                reads.clear()
                step(tf.constant([y, y]))
            count = len(reads)
        return report, count

    reads, batch, single = [], measuring._read_back, measuring.extremes_on_device
    on_host, _ = checked(2, (1.0, 0.0))
    monkeypatch.setattr(internals, "has_accelerator", lambda: True)
    monkeypatch.setattr(measuring, "is_on_host", lambda tensor: tensor.dtype == tf.int32)
    monkeypatch.setattr(measuring, "_read_back", lambda t: reads.append(t) or batch(t))
    monkeypatch.setattr(measuring, "extremes_on_device", lambda t: reads.append(t) or single(t))
    assert 0 < checked(1)[1] == checked(6)[1] <= 5
    on_device, _ = checked(2, (1.0, 0.0))
    assert on_device.findings[0].explanation == on_host.findings[0].explanation
    assert on_device.findings[0].location == on_host.findings[0].location


@pytest.mark.parametrize("fault", ["none", "nan"])
def test_a_check_that_skims_a_long_run_finds_what_a_full_trace_does(fault, monkeypatch):
    def checked():
        weights, optimizer = tf.Variable([1.0, 2.0]), keras.optimizers.SGD(0.001)

        @tf.function
        def step(y):
            with tf.GradientTape() as tape:
                loss = root_loss(y, weights)
            optimizer.apply_gradients([(tape.gradient(loss, weights), weights)])

        with jupyter_gradscope.check() as report:
            for count in range(100):
                y = 0.0 if fault == "nan" and count == 91 else 1 + count / 100
                step(tf.constant([y]))
        alarms = [finding for finding in report.findings if finding.severity != "note"]
        findings = [(f.kind, f.op, f.step, f.explanation, len(f.fixes)) for f in alarms]
        return findings, report.to_frame(), weights.numpy()

    measured, measure = [], measuring.Meter.measure
    monkeypatch.setattr(measuring.Meter, "measure", lambda *a: measured.append(1) or measure(*a))
    findings, table, weights = checked()
    count = len(measured)
    monkeypatch.setattr(replay_policy, "CALLS_IN_FULL", 1_000)
    full_findings, full_table, full_weights = checked()
    assert count < 0.9 * (len(measured) - count)
    assert findings == full_findings and bool(findings) == (fault != "none")
    # The step before a fault has a snapshot only where it was traced.
    assert table.to_csv() == full_table[full_table.step != 90].reset_index(drop=True).to_csv()
    np.testing.assert_allclose(weights, full_weights, rtol=1e-6)


@pytest.mark.parametrize("leaves", [False, True], ids=["continue", "break"])
def test_a_nan_loss_that_the_loop_does_not_differentiate_stops_a_watch(leaves):
    weights = tf.Variable([1.0])
    with pytest.raises(GradientError) as raised, watch():
        for x in np.float32([[1], [2], [-1], [1]]):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.math.log(x * weights))
            if not np.isnan(loss):
                weights.assign_sub(0.125 * tape.gradient(loss, weights))
            elif leaves:
                break
    report = raised.value.report
    assert (report.findings[0].op, report.resume_step) == ("log", 2)
    assert [batch.numpy() for batch in report.batch.values()] == [-1]


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_a_gradient_penalty_on_an_embedding_is_replayed_with_its_integer_batch(wrap):
    table, optimizer = tf.Variable([[1.0], [2.0], [0.0]]), keras.optimizers.Adam()

    @wrap
    def step(ids):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                rows = tf.gather(table, ids)
                score = tf.reduce_sum(rows * rows)
            loss = tf.sqrt(tf.reduce_sum(inner.gradient(score, rows) ** 2))
        optimizer.apply_gradients([(outer.gradient(loss, table), table)])

    with pytest.raises(GradientError) as raised, watch():
        for ids in np.array([[0, 1], [1, 1], [2, 2]]):
            step(ids)
    report = raised.value.report
    assert (report.findings[0].op, report.resume_step) == ("sqrt", 2)
    assert {name: t.numpy().tolist() for name, t in report.batch.items()} == {"ids": [2, 2]}
    assert all(np.isfinite(variable.numpy()).all() for variable in (table, *optimizer.variables))


def test_a_ctrl_c_in_our_own_work_does_not_blind_the_next_watch():
    def interrupt(frame, event, _):
        if frame.f_code.co_qualname == "_Aside.__exit__":
            raise KeyboardInterrupt

    line = Line()
    with pytest.raises(KeyboardInterrupt), watch():
        sys.settrace(interrupt)
        try:
            LOOPS["eager"](line, batches(TARGETS))
        finally:
            sys.settrace(None)
    with pytest.raises(GradientError) as raised, watch():
        LOOPS["eager"](Line(), batches(SPOILED))
    assert_blames_the_root(raised.value.report)
