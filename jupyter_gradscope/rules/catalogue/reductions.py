"""Reductions and decompositions that are undefined for some inputs."""

from ..rule import Rule, example
from ..spellings import Spelling

_LOSSES = (
    "mse_loss | l1_loss | smooth_l1_loss | huber_loss | cross_entropy | nll_loss"
    " | binary_cross_entropy | binary_cross_entropy_with_logits"
)

RULES = [
    Rule(
        id="mean-of-nothing",
        title="Count an empty selection as 0",
        why="The mean of no elements is 0 / 0.",
        exact=False,
        forms=[
            "mean(values, axis) -> safe_mean(values, axis, keepdims)",
            f"(loss := ({_LOSSES})(values, targets))"
            " -> loss(values, targets) if size(values) else sum(values)",
        ],
        when=lambda match: match["values"].size == 0,
        spellings={
            "size(x)": Spelling("x.numel()"),
            "safe_mean(x, None, False)": Spelling(
                "x.sum() / max(x.numel(), 1)",
                "tf.reduce_sum(x) / tf.cast(tf.maximum(tf.size(x), 1), x.dtype)",
                "ops.sum(x) / ops.cast(ops.maximum(ops.size(x), 1), x.dtype)",
                "jnp.sum(x) / max(x.size, 1)",
            ),
            "safe_mean(x, axis, keepdims)": Spelling(
                "x.sum(dim=axis, keepdim=keepdims) / max(x.size(axis), 1)",
                "tf.reduce_sum(x, axis=axis, keepdims=keepdims)"
                " / tf.cast(tf.maximum(tf.shape(x)[axis], 1), x.dtype)",
                "ops.sum(x, axis=axis, keepdims=keepdims)"
                " / ops.cast(ops.maximum(ops.shape(x)[axis], 1), x.dtype)",
                "jnp.sum(x, axis=axis, keepdims=keepdims) / max(x.shape[axis], 1)",
            ),
        },
        examples=[example("mean(select(x, x > 5))", x=[1.0, 2.0])],
        misses=[example("mean(x)", x=[3e38, 3e38, float("inf")])],
    ),
    Rule(
        id="spread-of-one",
        title="Give a single sample a spread of 0",
        why="The unbiased variance divides by n - 1, which is 0 for one sample. No epsilon "
        "afterwards helps.",
        exact=False,
        forms=[
            f"{op}(samples, axis) -> tolerant_{op}(samples, axis, keepdims)"
            for op in ("std", "var")
        ],
        when=lambda match: 0 < match["samples"].size == match.root.outputs[0].size,
        spellings={
            "sample_std(x)": Spelling("x.std()"),
            **{
                f"tolerant_{op}(x, None, False)": Spelling(f"x.{op}(correction=int(x.numel() > 1))")
                for op in ("std", "var")
            },
            **{
                f"tolerant_{op}(x, axis, keepdims)": Spelling(
                    f"x.{op}(dim=axis, correction=int(x.size(axis) > 1), keepdim=keepdims)"
                )
                for op in ("std", "var")
            },
        },
        examples=[example("(x - mean(x)) / (sample_std(x) + 1e-3)", x=[2.0])],
        misses=[example("(x - mean(x)) / sample_std(x)", x=[2.0, 2.0])],
    ),
]
