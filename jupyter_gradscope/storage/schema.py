"""The present version of the file format. The keywords here are the keys in the file.

A refactoring changes only attributes, through `Field`. Any other change needs a new version, with
a migration in `versions`.
"""

from __future__ import annotations

from typing import Any

from ..diagnose import Kind, Severity
from ..repair import Fix
from ..report import Finding, Location, Measurement, Report, Series, Tensor, Tensors
from ..report.findings import Detail, Excerpt
from ..report.history import Curve, History
from ..report.operands import Operand, Operands, Spread
from ..report.report import Run
from ..report.series import Sample
from ..restore import Ticket
from ..source import Document
from ..trace import Histogram, Phase, Statistics
from . import arrays
from .shapes import (
    FLAG,
    INTEGER,
    REAL,
    TEXT,
    Choice,
    Damaged,
    Field,
    Many,
    Maybe,
    Named,
    Record,
    Row,
)

TEXTS, INTEGERS = Many(TEXT), Many(INTEGER)

EXCERPT = Record("Excerpt", Excerpt, lines=TEXTS, end_column=Maybe(INTEGER), function=TEXT)
LOCATION = Record(
    "Location",
    Location,
    file=TEXT,
    line=INTEGER,
    column=INTEGER,
    source=TEXT,
    excerpt=Field("_excerpt", EXCERPT),
)

DOCUMENT = Record(
    "Document",
    Document,
    name=TEXT,
    # An absolute path would mean nothing elsewhere, and would give away the user's folders.
    path=Field("path", Maybe(TEXT), lambda document: document.path and document.name),
    encoding=TEXT,
    number=Maybe(INTEGER),
    cell_id=Maybe(TEXT),
    editable=FLAG,
    text=TEXT,
)
FIX = Record(
    "Fix",
    Fix,
    title=TEXT,
    exact=FLAG,
    verified=FLAG,
    evidence=TEXT,
    rule=TEXT,
    document=DOCUMENT,
    patched=TEXT,
)

SPREAD = Record("Spread", Spread, low=REAL, high=REAL, offending=Maybe(REAL))
OPERAND = Record(
    "Operand",
    Operand,
    role=TEXT,
    origin=TEXT,
    shape=INTEGERS,
    dtype=TEXT,
    value=Maybe(SPREAD),
    gradient=Maybe(SPREAD),
)
DETAIL = Record(
    "Detail",
    Detail,
    title=TEXT,
    account=TEXT,
    spread=TEXT,
    advice=TEXT,
    scope=TEXT,
    spoiled=FLAG,
    library=Maybe(LOCATION),
    callers=Many(LOCATION),
    path=TEXTS,
    reached=TEXTS,
    aftermath=TEXT,
    operands=Record("Operands", Operands, rows=Many(OPERAND), index=Maybe(INTEGERS)),
    tensors=TEXTS,
    key_tensor=TEXT,
    ranks=INTEGERS,
    arrived=FLAG,
)
FINDING = Record(
    "Finding",
    Finding,
    kind=Choice(Kind),
    severity=Choice(Severity),
    phase=Choice(Phase),
    op=TEXT,
    step=INTEGER,
    rank=Maybe(INTEGER),
    location=Maybe(LOCATION),
    explanation=TEXT,
    fixes=Many(FIX),
    detail=Field("_detail", DETAIL),
)

HISTOGRAM = Row(
    "Histogram",
    Histogram,
    first_exponent=INTEGER,
    negative=INTEGERS,
    positive=INTEGERS,
    zero=INTEGER,
    nan=INTEGER,
    posinf=INTEGER,
    neginf=INTEGER,
)
STATISTICS = Row(
    "Statistics",
    Statistics,
    norm=REAL,
    largest=REAL,
    zeros=REAL,
    nan=INTEGER,
    posinf=INTEGER,
    neginf=INTEGER,
    histogram=HISTOGRAM,
    sampled=FLAG,
    norm_sampled=FLAG,
)
MEASUREMENT = Row(
    "Measurement",
    Measurement,
    step=INTEGER,
    shape=INTEGERS,
    dtype=TEXT,
    value=Maybe(STATISTICS),
    gradient=Maybe(STATISTICS),
    gain=Maybe(REAL),
)


def _position_shown(tensor: Tensor) -> int:
    # By identity, since a measurement that holds NaN need not equal itself.
    found = (at for at, each in enumerate(tensor.history) if each is tensor._shown)
    return next(found, len(tensor.history) - 1)


def _tensor(history: tuple[Measurement, ...], _shown: int, **fields: Any) -> Tensor:
    if not 0 <= _shown < len(history):
        raise Damaged("shows a measurement that it does not have")
    return Tensor(history=history, _shown=history[_shown], **fields)


TENSOR = Record(
    "Tensor",
    _tensor,
    name=TEXT,
    aliases=Field("_aliases", TEXTS),
    op=TEXT,
    module=TEXT,
    location=Maybe(LOCATION),
    shown=Field("_shown", INTEGER, _position_shown),
    history=Many(MEASUREMENT),
)

SAMPLE = Row("Sample", Sample, step=INTEGER, loss=Maybe(REAL), gradient_norm=REAL)
SERIES = Record(
    "Series", Series, call=TEXT, place=TEXT, step=INTEGER, path=TEXTS, samples=Many(SAMPLE)
)
RUN = Record(
    "Run",
    Run,
    frameworks=TEXTS,
    steps=INTEGER,
    ops=INTEGER,
    gradient_calls=INTEGER,
    updates=INTEGER,
    watched=FLAG,
    ranks=INTEGERS,
    world=INTEGER,
    launch=TEXT,
)

CURVES = Named(Record("Curve", Curve, steps=INTEGERS, values=Many(REAL)))
HISTORY = Record("History", History, loss=CURVES, gradient_norm=CURVES, update_size=CURVES)
ARRAY = Record(
    "Array",
    arrays.decode,
    dtype=Field("dtype", TEXT, lambda array: array.dtype.name),
    shape=INTEGERS,
    data=Field("data", TEXT, arrays.encode),
)


def _report(tensors: tuple[Tensor, ...], **fields: Any) -> Report:
    report = Report()
    vars(report).update(fields)
    report.tensors = Tensors(tensors)
    report._ticket = Ticket(refusal="this report was loaded from a file, which holds no weights")
    report._in_kernel = False

    details = [finding._detail for finding in report.findings]
    named = {name for series in report._series for name in series.path}
    named |= {detail.key_tensor for detail in details if detail.key_tensor}
    if unknown := named - set(report.tensors):
        raise Damaged(f"refers to a tensor {min(unknown)!r} that it does not have")
    if any(len(detail.tensors) != len(detail.operands.rows) for detail in details):
        raise Damaged("has a finding whose operands and their names differ in number")
    return report


REPORT = Record(
    "Report",
    _report,
    run=Field("_run", Maybe(RUN)),
    incomplete=Field("_incomplete", FLAG),
    blind_spots=TEXTS,
    findings=Many(FINDING),
    resume_step=Maybe(INTEGER),
    history=HISTORY,
    series=Field("_series", Many(SERIES)),
    tensors=Field("tensors", Many(TENSOR), lambda report: report.tensors.values()),
    batch=Maybe(Named(ARRAY)),
)
