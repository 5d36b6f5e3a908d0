"""The failing batch, as NumPy arrays in base64."""

from __future__ import annotations

import base64
import copy
import math
from typing import Any

import numpy as np

from ..report import Report
from ..trace import Array
from .shapes import Damaged

#: Of all the arrays of a batch together.
MAX_BATCH_BYTES = 16 * 2**20
#: Plain numbers only: an array of objects could hold anything.
DTYPES = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


def encode(array: Array) -> str:
    return base64.b64encode(array.astype(array.dtype.newbyteorder("<")).tobytes()).decode()


def decode(dtype: str, shape: tuple[int, ...], data: str) -> Array:
    if dtype not in DTYPES:
        raise Damaged("has a dtype that is not a kind of number")
    try:
        flat = np.frombuffer(base64.b64decode(data), np.dtype(dtype).newbyteorder("<"))
        return flat.reshape(shape).astype(dtype)
    except ValueError:
        raise Damaged("has data that does not fit its shape") from None


def with_portable_batch(report: Report) -> Report:
    """The same report with the inputs that a file can hold, and a blind spot for the others."""
    if not report.batch:
        return report
    twin, room = copy.copy(report), MAX_BATCH_BYTES
    kept: dict[str, Array] = {}
    for name, tensor in report.batch.items():
        array = _numbers(tensor, report, room)
        if array is not None and array.nbytes <= room:
            kept[name] = array
            room -= array.nbytes
    twin.batch, twin._to_array = kept, None
    if left_out := [name for name in report.batch if name not in kept]:
        twin.blind_spots += (
            f"The saved batch lacks {', '.join(left_out)}: a file keeps only dense arrays of "
            f"numbers, up to {MAX_BATCH_BYTES / 2**20:g} MB in all.",
        )
    return twin


def _numbers(tensor: Any, report: Report, room: int) -> Array | None:
    try:
        if math.prod(getattr(tensor, "shape", ())) > room:  # not worth copying to the host
            return None
        array = np.asarray((report._to_array or np.asarray)(tensor))
    except Exception:  # its memory was given back, or NumPy has no form for it
        return None
    if "float" in array.dtype.name and array.dtype.name not in DTYPES:  # such as bfloat16
        return array.astype(np.float32 if array.itemsize < 4 else np.float64)
    return array if array.dtype.name in DTYPES else None
