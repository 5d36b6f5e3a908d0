"""The `gradcheck` fixture, found through its entry point by a pytest of its own."""

from xml.etree import ElementTree

import pytest

TESTS = """
import unittest
import pytest, torch

def step(value):
    w = torch.full((2,), value, requires_grad=True)
    torch.sqrt((w ** 2).sum()).backward()
    return w.grad

class Wrong(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 3)
    backward = staticmethod(lambda ctx, gradient: gradient)

@pytest.fixture
def broken(gradcheck):
    raise OSError("no data")

def test_healthy(gradcheck): step(1.0)
def test_nan(gradcheck): step(0.0)
def test_own_failure(gradcheck): assert step(0.0).isfinite().all(), "its own words"
def test_skipped(gradcheck): step(0.0); pytest.skip()
def test_setup_fails(broken): pass
def test_unchecked():
    step(0.0)
    assert not torch.overrides._get_current_function_mode_stack()
def test_asked_for_late(request): request.getfixturevalue("gradcheck"); step(0.0)
def test_no_gradient(gradcheck): torch.ones(2) + 1

@pytest.mark.gradcheck(numeric=True)
def test_marked(): Wrong.apply(torch.ones(2, requires_grad=True)).sum().backward()

@pytest.mark.gradcheck(stop=True)
def test_stopped(): step(0.0); raise SystemError

@pytest.mark.xfail(strict=True)
def test_expected(gradcheck): step(0.0)

@pytest.mark.usefixtures("gradcheck")
class Case(unittest.TestCase):
    def test_in_unittest(self): step(0.0)
"""

UNUSED = """
import sys

def test_nothing_heavy_is_imported(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("jupyter_gradscope")
    heavy = {"IPython", "numpy", "libcst", "jinja2", "torch", "tensorflow", "jax"}
    assert not heavy & set(sys.modules)
"""


def test_a_finding_fails_its_test_with_the_report(python, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "test_model.py").write_text(TESTS)
    run = python("-m", "pytest", "--junitxml=out.xml", "--strict-markers")
    cases = {
        c.get("name"): list(c) for c in ElementTree.parse(tmp_path / "out.xml").iter("testcase")
    }
    failing = ["nan", "own_failure", "asked_for_late", "marked", "stopped", "in_unittest"]
    assert {name[5:]: [each.tag for each in parts] for name, parts in cases.items()} == {
        **{name: [] for name in ("healthy", "unchecked", "no_gradient")},
        **{name: ["failure"] for name in failing},
        **{name: ["skipped"] for name in ("skipped", "expected")},
        "setup_fails": ["error"],
    }, run.stdout
    for name in ("test_nan", "test_stopped"):
        text = cases[name][0].text
        assert "test_model.py, line 7, in step" in text and "vector_norm" in text
        assert text.startswith("✖ NaN gradient") and "%gradfix" not in text
    assert "its own words" in cases["test_own_failure"][0].get("message")
    assert "Captured gradcheck call" in run.stdout
    assert run.stdout.count("gradcheck saw no gradient") == 1


def test_it_costs_nothing_where_unused(python, tmp_path, monkeypatch):
    (tmp_path / "test_other.py").write_text(UNUSED)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # other plugins import NumPy
    run = python("-m", "pytest", "-p", "jupyter_gradscope")
    assert run.returncode == 0, run.stdout
