"""From a diagnosis to its fixes."""

from __future__ import annotations

from collections.abc import Iterator

from ..diagnose import Diagnosis, Kind, Mechanism
from ..diagnose.cuts import other_call_behind
from ..rules import RULES, connections
from ..trace import Op, Trace, vocabulary
from . import optimizers, switches, tapes
from .attempts import candidate, fixes_for
from .fix import Fix
from .surroundings import Fault, Surroundings

MAX_FIXES = 2


def propose(diagnosis: Diagnosis, trace: Trace) -> list[Fix]:
    """Best first. Call it while the probe still has the numbers of the diagnosis's step."""
    fixes: dict[str, Fix] = {}
    with candidate(diagnosis.mechanism.name):
        for fix in _candidates(diagnosis, trace):
            fixes.setdefault(fix.patched, fix)
            if len(fixes) == MAX_FIXES:
                break
    return sorted(fixes.values(), key=lambda fix: not fix.verified)


def _candidates(diagnosis: Diagnosis, trace: Trace) -> Iterator[Fix]:
    match diagnosis:
        case Diagnosis(mechanism=Mechanism.OPTIMIZER, update=update) if update:
            yield optimizers.raise_epsilon(update, trace)
        case Diagnosis(mechanism=Mechanism.STEP_SIZE, update=update) if update:
            yield optimizers.lower_learning_rate(update)
        case Diagnosis(mechanism=Mechanism.UNWATCHED, call=call, subject=subject) if call:
            assert subject
            ops = [op for segment in trace.segments for op in segment.ops]
            yield tapes.watch_input(call, subject, ops)
        case Diagnosis(mechanism=Mechanism.CUT, op=op) if op:
            yield from _reconnections(diagnosis, op, trace)
        case Diagnosis(kind=Kind.NONFINITE, op=op) if op and op.name.startswith("multi_head"):
            yield switches.drop_attention_weights(op)
        case Diagnosis(kind=Kind.NONFINITE, op=op) if op:
            rules = [rule for rule in RULES if rule.verifiable]
            yield from fixes_for(Fault(op, diagnosis.hidden_by), Surroundings(trace), rules)
        case Diagnosis(mechanism=Mechanism.SATURATION | Mechanism.AMPLIFIER, op=op) if op:
            yield from fixes_for(
                Fault(op), Surroundings(trace), [rule for rule in RULES if rule.exact]
            )


def _reconnections(diagnosis: Diagnosis, op: Op, trace: Trace) -> Iterator[Fix]:
    if diagnosis.call and other_call_behind(op, diagnosis.call, trace):
        return  # without the cut, that call would free the graph before this one
    if op.name in vocabulary.ESCAPES | vocabulary.CUTS:
        from .round_trips import reconnect  # seldom needed

        yield reconnect(op, (each for segment in trace.segments for each in segment.ops))
    elif op.name == "checkpoint":
        yield switches.stop_reentering(op)
    elif op.name in vocabulary.DISCRETE | vocabulary.STEPS:
        yield from fixes_for(Fault(op), Surroundings(trace), [connections.HARD_THRESHOLD])
    elif op.outputs and op.outputs[0].tracked:
        yield switches.make_leaf(op)
    elif diagnosis.call:
        yield tapes.extend_tape(op, diagnosis.call)
