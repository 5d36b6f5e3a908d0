"""The rows of the table: what is measured, and the target that it is held to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Options:
    patterns: Sequence[str] = ()
    device: str = "cpu"
    #: Count processor time on one thread, which other programs disturb less than the clock.
    cpu_time: bool = False
    #: Time a quarter of the steps.
    quick: bool = False

    def wants(self, row: str) -> bool:
        return not self.patterns or any(fnmatchcase(row, f"*{each}*") for each in self.patterns)


@dataclass(frozen=True)
class Row:
    name: str
    measured: float
    #: The most that `measured` may be; None for a figure that has no target.
    limit: float | None
    unit: str
    detail: str = ""

    @property
    def missed(self) -> bool:
        return self.limit is not None and not self.measured <= self.limit

    def __str__(self) -> str:
        target = "" if self.limit is None else f"≤ {self.limit:g}"
        verdict = "" if self.limit is None else "MISS" if self.missed else "pass"
        return _line(self.name, f"{self.measured:7.2f} {self.unit}", target, verdict, self.detail)


def _line(name: str, measured: str, target: str, verdict: str, detail: str) -> str:
    return f"{name:<23} {measured:<31} {target:<7} {verdict:<4}  {detail}".rstrip()


HEADING = _line("row", "   measured", "target", "", "")
