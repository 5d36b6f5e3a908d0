"""Ranks tell each other whether to stop, through the store of their process group.

Unlike a collective, a meeting can be left out where a rank is not being checked, can be given up,
and cannot be paired by mistake with one of the user's own calls.
"""

from __future__ import annotations

import json
import time
from collections.abc import Sequence

from ....trace import Alarm
from .internals import Store

#: Seconds. The rank that has found something verifies its fixes before it comes.
PATIENCE = 120
_SHORTEST_NAP, _LONGEST_NAP = 5e-5, 0.02
_PREFIX = "jupyter-gradscope"
#: One counter holds a meeting's arrivals, departures and alarms, so that one call reads all three.
_DEPARTURE, _ALARM = 2**20, 2**40


class Absent(Exception):
    """Not every rank is there to be told."""


class Meetings:
    def __init__(self, store: Store, rank: int) -> None:
        self._store = store
        self._rank = rank
        self.attending = False

    def launch(self, proposal: str) -> str:
        """The proposal of whichever rank came first. It waits for none."""
        return str(self._store.compare_set(f"{_PREFIX}/launch", "", proposal).decode())

    def attend(self) -> None:
        """Whoever finishes a later collective with this rank is sure to see this."""
        self._store.add(_seat(self._rank), 1)
        self.attending = True

    def withdraw(self) -> None:
        if self.attending:
            self.attending = False
            self._store.delete_key(_seat(self._rank))

    def meet(self, name: str, ranks: Sequence[int], alarms: list[Alarm]) -> list[Alarm]:
        """Wait for these ranks, and return everyone's alarms. Raises `Absent` or `TimeoutError`."""
        store, key, seats = self._store, f"{_PREFIX}/{name}", list(map(_seat, ranks))
        if not store.check(seats):
            raise Absent
        for alarm in alarms:
            store.append(f"{key}/alarms", json.dumps(alarm) + "\n")
        arrival = 1 + _ALARM * bool(alarms)
        try:
            tally = self._wait(key, seats, store.add(key, arrival))
        except (Absent, TimeoutError):
            store.add(key, -arrival)  # the next meeting has the same name
            raise
        lines = store.get(f"{key}/alarms").splitlines() if tally >= _ALARM else ()
        if store.add(key, _DEPARTURE) % _ALARM // _DEPARTURE == len(ranks):
            for spent in (key, f"{key}/alarms")[: 1 + bool(lines)]:
                store.delete_key(spent)
        return sorted({Alarm(*json.loads(line)) for line in lines})

    def _wait(self, key: str, seats: list[str], tally: int) -> int:
        start = time.monotonic()
        while tally % _DEPARTURE < len(seats):
            waited = time.monotonic() - start
            if waited > PATIENCE:
                raise TimeoutError
            time.sleep(min(_SHORTEST_NAP + waited / 8, _LONGEST_NAP))
            gone = waited > _LONGEST_NAP and not self._store.check(seats)
            tally = self._store.add(key, 0)
            if gone and tally % _DEPARTURE < len(seats):
                raise Absent
        return tally


def _seat(rank: int) -> str:
    return f"{_PREFIX}/guarded/{rank}"
