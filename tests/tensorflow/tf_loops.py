"""Models and training loops that meet one spoiled batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import jupyter_gradscope
from jupyter_gradscope import watch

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
