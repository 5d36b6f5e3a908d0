"""A watch's few numbers, taken on the tensors' own device and read back together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ....trace import Value
from .. import internals
from ..internals import Tensor
from ..record.measuring import NUMERIC, is_on_host, widened


class Gauge(NamedTuple):
    """The norm of a tensor, or of its difference from another; of a scalar, the number itself."""

    source: Any
    dtype: Any
    minus: Any = None
    exact: bool = False


class Reading(NamedTuple):
    """Where a tensor's number is among those that are read together."""

    position: int
    shape: tuple[int, ...]
    dtype: str
    exact: bool

    def value(self, numbers: Sequence[float]) -> Value:
        number = numbers[self.position]
        if self.exact:
            return Value(self.shape, self.dtype, number, number, norm=abs(number))
        return Value.of_norm(self.shape, self.dtype, number)


class Gauges:
    def __init__(self) -> None:
        self.items: list[Gauge] = []
        #: That of the vector which carries them.
        self.dtype = tf.float32
        self._readings: dict[tuple[int, int], Reading] = {}

    def add(self, source: Any, minus: Any = None) -> Reading | None:
        """`source` has a dtype and a shape. None unless it holds floating-point numbers."""
        source = source.values if isinstance(source, tf.IndexedSlices) else source
        key = id(source), id(minus)
        if source is None or key in self._readings:
            return self._readings.get(key)
        dtype = source.dtype
        if dtype not in NUMERIC or not (dtype.is_floating or dtype.is_complex):
            return None
        if minus is not None and not (
            source.shape.is_fully_defined() and source.shape == minus.shape
        ):
            return None  # a variable that may change its shape
        # A dimension that a graph does not know counts as 2, so that it is not taken for a scalar.
        dims = source.shape if source.shape.rank is not None else ()
        shape = tuple([2 if dim is None else dim for dim in dims])
        exact = minus is None and dtype.is_floating and math.prod(shape) == 1
        self._readings[key] = reading = Reading(len(self.items), shape, NUMERIC[dtype], exact)
        self.items.append(Gauge(source, dtype, minus, exact))
        if dtype.real_dtype == tf.float64:
            self.dtype = tf.float64
        return reading

    def numbers_in(self, gauged: list[float]) -> list[float]:
        """A gauge gives half the sum of squares, which TensorFlow computes in one kernel."""
        pairs = zip(self.items, gauged, strict=True)
        return [number if gauge.exact else math.sqrt(2 * number) for gauge, number in pairs]

    def read(self) -> list[float]:
        """The numbers of eager tensors, with one read-back for each accelerator."""
        numbers = [0.0] * len(self.items)
        waiting: dict[str, dict[int, Tensor]] = {}
        with np.errstate(all="ignore"), internals.not_taping():
            for position, gauge in enumerate(self.items):
                if is_on_host(gauge.source):
                    numbers[position] = _on_host(gauge)
                else:
                    with tf.device(device := gauge.source.device):
                        waiting.setdefault(device, {})[position] = _on_device(gauge, self.dtype)
            for device, scalars in waiting.items():
                with tf.device(device):
                    vector = internals.host_array(tf.stack(list(scalars.values())))
                for position, number in zip(scalars, vector.tolist(), strict=True):
                    numbers[position] = number
        return self.numbers_in(numbers)


def working_dtype(dtype: Any) -> Any:
    """Half precision would overflow when squared."""
    return tf.float64 if dtype.real_dtype == tf.float64 else tf.float32


def _on_host(gauge: Gauge) -> float:
    array = widened(np.asarray(internals.host_array(gauge.source)))
    if gauge.exact:
        return float(array.item())
    if gauge.minus is not None:
        array = array - widened(np.asarray(internals.host_array(gauge.minus)))
    return float(np.vdot(array, array).real) / 2


def _on_device(gauge: Gauge, carrier: Any) -> Tensor:
    tensor = gauge.source if gauge.minus is None else gauge.source - gauge.minus
    tensor = tf.cast(
        tf.abs(tensor) if gauge.dtype.is_complex else tensor, working_dtype(gauge.dtype)
    )
    return tf.cast(tf.reshape(tensor, []) if gauge.exact else tf.nn.l2_loss(tensor), carrier)
