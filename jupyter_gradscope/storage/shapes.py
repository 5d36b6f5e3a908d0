"""The building blocks of the file format. Each writes a value as strict JSON and reads it back.

A file is data from elsewhere, so reading checks every type, and builds only what `schema` names.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Protocol


class Damaged(Exception):
    """The data does not have the shape that it should."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        #: The way to it from the top of the file, filled in as the exception rises.
        self.place = ""

    def within(self, key: str | int) -> Damaged:
        self.place = (f"[{key}]" if isinstance(key, int) else f".{key}") + self.place
        return self

    def __str__(self) -> str:
        return f"{self.place.lstrip('.') or 'it'} {self.problem}"


class Shape(Protocol):
    def write(self, value: Any) -> Any: ...

    def read(self, data: Any) -> Any: ...


@dataclass(frozen=True)
class Plain:
    name: str
    kind: type

    def write(self, value: Any) -> Any:
        return self.kind(value)

    def read(self, data: Any) -> Any:
        if type(data) is not self.kind:
            raise Damaged(f"is not of the type {self.name}")
        return data

    def __str__(self) -> str:
        return self.name


class Real:
    """JSON has no NaN or inf, so they go as the words that Python and JavaScript both read."""

    def write(self, value: float) -> float | str:
        if math.isfinite(value):
            return float(value)
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"

    def read(self, data: Any) -> float:
        if type(data) in (int, float) or data in ("NaN", "Infinity", "-Infinity"):
            return float(data)
        raise Damaged("is not a number")

    def __str__(self) -> str:
        return "real"


TEXT, INTEGER, FLAG, REAL = Plain("text", str), Plain("integer", int), Plain("flag", bool), Real()


@dataclass(frozen=True)
class Choice:
    words: type[StrEnum]

    def write(self, value: str) -> str:
        return str(value)

    def read(self, data: Any) -> StrEnum:
        if data not in list(self.words):
            raise Damaged(f"is not one of {', '.join(self.words)}")
        return self.words(data)

    def __str__(self) -> str:
        return " | ".join(f'"{word}"' for word in sorted(self.words))


@dataclass(frozen=True)
class Maybe:
    shape: Shape

    def write(self, value: Any) -> Any:
        return None if value is None else self.shape.write(value)

    def read(self, data: Any) -> Any:
        return None if data is None else self.shape.read(data)

    def __str__(self) -> str:
        return f"null | {self.shape}"


@dataclass(frozen=True)
class Many:
    """A tuple of any length."""

    shape: Shape

    def write(self, values: Any) -> list[Any]:
        return list(map(int if self.shape is INTEGER else self.shape.write, values))

    def read(self, data: Any) -> tuple[Any, ...]:
        if type(data) is not list:
            raise Damaged("is not a list")
        # Most of a file is the counts of histograms.
        if self.shape is INTEGER and set(map(type, data)) <= {int}:
            return tuple(data)
        return tuple(_read_part(self.shape, each, at) for at, each in enumerate(data))

    def __str__(self) -> str:
        return f"list of {self.shape}"


@dataclass(frozen=True)
class Named:
    """A dictionary with names for keys. It is a list of pairs, since tools sort an object's."""

    shape: Shape

    def write(self, values: Any) -> list[Any]:
        return [[str(name), self.shape.write(value)] for name, value in values.items()]

    def read(self, data: Any) -> dict[str, Any]:
        if type(data) is not list or any(type(p) is not list or len(p) != 2 for p in data):
            raise Damaged("is not a list of pairs")
        return {
            _read_part(TEXT, name, at): _read_part(self.shape, each, at)
            for at, (name, each) in enumerate(data)
        }

    def __str__(self) -> str:
        return f"list of [text, {self.shape}]"


class Field(NamedTuple):
    """For a field whose name in the code differs from its name in the file, which is for ever."""

    attribute: str
    shape: Shape
    #: Gives what is written, where that is not the attribute as it stands.
    get: Callable[[Any], Any] | None = None


class Record:
    """An object with fixed keys. `build` is called with each field under its attribute's name."""

    def __init__(self, name: str, build: Callable[..., Any], /, **fields: Shape | Field) -> None:
        self.name = name
        self.build = build
        self.fields = {
            key: field if isinstance(field, Field) else Field(key, field)
            for key, field in fields.items()
        }

    def write(self, value: Any) -> Any:
        return dict(zip(self.fields, self._write_fields(value), strict=True))

    def read(self, data: Any) -> Any:
        if type(data) is not dict:
            raise Damaged("is not an object")
        if lacking := [key for key in self.fields if key not in data]:
            raise Damaged(f"lacks {lacking[0]!r}")
        return self._read_fields([data[key] for key in self.fields])

    def __str__(self) -> str:
        return self.name

    def _write_fields(self, value: Any) -> list[Any]:
        return [
            shape.write(get(value) if get else getattr(value, attribute))
            for attribute, shape, get in self.fields.values()
        ]

    def _read_fields(self, values: list[Any]) -> Any:
        found = {}
        for (key, (attribute, shape, _)), data in zip(self.fields.items(), values, strict=True):
            try:  # not `_read_part`, since this runs for every number in a file
                found[attribute] = shape.read(data)
            except Damaged as damage:
                raise damage.within(key) from None
        return self.build(**found)


class Row(Record):
    """A record that comes by the thousand, and so is a list of its fields without their keys."""

    def write(self, value: Any) -> Any:
        return self._write_fields(value)

    def read(self, data: Any) -> Any:
        if type(data) is not list or len(data) != len(self.fields):
            raise Damaged(f"is not a list of {len(self.fields)} items")
        return self._read_fields(data)


def records_under(top: Record) -> list[Record]:
    """`top` and every record that it leads to."""
    records = [top]
    for record in records:
        for _, shape, _ in record.fields.values():
            while isinstance(shape, Many | Maybe | Named):
                shape = shape.shape
            if isinstance(shape, Record) and shape not in records:
                records.append(shape)
    return records


def layout(top: Record) -> str:
    """All that a reader of the format depends on, as text."""
    lines = []
    for record in records_under(top):
        lines.append(f"{record} ({'list' if isinstance(record, Row) else 'object'})")
        lines += (f"  {key}: {field.shape}" for key, field in record.fields.items())
    return "\n".join([*lines, ""])


def _read_part(shape: Shape, data: Any, key: str | int) -> Any:
    try:
        return shape.read(data)
    except Damaged as damage:
        raise damage.within(key) from None
