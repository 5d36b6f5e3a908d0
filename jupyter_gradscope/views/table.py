"""A report's tensors as a table: in pandas, or as text."""

from __future__ import annotations

import math
from typing import Any

from ..report import Measurement, Report, Tensor, Tensors
from ..report.modules import enclosing
from ..trace import Statistics
from .text import printable

#: A longer text table is shown by module or else by its two ends.
ROWS = 40

_FIELDS = ("norm", "largest", "zeros", "nan", "posinf", "neginf", "sampled")
_COLUMNS = (
    *("name", "step", "op", "module", "location", "shape", "dtype"),
    *(f"{side}_{field}" for side in ("value", "gradient") for field in _FIELDS),
    "gain",
)


def to_frame(report: Report) -> Any:
    try:
        import pandas
    except ImportError as missing:
        raise ImportError("to_frame() needs pandas: pip install pandas") from missing
    rows = [_row(tensor, each) for tensor in report.tensors.values() for each in tensor.history]
    if not report.history.gradient_norm:
        return pandas.DataFrame(rows, columns=_COLUMNS)
    # A watch has two numbers for each parameter in every step, and the rest where it replayed.
    records = [dict(zip(_COLUMNS, row, strict=True)) for row in rows]
    replayed = {(record["name"], record["step"]) for record in records}
    records += (
        {"name": name, "step": step, "op": "parameter", "gradient_norm": norm}
        for name, curve in report.history.gradient_norm.items()
        for step, norm in zip(*curve, strict=True)
        if (name, step) not in replayed
    )
    sizes = {name: dict(zip(*c, strict=True)) for name, c in report.history.update_size.items()}
    for record in records:
        record["update_size"] = sizes.get(record["name"], {}).get(record["step"], math.nan)
    frame = pandas.DataFrame(records, columns=[*_COLUMNS, "update_size"])
    return frame.sort_values("step", kind="stable", ignore_index=True)


def _row(tensor: Tensor, measured: Measurement) -> list[Any]:
    place = str(tensor.location or "")
    sides = (measured.value, measured.gradient)
    return [
        *(tensor.name, measured.step, tensor.op, tensor.module, place),
        *(measured.shape, measured.dtype),
        *(getattr(side, field) if side else math.nan for side in sides for field in _FIELDS),
        math.nan if measured.gain is None else measured.gain,
    ]


def overview(tensors: Tensors) -> str:
    if not tensors:
        return "No gradient passed through any tensor."
    if len(tensors) > ROWS and len(groups := _by_module(tensors)) > 1:
        return _overview_of_modules(groups)
    rows: list[tuple[str, ...]] = [
        (
            printable(tensor.name),
            str(tensor.step),
            str(tensor.shape),
            _largest(tensor.value),
            _largest(tensor.gradient),
            "" if tensor.gain is None else f"{tensor.gain:.3g}",
        )
        for tensor in tensors.values()
    ]
    return _table(("name", "step", "shape", "largest value", "largest gradient", "gain"), rows)


def _by_module(tensors: Tensors) -> dict[str, list[Tensor]]:
    """Grouped at the least depth at which no group has most of them: as a rule, by block."""
    paths = [(tensor, enclosing(tensor.module) or [""]) for tensor in tensors.values()]
    for depth in range(1, 1 + max(len(path) for _, path in paths)):
        groups: dict[str, list[Tensor]] = {}
        for tensor, path in paths:
            groups.setdefault(path[:depth][-1], []).append(tensor)
        if max(map(len, groups.values())) <= max(ROWS, len(paths) / 2):
            break
    return groups


def _overview_of_modules(groups: dict[str, list[Tensor]]) -> str:
    rows: list[tuple[str, ...]] = [
        (
            printable(module) or "(in no module)",
            f"{len(tensors):,}",
            _largest_of([tensor.value for tensor in tensors]),
            _largest_of([tensor.gradient for tensor in tensors]),
        )
        for module, tensors in groups.items()
    ]
    table = _table(("module", "tensors", "largest value", "largest gradient"), rows)
    example = max(filter(None, groups), key=lambda module: len(groups[module]))
    return f"{table}\nOpen one with .within({example!r})."


def _table(head: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    if len(rows) > ROWS:
        gap = (f"… {len(rows) - ROWS:,} more", *[""] * (len(head) - 1))
        rows = [*rows[: ROWS // 2], gap, *rows[-ROWS // 2 :]]
    rows = [head, *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe(tensor: Tensor) -> str:
    origin = f"{tensor.op} ({tensor.location})" if tensor.location else tensor.op
    lines = [
        f"{tensor.name}: {tensor.dtype} {tensor.shape}, {origin}, at step {tensor.step}",
        f"  value     {summary(tensor.value)}",
        f"  gradient  {summary(tensor.gradient)}",
    ]
    if tensor.gain is not None:
        lines.append(f"  gain      {tensor.gain:.3g}")
    return printable("\n".join(lines))


def summary(statistics: Statistics | None) -> str:
    if statistics is None:
        return "none"
    about = "about " if statistics.sampled else ""
    parts = [
        f"norm {'about ' * statistics.norm_sampled}{statistics.norm:.3g}",
        f"largest {statistics.largest:z.3g}",
        f"{about}{statistics.zeros:.0%} zeros",
    ]
    if not (broken := _not_finite(statistics)):
        return ", ".join(parts)
    rest = f"; the rest: {', '.join(parts)}" if statistics.largest or statistics.zeros else ""
    return ", ".join(broken) + rest


def _largest(statistics: Statistics | None) -> str:
    if statistics is None:
        return "none"
    return ", ".join(_not_finite(statistics)) or f"{statistics.largest:z.3g}"


def _largest_of(measured: list[Statistics | None]) -> str:
    known = [statistics for statistics in measured if statistics]
    if spoiled := sum(bool(_not_finite(statistics)) for statistics in known):
        return f"not finite in {spoiled:,}"
    return _largest(max(known, key=lambda statistics: statistics.largest, default=None))


def _not_finite(statistics: Statistics) -> list[str]:
    counts = {"NaN": statistics.nan, "inf": statistics.posinf, "-inf": statistics.neginf}
    return [f"{count:,} {name}" for name, count in counts.items() if count]
