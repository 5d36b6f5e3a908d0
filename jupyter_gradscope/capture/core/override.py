"""Attributes that have other values for the length of a `with` block."""

from __future__ import annotations


class Override:
    """Not a generator, which is slower and writes to the user's exception on its way out."""

    __slots__ = ("_owner", "_values")

    def __init__(self, owner: object, **values: object) -> None:
        self._owner, self._values = owner, values

    def __enter__(self) -> None:
        """It swaps the owner's values with its own, and so does the end of the block."""
        owner, values = self._owner, self._values
        for name, value in values.items():
            values[name] = getattr(owner, name)
            setattr(owner, name, value)

    def __exit__(self, *_: object) -> None:
        self.__enter__()
