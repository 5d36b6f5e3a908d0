"""From the trace to causes."""

from .diagnosis import Diagnosis, Kind, Mechanism, Severity
from .examiner import Examiner
from .triage import Triage

__all__ = ["Diagnosis", "Examiner", "Kind", "Mechanism", "Severity", "Triage"]
