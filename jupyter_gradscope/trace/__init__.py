"""The framework-free record of a run, and the probe that takes a second look at it."""

from . import probe, vocabulary
from .dtypes import LIMITS
from .graph import BackwardOp, Change, Gradient, Op, Phase, Use, Value, Variable
from .history import Course, Point, Round
from .ledger import Account, Ledger
from .light import LightChanges, LightGradients
from .parameter_history import Column, ParameterHistory
from .ranks import Alarm, Place
from .record import Trace
from .segments import Failure, Moment, Pass, Segment, Update
from .snapshots import Reading, Snapshot, TensorKey
from .statistics import Array, Census, Histogram, Statistics

__all__ = [
    "LIMITS",
    "Account",
    "Alarm",
    "Array",
    "BackwardOp",
    "Census",
    "Change",
    "Column",
    "Course",
    "Failure",
    "Gradient",
    "Histogram",
    "Ledger",
    "LightChanges",
    "LightGradients",
    "Moment",
    "Op",
    "ParameterHistory",
    "Pass",
    "Phase",
    "Place",
    "Point",
    "Reading",
    "Round",
    "Segment",
    "Snapshot",
    "Statistics",
    "TensorKey",
    "Trace",
    "Update",
    "Use",
    "Value",
    "Variable",
    "probe",
    "vocabulary",
]
