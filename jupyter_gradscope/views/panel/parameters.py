"""A watch's curves for each parameter."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...report.history import Curve, History
from ..text import printable
from .encoding import Json, number

#: Points of a row's small line.
TREND_POINTS = 40

_NONE = Curve((), ())


def names_in(history: History) -> list[str]:
    """The panel knows a parameter by its position here."""
    return list({**history.gradient_norm, **history.update_size})


def overview(history: History) -> Json:
    return {
        "parameters": [
            {
                "name": printable(name),
                "norm": _trend(history.gradient_norm.get(name, _NONE)),
                "update": _trend(history.update_size.get(name, _NONE)),
            }
            for name in names_in(history)
        ]
    }


def curves(history: History, index: int) -> Json:
    name = names_in(history)[index]
    return {
        "name": printable(name),
        "norm": _curve(history.gradient_norm.get(name, _NONE)),
        "update": _curve(history.update_size.get(name, _NONE)),
    }


def _curve(curve: Curve) -> Json:
    return {"steps": curve.steps, "values": [number(value) for value in curve.values]}


def _trend(curve: Curve) -> Json:
    finite = [value for value in curve.values if math.isfinite(value)]
    return {
        "peak": number(max(finite, default=None)),
        "last": number(curve.values[-1] if curve.values else None),
        "line": _line(curve.steps, curve.values) if curve.values else "",
    }


def _line(steps: Sequence[int], values: Sequence[float]) -> str:
    """The peak of each stretch of steps as a digit, on a log scale. `!` is NaN or inf."""
    edges = np.linspace(steps[0], steps[-1] + 1, TREND_POINTS, endpoint=False)
    starts = np.unique(np.minimum(np.searchsorted(steps, edges), len(steps) - 1))
    peaks = np.maximum.reduceat(np.array(values), starts).tolist()
    logs = [math.log10(peak) for peak in peaks if 0 < peak < math.inf] or [0]
    # At least a decade, so that noise does not pass for a spike.
    middle, span = (max(logs) + min(logs)) / 2, max(max(logs) - min(logs), 1)

    def mark(peak: float) -> str:
        if not math.isfinite(peak):
            return "!"
        return str(round(5 + 8 * (math.log10(peak) - middle) / span)) if peak > 0 else "0"

    return "".join(map(mark, peaks))
