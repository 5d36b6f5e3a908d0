"""What every step pays for: a variant of a program that also gives its losses and gradients."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...trace.statistics import sample_stride
from .internals import Tensor
from .kernels import ours
from .program import Environment, Program


class Outcome(NamedTuple):
    """Of one gradient call."""

    results: Sequence[Tensor]
    gradients: Sequence[Tensor]


def outcomes(program: Program, known: Environment) -> list[Outcome]:
    return [Outcome(known.read(m.parts.results), known.read(m.outputs)) for m in program.markers]


def compile_variant(program: Program, options: Mapping[str, Any]) -> Any:
    """It gives the program's results and an outcome for each marker. It uses up no argument."""

    def variant(*arguments: Tensor) -> tuple[list[Tensor], list[Outcome]]:
        known = program.evaluate(arguments)
        return known.read(program.outputs), outcomes(program, known)

    return jax.jit(ours(variant), **options)


def norms(arrays: Sequence[Tensor]) -> list[float]:
    """Not finite if an element is not, or if the sum of squares overflows."""
    if _are_on_host(arrays):
        flats = (np.asarray(array).reshape(-1) for array in arrays)
        return [math.sqrt(np.dot(flat, flat)) for flat in flats]
    return list(np.asarray(_norms(arrays)).tolist())


def distances(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[float]:
    """On the host, a large array's is estimated from a sample."""
    if not _are_on_host([array for pair in pairs for array in pair]):
        return list(np.asarray(_distances(pairs)).tolist())
    found = []
    for first, second in pairs:
        one, other = np.asarray(first).reshape(-1), np.asarray(second).reshape(-1)
        stride = sample_stride(one.size)
        sample = one[::stride] - other[::stride]
        found.append(math.sqrt(np.dot(sample, sample) * one.size / max(sample.size, 1)))
    return found


def _are_on_host(arrays: Sequence[Tensor]) -> bool:
    """Whether NumPy can read them where they are, in a type that it is fast with."""
    if not arrays:
        return True
    devices = arrays[0].devices() if isinstance(arrays[0], jax.Array) else ()
    is_local = len(devices) <= 1 and all(device.platform == "cpu" for device in devices)
    return is_local and all(getattr(array, "dtype", None) in _FAST for array in arrays)


_FAST = (np.dtype(np.float32), np.dtype(np.float64))


def _norm(array: Tensor) -> Tensor:
    wide = jnp.abs(array).astype(jnp.promote_types(jnp.abs(array).dtype, jnp.float32))
    return jnp.sqrt(jnp.sum(wide * wide))


_norms = jax.jit(ours(lambda arrays: jnp.stack([_norm(array) for array in arrays])))
_distances = jax.jit(ours(lambda pairs: jnp.stack([_norm(a - b) for a, b in pairs])))
