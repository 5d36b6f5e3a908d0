"""The kernel's one snapshot of a model, taken during a check for `Report.restore`."""

from .keeper import Keeper
from .schedule import Schedule
from .snapshot import Ticket, redeem

__all__ = ["Keeper", "Schedule", "Ticket", "redeem"]
