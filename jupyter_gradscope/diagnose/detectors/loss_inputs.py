"""A loss that is given another kind of number than it takes: logits, probabilities or targets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...trace import Op, Pass, Trace, Value
from .. import thresholds, wording
from ..diagnosis import Diagnosis, Explanation, Mechanism
from ..walks import flow, losses
from .detector import Detector, misuse, sampled_calls

#: These take a softmax of their first operand; the next, a sigmoid.
_CLASS_LOSSES = {
    "cross_entropy",
    "softmax_cross_entropy_with_logits",
    "sparse_softmax_cross_entropy_with_logits",
}
_SOFTMAXES = _CLASS_LOSSES | {"softmax", "log_softmax", "logsumexp"}
_SIGMOIDS = {"binary_cross_entropy_with_logits", "sigmoid", "logsigmoid"}
_OF_LOG_PROBABILITIES = {"nll_loss", "kl_div"}
_LAYERS = {"linear", "matmul", "einsum", "dot", "dot_general"}
_RESHAPING = {"reshape", "transpose", "identity", "cast"}


@dataclass(frozen=True)
class SquashedTwice:
    first: Op
    second: Op

    def explain(self) -> Explanation:
        first, result = self.first, self.first.outputs[0]
        same = (first.name == "softmax") == (self.second.name in _SOFTMAXES)
        function = losses.library_function(self.second)
        reader = f"`{function}`" if "entropy" in function else wording.mention(self.second)
        return Explanation(
            f"{first.name} is applied twice" if same else f"{first.name} is applied to logits",
            [
                f"{reader} takes logits and turns them into probabilities itself, but it gets the "
                f"result of this {wording.op(first)}: {wording.extent(result)}.",
                "Logits that lie between 0 and 1 can never express a confident answer, so the loss "
                "has a floor, and wrong answers get almost no gradient.",
            ],
            f"Give the loss the scores from before the {first.name}.",
        )


@dataclass(frozen=True)
class NotLogarithms:
    loss: Op

    def explain(self) -> Explanation:
        scores = self.loss.inputs[0]
        are_probabilities = scores.low >= 0 and scores.high <= 1
        return Explanation(
            f"{self.loss.name} is not given log-probabilities",
            [
                f"{wording.op(self.loss)} takes logarithms of probabilities, which are never above "
                f"0. It gets {wording.extent(scores)}"
                + (", which look like probabilities." if are_probabilities else ".")
            ],
            "Give it the `log_softmax` of the logits.",
        )


@dataclass(frozen=True)
class NotProbabilities:
    scores: Value

    def explain(self) -> Explanation:
        return Explanation(
            "Logits are read as probabilities",
            [
                "The loss clips what it gets into the range from 0 to 1 and takes the logarithm. "
                f"It gets {wording.extent(self.scores)}, which no softmax or sigmoid has bounded.",
                "What is clipped gets no gradient.",
            ],
            "Tell the loss that these are logits (`from_logits=True`), or end the model in a "
            "softmax or sigmoid.",
        )


@dataclass(frozen=True)
class TargetsOutOfRange:
    targets: Value

    def explain(self) -> Explanation:
        return Explanation(
            "The targets of a cross-entropy are not between 0 and 1",
            [
                f"The targets hold {wording.extent(self.targets)}. Outside that range this loss "
                "has no lower bound, so training drives it ever further below 0 and learns nothing "
                "of use."
            ],
            "Map the targets into the range from 0 to 1, or use a loss for unbounded values.",
        )


class LossInputs(Detector):
    def examine(self, trace: Trace) -> Iterator[Diagnosis]:
        for call in sampled_calls(trace):
            ops = losses.ops_behind(call)
            consumers = flow.consumers(ops)
            for op in (op for op in ops if op.inputs and op.outputs):
                if found := _check(trace, call, op, consumers):
                    yield found
                    break


def _check(trace: Trace, call: Pass, op: Op, consumers: dict[Value, list[Op]]) -> Diagnosis | None:
    moment, scores = trace.latest.moment, op.inputs[0]
    evidence: NotLogarithms | NotProbabilities | TargetsOutOfRange
    if first := _squashed_before(op):
        return misuse(
            Mechanism.SQUASHED_TWICE,
            moment,
            first.site,
            first.name,
            SquashedTwice(first, op),
            op=first,
            reader=op,
            call=call,
            subject=first.outputs[0],
        )
    is_wrong = op.name in _OF_LOG_PROBABILITIES and scores.tracked and _above(scores, 0)
    # `nll_loss` also serves to pick out logits, beside their `logsumexp`.
    if is_wrong and not any(reader.name == "logsumexp" for reader in consumers[scores]):
        mechanism, evidence = Mechanism.WRONG_SCALE, NotLogarithms(op)
    elif logits := _clipped_logits(op, consumers):
        mechanism, evidence, scores = Mechanism.WRONG_SCALE, NotProbabilities(logits), logits
    elif (targets := _targets_of(op, consumers)) and _leaves_unit_range(targets):
        mechanism, evidence, scores = Mechanism.TARGET_RANGE, TargetsOutOfRange(targets), targets
    else:
        return None
    site = losses.site_of_setting(op)
    name = op.name if site is op.site else "loss"
    return misuse(mechanism, moment, site, name, evidence, op=op, call=call, subject=scores)


def _above(value: Value, bound: float) -> bool:
    return value.finite and value.high > bound + thresholds.RANGE_SLACK


def _leaves_unit_range(value: Value) -> bool:
    return _above(value, 1) or (value.finite and value.low < -thresholds.RANGE_SLACK)


def _reshaped_from(value: Value) -> Value:
    """Picking some of a softmax's results, as a router does, makes them scores again."""
    while (op := value.producer) and op.inputs:
        same_size = op.name == "index" and op.inputs[0].size == value.size
        if not (op.name in _RESHAPING or same_size):
            break
        value = op.inputs[0]
    return value


