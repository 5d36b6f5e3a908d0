"""A run's place among the processes that train one model."""

from __future__ import annotations

from typing import NamedTuple


class Place(NamedTuple):
    rank: int
    #: How many ranks there are.
    world: int
    #: The same on every rank of one launch; empty if they could not agree on it.
    launch: str


class Alarm(NamedTuple):
    """Another rank's word that it is stopping."""

    rank: int
    #: What it found, and where; empty if that only reached it from elsewhere.
    cause: str
