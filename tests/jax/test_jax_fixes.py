"""What is particular to fixing JAX code: its aliases, its methods, and axes under `vmap`."""

import numpy as np
import pytest

pytest.importorskip("jax")

SETUP = """
import jax.numpy as np
from jax import grad, lax, vmap

x = np.array([[100.0, 99.0, 1.0], [0.0, 0.0, 0.0]])
"""


@pytest.mark.parametrize(
    ("formula", "call", "lines"),
    [
        (
            "np.log(np.exp(v).sum(0))",
            "vmap(grad(f))(x)",
            ["import jax", "return jax.nn.logsumexp(v, axis=0)"],
        ),
        (
            "np.log(np.mean(np.exp(v)))",
            "vmap(grad(f))(np.stack([x, x]))",
            ["return jax.nn.logsumexp(v) - np.log(v.size)"],
        ),
        (
            "(v / np.maximum(np.linalg.norm(v), 1e-6))[0]",
            "vmap(grad(f))(x)",
            ["return floored_unit_vectors(v, None, 1e-6)[0]"],
        ),
        ("np.linalg.norm(v, 2, 1).sum()", "grad(f)(x)", ["safe_sqrt(np.sum(v ** 2, axis=1))"]),
        ("lax.stop_gradient(2 * v).sum()", "grad(f)(x)", ["return (2 * v).sum()"]),
    ],
)
def test_a_fix_is_written_as_the_code_is(notebook, formula, call, lines):
    notebook.run(SETUP)
    report = notebook.check(f"def f(v):\n    return {formula}\n\ngradient = {call}")
    fix = report.findings[0].fixes[0]
    fixed = fix.apply(fix.document.text).partition("\n")[2]
    assert all(line in fixed for line in lines), fixed
    assert fix.verified or "stop_gradient" in formula
    notebook.run(fixed)
    assert np.isfinite(notebook["gradient"]).all() and np.any(notebook["gradient"])
