"""Leaves the model as its last healthy step did, when a run is stopped."""

from .inputs import Inputs
from .journal import Journal
from .keeping import Survival

__all__ = ["Inputs", "Journal", "Survival"]
