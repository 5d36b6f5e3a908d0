"""What a detector concludes. Unlike a report's finding, it still points into the trace."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from ..source import Site, place_of
from ..trace import Moment, Op, Pass, Phase, Update, Value


class Kind(StrEnum):
    NONFINITE = "nonfinite"
    EXPLODING = "exploding"
    VANISHING = "vanishing"
    DISCONNECTED = "disconnected"
    WRONG_GRADIENT = "wrong-gradient"
    FRAGILE = "fragile"


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


class Mechanism(Enum):
    """How the fault came about, which decides what can mend it."""

    #: `op` made NaN or inf from operands that were finite, or infinite only as a mask.
    VALUE = auto()
    #: The value of `op` was finite and its backward was not.
    SLOPE = auto()
    #: `op` is the first to compute with `subject`, data that holds NaN or inf.
    DATA = auto()
    #: `subject` is a variable that was not finite when the check began.
    SPOILED_BEFORE = auto()
    #: `update` made NaN or inf from finite gradients.
    OPTIMIZER = auto()
    #: `op` multiplies the gradient, or makes the large operand that does.
    AMPLIFIER = auto()
    UNSCALED_DATA = auto()
    #: `update` overshoots.
    STEP_SIZE = auto()
    #: The gradient grows or shrinks a little at each of many ops like `op`.
    DEPTH = auto()
    #: `op` is flat where its operands lie.
    SATURATION = auto()
    UNDERFLOW = auto()
    #: The path from `subject` to the loss ends at `op`.
    CUT = auto()
    #: `subject` is a plain tensor that `call` was asked about and that nothing watched.
    UNWATCHED = auto()
    #: The backward rule of `op` disagrees with finite differences.
    WRONG_RULE = auto()
    #: `op` ran healthy in a pattern that fails on plausible values.
    PATTERN = auto()
    #: It was born on another rank.
    ARRIVAL = auto()
    #: A watch saw the symptom in `call` and could not replay the step.
    LOST = auto()


@dataclass(eq=False)
class Diagnosis:
    kind: Kind
    severity: Severity
    phase: Phase
    mechanism: Mechanism
    moment: Moment
    site: Site
    #: The op's or optimizer's name.
    name: str
    #: One line, such as "NaN gradient, born in sqrt's backward".
    title: str
    #: The explanation, in plain words and with the numbers.
    sentences: list[str]
    #: What to do about it.
    advice: str = ""
    op: Op | None = None
    call: Pass | None = None
    update: Update | None = None
    subject: Value | None = None
    #: The `where`, mask or indexing that kept a bad value out of the loss.
    hidden_by: Op | None = None
    #: Names of the ops from the cause to the damage, and of the parameters that it reached.
    path: list[str] = field(default_factory=list)
    reached: list[str] = field(default_factory=list)
    #: The modules that it was seen in: as a rule, the repeated blocks of a deep model.
    modules: set[str] = field(default_factory=set)
    #: When the weights first held NaN or inf because of it.
    spoiled_at: Moment | None = None
    #: In how many segments it was seen.
    count: int = 1
    #: The replicas that it was born on or, for an arrival, the rank if that is known.
    ranks: list[int] = field(default_factory=list)
    #: For an explosion: whether it went on to NaN or inf, and whether clipping held it back.
    ends_in_damage: bool = False
    clipped: bool = False

    def __str__(self) -> str:
        elsewhere = self.mechanism is Mechanism.ARRIVAL
        return self.title if elsewhere else f"{self.title} ({place_of(self.site.span)})"
