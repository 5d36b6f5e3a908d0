"""A watch of TensorFlow code, and a stop that the model survives."""

import gc

import numpy as np
import pytest

import jupyter_gradscope
from jupyter_gradscope import GradientError, watch

pytest.importorskip("tensorflow")

import keras
import tensorflow as tf
import tf_keras

from jupyter_gradscope.capture.tensorflow import gauges, internals, measuring, skimming

BATCH, BAD_STEP = 4, 5
FEATURES = np.random.default_rng(0).normal(size=(8 * BATCH, 3)).astype("float32")
TARGETS = 1 + np.abs(FEATURES[:, :1])
SPOILED = TARGETS.copy()
SPOILED[BAD_STEP * BATCH + 1] = 0
BAD_ROWS = slice(BAD_STEP * BATCH, (BAD_STEP + 1) * BATCH)


def stop():
    return jupyter_gradscope.check(stop=True)


either_guard = pytest.mark.parametrize("guard", [watch, stop])


def root_loss(y, predicted):
    """A target of 0 gives a finite loss and a NaN gradient."""
    return tf.reduce_mean(tf.sqrt(y * (1 + tf.square(predicted))))


def network(api, **options):
    api.utils.set_random_seed(0)
    layers = api.layers
    # tf_keras's dropout draws from a stream that each copy of a function starts afresh.
    dropout = [layers.Dropout(0.2)] if api is keras else []
    stack = [
        layers.Dense(4, use_bias=False),
        layers.BatchNormalization(),
        *dropout,
        layers.Dense(1),
    ]
    model = api.Sequential([api.Input((3,)), *stack])
    model.compile(api.optimizers.Adam(0.05), root_loss, **options)
    return model


def fit(model, rows, targets=TARGETS, **options):
    return model.fit(FEATURES[rows], targets[rows], BATCH, shuffle=False, verbose=0, **options)


def state(model):
    return [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]


def assert_same(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, other, rtol=1e-3, atol=1e-5)


def assert_blames_the_root(report, step=BAD_STEP):
    [cause] = [finding for finding in report.findings if finding.severity != "note"]
    assert (cause.op, cause.phase, cause.step) == ("sqrt", "backward", step), str(report)
    assert "tf.sqrt(y * " in cause.location.source
    assert report.resume_step == step


@pytest.mark.parametrize(
    ("guard", "api", "options"),
    [
        (watch, keras, {}),
        (watch, keras, {"jit_compile": True, "steps_per_execution": 4}),
        (watch, keras, {"run_eagerly": True}),
        (watch, tf_keras, {"steps_per_execution": 4}),
        (stop, keras, {"steps_per_execution": 4}),
    ],
    ids=lambda part: getattr(part, "__name__", None) or "+".join(part) or "graph",
)
def test_fit_stops_at_the_last_healthy_step_and_resumes_from_there(guard, api, options):
    heard = []
    listener = api.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: heard.append(float(logs["loss"])),
        on_train_end=lambda logs: heard.append("end"),
    )
    model, reference = network(api, **options), network(api, **options)
    healthy = fit(reference, slice(BAD_ROWS.start))
    with pytest.raises(GradientError) as raised, guard():
        fit(model, slice(None), SPOILED, epochs=3, callbacks=[listener])

    report = raised.value.report
    assert_blames_the_root(report)
    assert heard == [pytest.approx(healthy.history["loss"][0], rel=1e-4), "end"]
    assert list(report.batch) == ["x", "y"]
    np.testing.assert_array_equal(report.batch["x"], FEATURES[BAD_ROWS])
    np.testing.assert_array_equal(report.batch["y"], SPOILED[BAD_ROWS])
    assert int(model.optimizer.iterations.numpy()) == BAD_STEP
    assert_same([model(FEATURES, training=False)], [reference(FEATURES, training=False)])
    for each in (model, reference):
        fit(each, slice(BAD_ROWS.start, None))
    assert_same([model(FEATURES, training=False)], [reference(FEATURES, training=False)])


def test_an_epoch_without_a_healthy_batch_is_not_the_best_so_far():
    model = network(keras)
    with pytest.raises(GradientError), watch():
        fit(model, BAD_ROWS, SPOILED)
    assert np.isnan(model.history.history["loss"]).all()


class Line:
    """A model with a buffer, trained by hand with momentum or by an optimizer."""

    def __init__(self, by_hand=False, noisy=False):
        self.weights = tf.Variable([[0.5], [-0.25], [1.0]], name="slope")
        self.mean = tf.Variable(tf.zeros(3), trainable=False, name="mean")
        self.optimizer = None if by_hand else keras.optimizers.SGD(0.05, momentum=0.9)
        self.noisy = noisy
        self.calls = 0

    def step(self, x, y):
        self.calls += 1
        with tf.GradientTape() as tape:
            self.mean.assign_add(0.1 * (tf.reduce_mean(x, 0) - self.mean))
            x = x + tf.random.normal(tf.shape(x)) if self.noisy else x
            loss = root_loss(y, (x - self.mean) @ self.weights)
        gradient = tape.gradient(loss, self.weights)
        if self.optimizer:
            self.optimizer.apply_gradients([(gradient, self.weights)])
        else:
            self.weights.assign_sub(0.05 * gradient)
        return loss

    @property
    def state(self):
        variables = [self.weights, self.mean, *(self.optimizer.variables if self.optimizer else ())]
        return [variable.numpy() for variable in variables]


