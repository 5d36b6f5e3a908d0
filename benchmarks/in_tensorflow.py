"""TensorFlow's workloads: Keras models, trained with Adam on batches of 64."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from .turns import Train

_BATCH, _BATCHES = 64, 32


@contextmanager
def own_check() -> Iterator[None]:
    tf.debugging.enable_check_numerics()
    try:
        yield
    finally:
        tf.debugging.disable_check_numerics()


def wait() -> None:
    tf.test.experimental.sync_devices()


def mlp(device: str) -> Train:
    """`fit` of four layers of width 64."""
    return _fit(_mlp())


def cnn(device: str) -> Train:
    """`fit` of three convolutions of 32 channels, on images of 28×28."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((28, 28, 1))])
    for _ in range(3):
        model.add(layers.Conv2D(32, 3, padding="same", activation="relu"))
        model.add(layers.MaxPooling2D())
    model.add(layers.Flatten())
    model.add(layers.Dense(10))
    return _fit(model)


def tape(device: str) -> Train:
    """The MLP in an eager loop with a `GradientTape`."""
    model, optimizer = _mlp(), keras.optimizers.Adam(3e-4)
    loss_of, batches = _loss(), list(_batches(model))

    def train(steps: int, after_step: Callable[[], None]) -> None:
        for x, y in itertools.islice(itertools.cycle(batches), steps):
            with tf.GradientTape() as recording:
                loss = loss_of(y, model(x, training=True))
            gradients = recording.gradient(loss, model.trainable_variables)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
            after_step()

    return train


def _mlp() -> keras.Model:
    keras.utils.set_random_seed(0)
    hidden = (layers.Dense(64, activation="relu") for _ in range(3))
    return keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10)])


def _loss() -> keras.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def _batches(model: keras.Model) -> tf.data.Dataset:
    random, count = np.random.default_rng(0), _BATCH * _BATCHES
    inputs = random.normal(size=(count, *model.input_shape[1:])).astype("float32")
    return tf.data.Dataset.from_tensor_slices((inputs, random.integers(10, size=count))).batch(
        _BATCH
    )


def _fit(model: keras.Model) -> Train:
    model.compile(keras.optimizers.Adam(3e-4), _loss())
    batches = _batches(model).cache().repeat()

    def train(steps: int, after_step: Callable[[], None]) -> None:
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: after_step())
        model.fit(batches, steps_per_epoch=steps, verbose=0, shuffle=False, callbacks=[callback])

    return train
