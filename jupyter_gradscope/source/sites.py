"""From a running frame to the user's code that led to it. This runs once for every op."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from .ownership import is_own, is_users
from .positions import located

#: Name of the stand-in frames that a back end calls through; they are nobody's source.
STAND_IN = "<gradscope>"
#: A deep recursion is known by its innermost frames, or each of its ops would cost its depth.
_MAX_FRAMES = 32


@dataclass(frozen=True)
class Span:
    """An expression in the text that Python compiled. Columns count UTF-8 bytes from 0."""

    filename: str
    line: int
    end_line: int
    column: int | None
    end_column: int | None
    function: str
    #: The globals that the expression ran in, which hold the user's aliases.
    namespace: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    #: The code that ran, where it is known: it shows whether a file has been edited since.
    code: CodeType | None = field(default=None, compare=False, repr=False)

    @classmethod
    def at(cls, code: CodeType, instruction: int, namespace: dict[str, Any]) -> Span:
        filename = code.co_filename
        code, positions = located(code)
        line, end_line, column, end_column = positions[max(instruction, 0) // 2]
        line = line or code.co_firstlineno
        return cls(
            filename,
            line,
            end_line or line,
            column,
            end_column,
            code.co_qualname,
            namespace,
            code,
        )


@dataclass(frozen=True, eq=False)
class Site:
    """Where an op was called from. Sites are interned, so they compare by identity."""

    #: The user's frames, innermost first. It tells two calls of one function apart.
    stack: tuple[Span, ...] = ()
    #: The innermost library line, where a library made the call on the user's behalf.
    library: Span | None = None

    @property
    def span(self) -> Span | None:
        """The user's nearest expression."""
        return self.stack[0] if self.stack else None


NOWHERE = Site()


class Sites:
    """The sites of one check."""

    def __init__(self) -> None:
        self._by_frames: dict[tuple[int, ...], Site] = {}
        self._by_spans: dict[tuple[tuple[Span, ...], Span | None], Site] = {}
        self._code: list[CodeType] = []  # kept alive because the keys hold their ids
        #: A thread and its frame that wait for other threads, whose stacks go on from there.
        self.waiting: tuple[int, FrameType] | None = None
        #: A frame whose callers stay as they are until the check ends.
        self.outermost: FrameType | None = None
        #: The frame that was last found running the cell or the script.
        self.runner: FrameType | None = None

    def release(self) -> None:
        self.outermost = self.runner = None

    def of(self, frame: FrameType | None) -> Site:
        """The site of the call that `frame` is making."""
        frames: list[FrameType] = []
        key: list[int] = []
        waiting = self.waiting
        beneath = waiting[1] if waiting and waiting[0] != threading.get_ident() else None
        while frame is not None:
            code = frame.f_code
            filename = code.co_filename
            wanted = is_users(filename) or not (frames or is_own(filename))
            if wanted and code.co_name != STAND_IN:
                frames.append(frame)
                key += (id(code), frame.f_lasti)
                if len(frames) > _MAX_FRAMES:
                    break
            elif code.co_name == "run_code" and ("IPython" in filename or is_own(filename)):
                self.runner = frame
                break  # what lies beyond only started the cell or the script
            frame = frame.f_back
            if frame is None:
                frame, beneath = beneath, None
        found = self._by_frames.get(tuple(key))
        if found is None:
            self._code += (frame.f_code for frame in frames)
            spans = [Span.at(frame.f_code, frame.f_lasti, frame.f_globals) for frame in frames]
            found = self._by_frames[tuple(key)] = self.from_spans(spans)
        return found

    def from_spans(self, spans: list[Span]) -> Site:
        """The site for a whole call stack, innermost first."""
        stack = tuple(span for span in spans if is_users(span.filename))
        library = spans[0] if spans and not is_users(spans[0].filename) else None
        return self._by_spans.setdefault((stack, library), Site(stack, library))

    def spans(self) -> Iterator[Span]:
        """Every expression of the user's that has led to a site."""
        return (span for site in self._by_spans.values() for span in site.stack)
