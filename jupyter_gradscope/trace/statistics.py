"""Full statistics of a tensor, taken on thinned steps and where the cheap probe trips."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

#: A tensor that is not counted leaves this many elements, from which a share is within about
#: 1.5 points of the truth.
SAMPLE_SIZE = 4096

#: A tally counts the zeros, NaN, inf and -inf, and then for each exponent that `frexp` can give
#: the negative and the positive elements. A back end may fill one on its own device.
ZERO, NAN, POSINF, NEGINF = range(4)
#: The slot of a finite number other than 0 is `UNIT_SLOT + 2 * exponent + (number > 0)`.
UNIT_SLOT = 4 + 2 * 1073
SLOTS = UNIT_SLOT + 2 * 1025
#: Elements counted at a time, so that the work stays in the processor's cache.
_CHUNK = 2**16


def sample_stride(size: int) -> int:
    """A stride that gives at most `SAMPLE_SIZE` elements and is in step with no axis."""
    stride = max(1, -(-size // SAMPLE_SIZE))
    while stride > 1 and math.gcd(stride, size) > 1:
        stride += 1
    return stride


def squares_are_safe(largest: float) -> bool:
    """Whether float32 can sum the squares of numbers up to this size."""
    return 1e-14 < largest < 1e12


def dot(one: Array, other: Array) -> float:
    """The real part, of two vectors.

    In float64 NumPy's own product wakes the threads of BLAS. Those then spin for a while, and take
    the cores from the threads of the user's framework.
    """
    return float(np.einsum("i,i", one.conj(), other).real)


def length(array: Array) -> float:
    """The Euclidean norm, of numbers whose squares their dtype can hold."""
    return math.sqrt(dot(flat := array.ravel(), flat))


def norm_of(flat: Array, largest: float) -> float:
    """The Euclidean norm of finite numbers, safe from the overflow and underflow of squares."""
    if largest == 0:
        return 0.0
    if flat.itemsize < 4 or not squares_are_safe(largest):
        return largest * length(flat.astype(np.float64) / largest)
    return math.sqrt(np.dot(flat, flat)) if flat.dtype == np.float32 else length(flat)


class Row(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A record that comes by the thousand, which a file holds as a list of its fields."""


class Histogram(Row, frozen=True):
    """Counts over log-magnitude: bin `i` holds magnitudes from `edges[i]` up to `edges[i + 1]`."""

    first_exponent: int
    negative: tuple[int, ...]
    positive: tuple[int, ...]
    zero: int
    nan: int
    posinf: int
    neginf: int

    @classmethod
    def of(cls, tally: Array) -> Histogram:
        filled = tally[4:].nonzero()[0] // 2
        first, end = (4 + 2 * int(filled[0]), 6 + 2 * int(filled[-1])) if filled.size else (0, 0)
        bins = tally[first:end].tolist()
        exponent = (first - UNIT_SLOT) // 2 - 1 if bins else 0
        return cls(exponent, tuple(bins[::2]), tuple(bins[1::2]), *tally[:4].tolist())

    @property
    def edges(self) -> tuple[float, ...]:
        exponents = range(self.first_exponent, self.first_exponent + len(self.positive) + 1)
        return tuple(math.ldexp(1, e) if e < 1024 else math.inf for e in exponents)


class Statistics(Row, frozen=True):
    """One tensor at one step. `norm` and `largest` cover the finite elements."""

    norm: float
    largest: float
    #: The share of elements that are exactly 0.
    zeros: float
    nan: int
    posinf: int
    neginf: int
    histogram: Histogram
    #: Whether `zeros` and the histogram were scaled up from a sample, because the tensor was
    #: overwritten or beyond the memory budget. The bin of its largest element is never empty.
    sampled: bool
    #: Whether `norm` was too.
    norm_sampled: bool = False

    @classmethod
    def of(cls, census: Census, size: int) -> Statistics:
        bins = census.histogram
        counts = bins.nan, bins.posinf, bins.neginf
        figures = census.norm, census.largest, bins.zero / max(size, 1)
        return cls(*figures, *counts, bins, census.sampled, census.norm_sampled)

    @property
    def finite(self) -> bool:
        return not (self.nan or self.posinf or self.neginf)


