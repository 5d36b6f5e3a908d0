"""Training loops inside libraries: Keras 3, tf_keras and TensorFlow Probability."""

import numpy as np
import pytest
from recording import backward_of, record

import jupyter_gradscope

pytest.importorskip("tensorflow")

import keras
import tensorflow as tf
import tf_keras

both_kerases = pytest.mark.parametrize("api", [keras, tf_keras], ids=["keras", "tf_keras"])

FEATURES = np.random.default_rng(0).normal(size=(12, 3, 2)).astype("float32")
TARGETS = FEATURES[:, 0, :1] * 2


def build(api, layers, optimizer, **options):
    model = api.Sequential(
        [api.Input((3, 2)), *layers, api.layers.Dense(1, name="head")], name="net"
    )
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, features=FEATURES):
    return model.fit(features, TARGETS, batch_size=4, shuffle=False, verbose=0)


@both_kerases
def test_fit_is_recorded_step_by_step_and_gives_the_same_weights(api):
    def fresh():
        api.utils.set_random_seed(0)
        layers = api.layers
        stack = [layers.Flatten(), layers.BatchNormalization(name="norm"), layers.Dropout(0.3)]
        return build(api, stack, api.optimizers.Adam(0.1, clipvalue=1e-3), steps_per_execution=2)

    plain = fresh()
    fit(plain)
    with record() as seen:
        model = fresh()
        fit(model)

    for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)
    assert (len(seen.passes), len(seen.updates), seen.blind_spots) == (3, 3, "")
    assert {op.scope for op in seen.named("matmul") if op.outputs[0].tracked} == {"net/head"}
    update = seen.updates[-1]
    assert update.optimizer == "Adam"
    assert update.settings == pytest.approx({"lr": 0.1, "eps": 1e-7, "beta1": 0.9, "beta2": 0.999})
    assert update.built_at.span.function.endswith("fresh")
    bias = update.changes[-1]
    assert bias.variable.name.endswith("head/bias")
    assert bias.after.high == model.get_weights()[-1][0]
    assert bias.gradient.largest == pytest.approx(1e-3)
    assert set(bias.state) == {"momentums", "velocities"}
    written = {v.variable.name for op in seen.ops for v in op.outputs if v.variable}
    assert {name.rpartition("/")[2] for name in written} == {"moving_mean", "moving_variance"}
    announced = {id(variable.handle) for variable in seen.announced}
    assert {id(v.handle) for v in (*model.weights, model.optimizer.iterations)} <= announced


@both_kerases
def test_a_recurrent_layer_is_traced_at_every_time_step(api):
    model = build(api, [api.layers.GRU(2)], "sgd")
    with record() as seen:
        model.train_on_batch(FEATURES, TARGETS)
    assert len(backward_of(seen.passes[0], "tanh")) == FEATURES.shape[1]
    assert not seen.blind_spots


@pytest.mark.parametrize(
    ("api", "options"),
    [(keras, {}), (keras, {"jit_compile": True}), (keras, {"run_eagerly": True}), (tf_keras, {})],
    ids=["keras", "xla", "eager", "tf_keras"],
)
def test_a_loss_scaler_reports_its_scale_and_its_skipped_steps(api, options):
    api.utils.set_random_seed(0)
    scaler = keras.optimizers if api is keras else api.mixed_precision
    optimizer = scaler.LossScaleOptimizer(api.optimizers.SGD(0.01), initial_scale=2.0**15)
    half = api.layers.Dense(1, dtype=api.mixed_precision.Policy("mixed_float16"))
    model = build(api, [api.layers.Flatten(), half], optimizer, **options)
    model.set_weights([np.zeros((6, 1)), np.zeros(1), np.ones((1, 1)), np.zeros(1)])
    with record() as seen:
        for _ in range(3):
            model.train_on_batch(np.ones((1, 3, 2)), np.array([[1.5]]))

    assert [call.scale for call in seen.passes] == [2**15, 2**14, 2**14]
    assert [update.skipped for update in seen.updates] == [True, False, False]
    assert seen.updates[1].optimizer == "SGD"
    assert seen.updates[1].changes[-1].gradient.high == pytest.approx(-3)


def test_compiled_steps_inside_a_loop_that_is_not_compiled():
    model = build(keras, [keras.layers.Flatten()], "sgd", jit_compile=True, steps_per_execution=2)
    with record() as seen:
        fit(model)
    assert (len(seen.passes), len(seen.updates)) == (3, 3)
    assert all(op.engine.compiled for op in seen.named("matmul"))
    assert seen.updates[-1].changes[-1].after.high == model.get_weights()[-1][0]


def test_accumulated_gradients_make_one_step():
    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=3)
    with record() as seen:
        fit(build(keras, [keras.layers.Flatten()], optimizer))
    assert (len(seen.passes), len(seen.updates)) == (3, 1)


@pytest.mark.parametrize("as_dataset", [False, True], ids=["array", "dataset"])
def test_bad_data_in_fit_is_named_even_if_the_model_was_fitted_before(as_dataset):
    model = build(keras, [keras.layers.Flatten()], "sgd")
    readings = FEATURES.copy()
    readings[5, 1, 0] = np.nan
    if as_dataset:
        readings = tf.data.Dataset.from_tensor_slices((readings, TARGETS)).batch(4)
    fit(model)
    with jupyter_gradscope.check() as report:
        model.fit(readings, shuffle=False, verbose=0) if as_dataset else fit(model, readings)

    finding = report.findings[0]
    assert (finding.phase, finding.step) == ("data", 1)
    name = "readings" if as_dataset else "features"  # as the function that calls `fit` has it
    assert finding.explanation.startswith(f"A batch of `{name}` holds 1 NaN")
    assert "in row 1 " in finding.explanation  # of the batch: it is row 5 of the data
    assert not report.blind_spots


def test_a_variational_fit_has_one_update_for_each_iteration_of_its_loop():
    tfp = pytest.importorskip("tensorflow_probability")

    def losses():
        surrogate = tfp.distributions.Normal(tf.Variable(3.0), 1.0)
        return tfp.vi.fit_surrogate_posterior(
            lambda z: -tf.square(z), surrogate, tf_keras.optimizers.SGD(0.1), 5, seed=(1, 2)
        )

    expected = losses()
    with record() as seen:
        found = losses()

    np.testing.assert_allclose(found, expected, rtol=1e-6)
    np.testing.assert_allclose([call.roots[0].high for call in seen.passes], expected, rtol=1e-6)
    assert len(seen.updates) == 5
    assert len(seen.named("square")) == 5


def test_the_weights_of_a_subclassed_model_have_their_keras_paths(notebook):
    report = notebook.check("""
        import keras, numpy as np

        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.first, self.second = keras.layers.Dense(3), keras.layers.Dense(1)

            def call(self, x):
                return self.second(self.first(x))

        model, x = Net(), np.ones((4, 2), "float32")
        model(x)
        model.compile("sgd", "mse")
        model.fit(x, x[:, :1], verbose=0)
        """)
    assert {weight.path for weight in notebook["model"].weights} <= set(report.tensors)
