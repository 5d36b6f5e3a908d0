"""Faults that are no formula: a path that is cut, and an optimizer's settings.

Each is edited by a function of its own in `repair`, which finds it here by name.
"""

from ..rule import Program, Rule, example
from ..spellings import Spelling

ROUND_TRIP = Rule(
    id="round-trip",
    title="Keep the computation in the framework",
    why="No gradient passes through NumPy, a Python number, or a tensor that is built from "
    "another's numbers.",
    exact=True,
    examples=[
        Program(
            "torch",
            "w = torch.tensor([0.3, 0.4], requires_grad=True)\n"
            "m = torch.tensor([[w[0], 1.0], [0.0, w[1]]], requires_grad=True)\n"
            "(gradient,) = torch.autograd.grad(m.sum(), w, allow_unused=True)",
        ),
        Program(
            "torch",
            "w = torch.tensor([0.3, 0.4], requires_grad=True)\n"
            "size = np.mean(np.square(w.detach().numpy()))\n"
            "loss = torch.tensor(size, requires_grad=True)\n"
            "(gradient,) = torch.autograd.grad(loss, w, allow_unused=True)",
        ),
        Program(
            "tensorflow",
            "w = tf.Variable([0.3, 0.4])\n"
            "with tf.GradientTape() as tape:\n"
            "    loss = tf.constant(np.sum(np.exp((2 * w).numpy())))\n"
            "gradient = tape.gradient(loss, w)",
        ),
    ],
    misses=[
        Program(
            "tensorflow",
            "w = tf.Variable([0.3, 0.4])\n"
            "with tf.GradientTape() as tape:\n"
            "    loss = tf.constant(np.median((2 * w).numpy()))\n"
            "gradient = tape.gradient(loss, w)",
        )
    ],
)

UNWATCHED_INPUT = Rule(
    id="unwatched-input",
    title="Watch the input",
    why="Parameters are followed by themselves, and a plain tensor only on request.",
    exact=True,
    examples=[
        Program(
            "tensorflow",
            "x = tf.constant([0.3, 0.4])\n"
            "with tf.GradientTape() as tape:\n"
            "    y = tf.reduce_sum(x * x)\n"
            "gradient = tape.gradient(y, x)",
        ),
        Program(
            "torch",
            "x = torch.ones(2)\n"
            "y = torch.nn.Linear(2, 1)(x)\n"
            "try:\n"
            "    (gradient,) = torch.autograd.grad(y, x)\n"
            "except RuntimeError:\n"
            "    gradient = None",
        ),
    ],
    misses=[
        Program(
            "tensorflow",
            "x = tf.constant([0.3, 0.4])\n"
            "with tf.GradientTape() as tape:\n"
            "    y = tf.reduce_sum(tf.stop_gradient(x))\n"
            "gradient = tape.gradient(y, x)",
        )
    ],
)

NOT_A_LEAF = Rule(
    id="not-a-leaf",
    title="Ask for the gradient after the tensor is made",
    why="Scaling or moving a tensor that needs a gradient gives an intermediate, and `.grad` is "
    "kept only for leaves.",
    exact=True,
    examples=[
        Program(
            "torch",
            "w = torch.ones(2, requires_grad=True) * 0.1\n"
            "(w * w).sum().backward()\ngradient = w.grad",
        )
    ],
    misses=[
        Program(
            "torch",
            "w = torch.ones(2, requires_grad=True)\nh = w * 0.1\n"
            "(h * h).sum().backward()\ngradient = h.grad",
        )
    ],
)

OUTSIDE_TAPE = Rule(
    id="outside-the-tape",
    title="Move the computation under the tape",
    why="A tape records only what runs inside its `with` block.",
    exact=True,
    examples=[
        Program(
            "tensorflow",
            "w = tf.Variable([0.3, 0.4])\n"
            "with tf.GradientTape() as tape:\n"
            "    y = w * w\n"
            "loss = tf.reduce_sum(y)\n"
            "gradient = tape.gradient(loss, w)",
        )
    ],
    misses=[
        Program(
            "tensorflow",
            "w = tf.Variable([0.3, 0.4])\n"
            "with tf.GradientTape() as tape:\n"
            "    with tape.stop_recording():\n"
            "        loss = tf.reduce_sum(w * w)\n"
            "gradient = tape.gradient(loss, w)",
        )
    ],
)

_CHECKPOINTED = (
    "from torch.utils.checkpoint import checkpoint\n\n"
    "block, head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)\n"
    "head(checkpoint(block, torch.ones(2), use_reentrant={})).backward()\n"
    "gradient = block.weight.grad"
)

REENTRANT_CHECKPOINT = Rule(
    id="reentrant-checkpoint",
    title="Checkpoint without re-entry",
    why="A reentrant checkpoint builds a graph only if one of its inputs needs a gradient.",
    exact=True,
    examples=[Program("torch", _CHECKPOINTED.format(True))],
    misses=[Program("torch", _CHECKPOINTED.format(False))],
)