class Census(NamedTuple):
    """What a back end measures of one tensor. The fields are those of `Statistics`."""

    histogram: Histogram
    norm: float
    largest: float
    sampled: bool = False
    norm_sampled: bool = False

    @classmethod
    def of(cls, array: Array, size: int | None = None) -> Census:
        """Every element is counted. `size` is that of a sparse tensor, whose others are 0."""
        flat = _real(array)
        histogram = _histogram_of(flat, (size or flat.size) - flat.size)
        if histogram.nan or histogram.posinf or histogram.neginf:
            flat = flat[np.isfinite(flat)]
        largest = max(abs(float(flat.min(initial=0))), float(flat.max(initial=0)))
        return cls(histogram, norm_of(flat, largest), largest)

    @classmethod
    def of_sample(
        cls, sample: Array, size: int, extremes: tuple[float, float], norm: float | None = None
    ) -> Census:
        """An estimate, which holds the tensor's known extremes even if the sample missed them."""
        flat = _real(sample)
        part, weight = cls.of(flat), size / max(flat.size, 1)
        known = np.array([extreme for extreme in extremes if extreme])
        tally = np.maximum(np.rint(_tally(flat) * weight).astype(int), _tally(known))
        tally[tally.argmax()] += size - tally.sum()
        largest = float(np.abs(known[np.isfinite(known)]).max(initial=part.largest))
        estimate = max(part.norm * math.sqrt(weight), largest)
        is_known = norm is not None and math.isfinite(norm)
        return cls(
            Histogram.of(tally), norm or 0.0 if is_known else estimate, largest, True, not is_known
        )


def _real(array: Array) -> Array:
    flat = (np.abs(array) if array.dtype.kind == "c" else array).ravel("K")
    return flat if flat.dtype in (np.float32, np.float64) else flat.astype(np.float32)


def _histogram_of(flat: Array, more_zeros: int) -> Histogram:
    if flat.size <= _CHUNK and (counts := _count_by_bits(flat)) is not None:
        # As nearly every tensor of a small model is, so it is spared a whole tally.
        filled = (counts[1:255] + counts[257:511]).nonzero()[0]
        first, end = (int(filled[0]) + 1, int(filled[-1]) + 2) if filled.size else (127, 127)
        sides = counts[256 + first : 256 + end].tolist(), counts[first:end].tolist()
        zeros = int(counts[0] + counts[256]) + more_zeros
        return Histogram(first - 127, tuple(sides[0]), tuple(sides[1]), zeros, 0, 0, 0)
    tally = np.zeros(SLOTS, int)
    tally[ZERO] = more_zeros
    lowest, highest = UNIT_SLOT - 2 * 125, UNIT_SLOT + 2 * 129
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK]
        if (counts := _count_by_bits(chunk)) is None:
            tally += _tally(chunk)
        else:
            tally[ZERO] += counts[0] + counts[256]
            tally[lowest:highest:2] += counts[257:511]
            tally[lowest + 1 : highest : 2] += counts[1:255]
    return Histogram.of(tally)


def _tally(flat: Array) -> Array:
    slots = UNIT_SLOT + 2 * np.frexp(flat)[1] + (flat > 0)
    slots[flat == 0] = ZERO
    if not np.isfinite(flat).all():
        slots[flat != flat], slots[flat == np.inf], slots[flat == -np.inf] = NAN, POSINF, NEGINF
    return np.bincount(slots, minlength=SLOTS)


def _count_by_bits(flat: Array) -> Array | None:
    """By sign and exponent, several times faster than a tally. Only for normal float32 and 0."""
    if flat.dtype != np.float32:
        return None
    counts = np.bincount(flat.view(np.uint32) >> 23, minlength=512)
    zeros = counts[0] + counts[256]
    is_odd = counts[255] or counts[511] or (zeros and zeros != np.count_nonzero(flat == 0))
    return None if is_odd else counts
