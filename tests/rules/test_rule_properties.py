"""An exact rewrite is the same function, also far from the numbers that it was verified on."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rule_runner import dialects_of, differentiate, is_due, source_of

from jupyter_gradscope.repair import notes, proposing
from jupyter_gradscope.rules import RULES, Example

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

EXACT = [
    pytest.param(rule, example, dialect, id=f"{rule.id}-{number}-{dialect}")
    for rule in RULES
    if rule.exact
    for number, example in enumerate(rule.examples)
    if isinstance(example, Example)
    for dialect in dialects_of(rule, example)
    if is_due(rule, example, dialect)
]


def ordinary(example, seed):
    """The example with other numbers in its trainable tensors, of one sign or of both."""
    rng = np.random.default_rng(seed)
    low, high = [(0.1, 0.9), (-3, -0.1), (-4, 4), (1, 5)][seed % 4]
    values = dict(example.values)
    for name, value in values.items():
        if np.array(value).dtype.kind == "f" and name not in example.data:
            values[name] = rng.uniform(low, high, np.shape(value))
        elif name == "y":  # labels
            values[name] = rng.uniform(0, 1, np.shape(value))
    return example._replace(values=values, dtype="float64")


@pytest.mark.parametrize(("rule", "example", "dialect"), EXACT)
def test_it_agrees_with_the_original(runner, monkeypatch, rule, example, dialect):
    monkeypatch.setattr(proposing, "RULES", [rule])
    monkeypatch.setattr(notes, "RULES", [rule])
    source = source_of(rule, example, dialect)
    report, _ = runner.check(source, example, dialect)
    fix = next(fix for finding in report.findings for fix in finding.fixes)
    original, rewritten = (runner.load(text)["formula"] for text in (source, fix.apply(source)))
    compared = []

    @settings(max_examples=4, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, 2**16))
    def agree(seed):
        for kind in range(4):
            case = ordinary(example, 4 * seed + kind)
            wanted = differentiate(original, case, dialect)
            is_defined = all(np.isfinite(array).all() for array in wanted)
            # It claims positive factors only.
            is_claimed = rule.id != "log-of-product" or kind in (0, 3)
            # Where a mask is the fault, the original is NaN there on any numbers.
            if (is_defined and is_claimed) or rule.keeps_masks:
                for got, old in zip(differentiate(rewritten, case, dialect), wanted, strict=True):
                    sound = np.isfinite(old)
                    np.testing.assert_allclose(got[sound], old[sound], rtol=1e-5, atol=1e-6)
                    compared.extend(old[sound])

    agree()
    assert compared