_ATTENTION = (
    "attention = torch.nn.MultiheadAttention(2, 1, batch_first=True)\n"
    "x, padding = torch.ones(2, 2, 2), torch.tensor([[False, True], [True, True]])\n"
    "mixed, {} = attention(x, x, x, key_padding_mask=padding)\n"
    "(gradient,) = torch.autograd.grad(mixed[0].sum(), attention.in_proj_weight)"
)

ATTENTION_WEIGHTS = Rule(
    id="attention-over-nothing",
    title="Do not ask for the attention weights",
    why="A query that may see no key gets NaN from the softmax that returns the weights. Without "
    "them, PyTorch 2.5 and later use a kernel that gives it zeros.",
    exact=False,
    examples=[Program("torch", _ATTENTION.format("_"))],
    misses=[Program("torch", _ATTENTION.format("shares"))],
)

HARD_THRESHOLD = Rule(
    id="hard-threshold",
    title="Let the gradient pass through the step as through a smooth one",
    why="A threshold or a rounding has a slope of 0 everywhere. The edit keeps its value and "
    "borrows a slope, which is a modelling choice and so is never marked verified.",
    exact=False,
    verifiable=False,
    forms=[
        "cast((gt | ge)(score, threshold)) -> soft_step(score - threshold)",
        "cast((lt | le)(score, threshold)) -> soft_step(threshold - score)",
        "(step := (round | floor | ceil | sign)(score)) -> score + detach(step(score) - score)",
    ],
    when=lambda match: match["score"].tracked and match.root.outputs[0].floating,
    helper='''
def soft_step(x):
    """1 above 0 and 0 elsewhere, with the slope of a sigmoid."""
    smooth = sigmoid(x)
    return smooth + detach(cast_like(x > 0, x) - smooth)
''',
    spellings={
        "round(x)": Spelling("torch.round(x)", "tf.round(x)", "ops.round(x)", "jnp.round(x)")
    },
    examples=[example("cast_like(x > 0.5, x)", x=[0.2, 0.9])],
    misses=[example("cast_like(equal(x, 0.5), x)", x=[0.2, 0.9])],
)

_HALF_ADAM = (
    "weights = torch.nn.Parameter(torch.tensor([0.5, 1.0], dtype=torch.{}))\n"
    "optimizer = torch.optim.Adam([weights], lr=1e-3)\n"
    "(weights * torch.tensor([0.0, 1e-3])).sum().backward()\n"
    "optimizer.step()"
)

OPTIMIZER_EPSILON = Rule(
    id="optimizer-epsilon",
    title="Give the optimizer an epsilon that float16 can hold",
    why="In float16 both the usual epsilon and the square of a small gradient are 0, so the "
    "update divides by 0.",
    exact=False,
    examples=[Program("torch", _HALF_ADAM.format("float16"))],
    misses=[Program("torch", _HALF_ADAM.format("float32"))],
)

_DESCENT = (
    "weights = torch.nn.Parameter(torch.tensor([0.5, 1.0]))\n"
    "optimizer = torch.optim.SGD([weights], lr={})\n"
    "for step in range(120):\n"
    "    optimizer.zero_grad()\n"
    "    (weights * weights).sum().backward()\n"
    "    optimizer.step()"
)

_OPTAX_DESCENT = (
    "import optax\n\n"
    "weights, optimizer = jnp.array([0.5, 1.0]), optax.sgd({})\n"
    "state, slope = optimizer.init(weights), jax.jit(jax.grad(lambda w: w @ w))\n"
    "for step in range(120):\n"
    "    updates, state = optimizer.update(slope(weights), state)\n"
    "    weights = optax.apply_updates(weights, updates)"
)

LEARNING_RATE = Rule(
    id="learning-rate",
    title="Try a tenth of the learning rate",
    why="Each step overshoots by more than the last. Only another run can show which rate is "
    "low enough, so the edit is never marked verified.",
    exact=False,
    verifiable=False,
    examples=[Program("torch", _DESCENT.format(2.0)), Program("jax", _OPTAX_DESCENT.format(2.0))],
    misses=[Program("torch", _DESCENT.format(0.2)), Program("jax", _OPTAX_DESCENT.format(0.2))],
)

_KERAS_ARGUMENTS = {"lr": ("learning_rate", 0), "eps": ("epsilon", None)}
#: For each package's optimizers: the keyword of a setting, and its position among the arguments.
OPTIMIZER_ARGUMENTS = {
    "torch": {"lr": ("lr", 1), "eps": ("eps", None)},
    "optax": {"lr": ("learning_rate", 0), "eps": ("eps", None)},
    **dict.fromkeys(("keras", "tf_keras", "tensorflow"), _KERAS_ARGUMENTS),
}

RULES = [
    ROUND_TRIP,
    UNWATCHED_INPUT,
    NOT_A_LEAF,
    OUTSIDE_TAPE,
    REENTRANT_CHECKPOINT,
    ATTENTION_WEIGHTS,
    HARD_THRESHOLD,
    OPTIMIZER_EPSILON,
    LEARNING_RATE,
]