def batches(targets, count=8):
    return tf.data.Dataset.from_tensor_slices((FEATURES, targets)).batch(BATCH).take(count)


def in_python(wrap):
    def train(line, data):
        step = wrap(line.step)
        for inputs, labels in data:
            step(inputs, labels)

    return train


def over_a_dataset(line, data):
    @tf.function
    def train():
        for x, y in data:
            line.step(x, y)

    train()


def from_an_iterator(line, data):
    step = tf.function(lambda iterator: line.step(*next(iterator)))
    iterator = iter(data)
    for _ in range(len(data)):
        step(iterator)


LOOPS = {
    "eager": in_python(lambda step: step),
    "graph": in_python(tf.function),
    "xla": in_python(tf.function(jit_compile=True)),
    "dataset": over_a_dataset,
    "iterator": from_an_iterator,
}


@pytest.mark.parametrize(
    ("guard", "loop", "by_hand"),
    [
        *((watch, loop, by_hand) for loop in LOOPS for by_hand in {False, loop != "xla"}),
        *((stop, loop, loop in ("graph", "dataset")) for loop in LOOPS),
    ],
)
def test_a_loop_of_the_users_survives(guard, loop, by_hand):
    line, reference = Line(by_hand), Line(by_hand)
    LOOPS["eager"](reference, batches(TARGETS, BAD_STEP))
    with pytest.raises(GradientError) as raised, guard():
        LOOPS[loop](line, batches(SPOILED))

    report = raised.value.report
    assert_blames_the_root(report)
    assert report.findings[0].fixes
    assert_same(line.state, reference.state)
    assert line.calls <= (BAD_STEP + 1 if loop == "eager" else 2)
    x, y = report.batch.values()
    np.testing.assert_array_equal(x, FEATURES[BAD_ROWS])
    np.testing.assert_array_equal(y, SPOILED[BAD_ROWS])
    if loop in ("eager", "graph", "xla"):
        assert list(report.batch) in (["x", "y"], ["inputs", "labels"])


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


@either_guard
@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_a_stop_that_is_caught_skips_the_batch_and_the_guard_stays_on(guard, wrap):
    line, reference, stops = Line(), Line(), 0
    step = wrap(line.step)
    with guard():
        for x, y in batches(SPOILED).repeat(2):
            try:
                step(x, y)
                reference_step = tf.reduce_min(y) > 0
            except GradientError:
                stops += 1
    for x, y in batches(SPOILED).repeat(2):
        if tf.reduce_min(y) > 0:
            reference.step(x, y)
    assert reference_step and stops == 2
    assert_same(line.state, reference.state)


@either_guard
@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("damaged", ["weights", "buffer", "gradient"])
def test_damage_after_a_finite_gradient_is_found_and_undone(guard, wrap, damaged):
    weights, spread = tf.Variable([1.0, 2.0]), tf.Variable(1.0, trainable=False)
    optimizer = keras.optimizers.SGD(0.125)

    @wrap
    def step(count):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weights)
        gradient = tape.gradient(loss, weights)
        ratio = count / count
        if damaged == "buffer":
            spread.assign(ratio)
        if damaged == "weights":
            weights.assign_sub(0.125 * gradient * ratio)
        else:
            scaled = gradient * ratio if damaged == "gradient" else gradient
            optimizer.apply_gradients([(scaled, weights)])

    with pytest.raises(GradientError) as raised, guard():
        for count in (2.0, 1.0, 0.0, 1.0, 1.0):
            step(tf.constant(count))
    cause = raised.value.report.findings[0]
    assert (cause.location.source.strip(), cause.step) == ("ratio = count / count", 2)
    assert (weights.numpy().tolist(), spread.numpy()) == ([0.75, 1.75], 1)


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


@either_guard
def test_a_sessions_variables_are_put_back(guard):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        with pytest.raises(GradientError) as raised, guard():
            target, weights = v1.placeholder(tf.float32, [1], "target"), v1.Variable([1.0])
            train = v1.train.MomentumOptimizer(0.1, 0.9).minimize(root_loss(target, weights))
            session.run(v1.global_variables_initializer())
            for y in (1.0, 0.0):
                before = session.run(v1.global_variables())
                session.run(train, {target: [y]})
        assert_same(session.run(v1.global_variables()), before)
    assert_blames_the_root(raised.value.report, step=1)
    assert {name: y.numpy() for name, y in raised.value.report.batch.items()} == {"target": 0}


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


def test_a_loop_under_xla_is_undone_whole_and_a_step_beyond_its_buffer_is_said_to_be_lost():
    weights = tf.Variable(tf.ones(2**16))

    @tf.function(jit_compile=True)
    def train():
        for y in tf.range(60.0, -2.0, -1.0):
            with tf.GradientTape() as tape:
                loss = root_loss(y, weights)
            weights.assign_sub(0.1 * tape.gradient(loss, weights))

    with pytest.raises(GradientError, match="60 healthy updates") as raised, watch():
        train()
    cause = raised.value.report.findings[0]
    assert (cause.kind, cause.step) == ("nonfinite", 60)
    assert "out of a loop under XLA" in cause.explanation
    assert (weights.numpy() == 1).all()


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
    monkeypatch.setattr(skimming, "CALLS_IN_FULL", 1_000)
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
