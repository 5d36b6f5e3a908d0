"""The neutral names of ops, grouped by what diagnosis needs to know about them.

A back end translates its framework's ops to these names. Any other op keeps the framework's own
name in snake case. Operands come in the order of the mathematics, whatever the spelling:

- `add`, `sub`, `mul`, `div`, `pow`, `maximum`, `minimum`, `atan2`, `matmul` and the comparisons
  take (left, right); `1 - x` is `sub(1, x)`, where 1 is a literal value.
- `where` takes (condition, if true, if false) and `masked_fill` (x, mask, fill).
- `clamp` takes (x, low, high), with a literal infinity for a bound that was left out.
- `index` takes x and then any index tensors; `set_index` takes (x, new values, index tensors).
  An `index` that gives NaN for an index out of range has `fills` in `attrs`.
- Reductions take x first and give `axis` (a tuple, or None for all) and `keepdims` in `attrs`;
  `softmax`, `log_softmax` and `cumsum` give `axis` too.
- An op that is mapped over a batch gives `batch_axes`: for the shape of an operand or a result, the
  axis on which the samples lie.
- `assign`, `assign_add` and `assign_sub` take (old content, operand).
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Each element of the result depends on the same element of the broadcast operands.
ELEMENTWISE = _names(
    """add sub mul div pow neg abs square sqrt rsqrt reciprocal exp expm1 log log1p log2 log10
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma digamma
    logit xlogy hypot sigmoid logsigmoid softplus relu relu6 leaky_relu elu selu gelu silu hardtanh
    hardsigmoid maximum minimum clamp where masked_fill nan_to_num cast floor ceil round trunc sign
    squared_difference div_no_nan logaddexp"""
)

REDUCTIONS = _names("sum mean prod max min var std norm logsumexp")

#: Every element comes through, at most rearranged or repeated.
RESHAPES = _names("identity reshape transpose broadcast concat stack split flip roll pad")

#: Some elements come through unchanged and the others are dropped.
SELECTIONS = _names("index set_index where masked_fill triu tril diagonal")

#: The numbers leave the framework; these ops have no outputs.
ESCAPES = _names("numpy item")

#: Code asked for the `.grad` of an intermediate, which PyTorch does not keep. It has no outputs.
READ_GRADIENT = "read_gradient"

#: The numbers stay and the path of the gradient ends: on purpose (`detach`), or by building a
#: new tensor from them (`rewrap`).
CUTS = _names("detach rewrap")

#: Other ranks have a share in the result. The inputs are this rank's own share.
COLLECTIVES = _names("all_reduce all_gather all_to_all reduce_scatter broadcast receive")

#: None of these can turn a finite number into another one.
MOVES = RESHAPES | SELECTIONS | CUTS

#: The result is a boolean or an integer, so it has no gradient.
DISCRETE = _names(
    """lt le gt ge eq ne isnan isinf isfinite logical_not logical_and logical_or any all argmax
    argmin argsort one_hot"""
)

#: The slope is 0 everywhere.
STEPS = _names("floor ceil round trunc sign floor_divide")

#: The slope is 0, or nearly, over a whole range of inputs.
SATURATING = _names(
    """relu relu6 elu gelu silu softplus exp sigmoid tanh softmax hardtanh hardsigmoid clamp
    maximum minimum"""
)

#: Only the shape of the operand matters.
SHAPE_ONLY = _names("zeros_like ones_like full_like empty_like rand_like randn_like shape")

#: A tensor that is filled with its last input, a literal.
FILLS = _names("full full_like")

#: The slope is infinite, or undefined, at some finite operand.
SINGULAR = _names(
    """sqrt rsqrt pow log log1p log2 log10 div reciprocal asin acos acosh atanh atan2 hypot xlogy
    logit erfinv norm std normalize cdist svd eig eigh qr cholesky inv solve det logdet slogdet"""
)