def _squashed_before(op: Op) -> Op | None:
    # TensorFlow spells its sigmoid loss out, and `-logits` is one of its ops.
    in_sigmoid_loss = op.name == "neg" and "sigmoid_cross_entropy" in losses.library_function(op)
    if not (op.name in _SOFTMAXES | _SIGMOIDS or in_sigmoid_loss):
        return None
    scores = _reshaped_from(op.inputs[0])
    first = scores.producer
    if first is None or not scores.tracked:
        return None
    if first.name == "sigmoid":
        in_loss = op.name in _CLASS_LOSSES or "cross_entropy" in losses.library_function(op)
        return first if in_loss or op.name not in _SOFTMAXES else None
    if first.name != "softmax":
        return None
    # One softmax over rows and another over columns are two different things.
    axes = [each.attrs.get("axis") for each in (first, op)]
    rank = len(scores.shape)
    if all(axes) and op.inputs[0] is scores and len({axis[0] % rank for axis in axes if axis}) > 1:
        return None
    return first if op.name != "sigmoid" else None


def _clipped_logits(op: Op, consumers: dict[Value, list[Op]]) -> Value | None:
    """What a layer gave, if `op` clips it just inside 0 and 1 for a logarithm."""
    bounds, scores = list(op.inputs[1:]), op.inputs[0]
    if op.name in ("maximum", "minimum") and (inner := scores.producer) and inner.inputs:
        if inner.name in ("maximum", "minimum"):
            bounds, scores = [*bounds, *inner.inputs[1:]], inner.inputs[0]
    elif op.name != "clamp":
        return None
    limits = sorted(bound.low for bound in bounds if bound.size == 1 and not bound.tracked)
    slack = thresholds.RANGE_SLACK
    if len(limits) != 2 or not (0 <= limits[0] < slack and 1 - slack < limits[1] <= 1):
        return None
    readers = consumers[op.outputs[0]]
    readers = [*readers, *(r for o in readers if o.name == "add" for r in consumers[o.outputs[0]])]
    if not (scores.tracked and any(reader.name == "log" for reader in readers)):
        return None
    source = scores = _reshaped_from(scores)
    if (maker := scores.producer) and maker.name == "div" and losses.library_function(maker):
        source = scores = _reshaped_from(maker.inputs[0])  # Keras divides them by their sum
    while (maker := source.producer) and maker.name in ("add", "relu", "tanh") and maker.inputs:
        source = _reshaped_from(maker.inputs[0])
    is_layer = maker is not None and (maker.name in _LAYERS or "conv" in maker.name)
    return scores if is_layer and _leaves_unit_range(scores) else None


def _targets_of(op: Op, consumers: dict[Value, list[Op]]) -> Value | None:
    """The targets, if `op` is a binary cross-entropy or the part of one that reads them."""
    data = [value for value in op.inputs[:2] if not value.tracked and value.size > 1]
    if len(data) != 1 or not data[0].floating:
        return None
    # The targets of a softmax may be counts, which leave the loss its lower bound.
    is_negative = op.name in _CLASS_LOSSES and data[0].low < 0
    if op.name.startswith("binary_cross_entropy") or is_negative:
        return data[0] if data[0] is op.inputs[1] else None
    if op.name == "mul" and "sigmoid_cross_entropy" in losses.library_function(op):
        return data[0]
    # By hand it is `y * log(p) + (1 - y) * log(1 - p)`.
    one = op.inputs[0]
    if op.name == "sub" and one.low == one.high == 1:
        both = (_weights_a_logarithm(value, consumers) for value in (data[0], op.outputs[0]))
        return data[0] if all(both) else None
    return None


def _weights_a_logarithm(weight: Value, consumers: dict[Value, list[Op]]) -> bool:
    signed = [weight, *(op.outputs[0] for op in consumers[weight] if op.name == "neg")]
    products = (op for value in signed for op in consumers[value] if op.name == "mul")
    makers = (value.producer for op in products for value in op.inputs if value.tracked)
    return any(op and op.name in ("log", "log1p", "logsigmoid") for op in makers)
