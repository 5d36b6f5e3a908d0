"""JAX's workloads: a jitted step of an MLP with momentum, which donates its state."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .turns import Train

_BATCHES = 32


def wait() -> None:
    """Each step is waited for, as by a loop that logs its loss."""


def mlp(device: str) -> Train:
    """784-512-512-10, on batches of 128."""
    return _train([784, 512, 512, 10], 128)


def tiny(device: str) -> Train:
    """Four layers of width 64, on batches of 64: it shows the fixed cost of a step."""
    return _train([64, 64, 64, 64, 10], 64)


def _loss(layers: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b)
    w, b = layers[-1]
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ w + b), labels[:, None], axis=1).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _step(layers: Any, velocity: Any, x: jax.Array, labels: jax.Array) -> tuple[Any, Any, Any]:
    loss, gradients = jax.value_and_grad(_loss)(layers, x, labels)
    velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, gradients)
    return jax.tree.map(lambda w, v: w - 1e-3 * v, layers, velocity), velocity, loss


def _train(widths: list[int], batch: int) -> Train:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(random.normal(size=shape), jnp.float32)

    labels = jnp.asarray(random.integers(widths[-1], size=(_BATCHES, batch)))
    batches = [(normal(batch, widths[0]), each) for each in labels]
    start = [(normal(m, n) / m**0.5, jnp.zeros(n)) for m, n in itertools.pairwise(widths)]

    def train(steps: int, after_step: Callable[[], None]) -> None:
        layers, velocity = jax.tree.map(jnp.copy, start), jax.tree.map(jnp.zeros_like, start)
        for x, y in itertools.islice(itertools.cycle(batches), steps):
            layers, velocity, loss = _step(layers, velocity, x, y)
            loss.block_until_ready()
            after_step()

    return train
