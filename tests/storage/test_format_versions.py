"""The files in `versions/` are never edited: each stands for files that users hold."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from jupyter_gradscope import load
from jupyter_gradscope.storage.schema import REPORT
from jupyter_gradscope.storage.shapes import layout
from jupyter_gradscope.storage.versions import present_version

FOLDER = Path(__file__).with_name("versions")
PRESENT = FOLDER / f"{present_version()}.json"
ADVICE = "The format has changed, which needs a new version: see docs/saving.md."

WITHOUT_FRAMEWORKS = """
import importlib.util, io, sys
sys.modules.update(dict.fromkeys(["torch", "tensorflow", "keras", "jax", "ml_dtypes"]))
import jupyter_gradscope

report = jupyter_gradscope.load(sys.argv[1])
report.plot().savefig(io.BytesIO())
report.plot("model.0.weight").savefig(io.BytesIO())
assert not importlib.util.find_spec("pandas") or len(report.to_frame())
report.save("again.html")
print(report, report.tensors, report.batch)
"""


def test_the_format_is_that_of_its_version(tmp_path):
    assert layout(REPORT) == PRESENT.with_suffix(".txt").read_text(), ADVICE
    load(PRESENT).save(tmp_path / "again.json")
    again = json.loads((tmp_path / "again.json").read_text())
    assert again == json.loads(PRESENT.read_text()), ADVICE


@pytest.mark.parametrize("version", range(1, present_version() + 1))
def test_every_version_loads(version):
    path = FOLDER / f"{version}.json"
    assert json.loads(path.read_text())["version"] == version
    report = load(path)
    finding = report.findings[0]
    assert (finding.kind, finding.phase, finding.op) == ("nonfinite", "backward", "sqrt")
    assert (finding.step, finding.location.file, finding.location.line) == (3, "program.py", 9)
    fixed = finding.fixes[0].apply((FOLDER / "program.py").read_text())
    assert "return torch.linalg.vector_norm(a - b)" in fixed
    weight = report.tensors["model.0.weight"]
    assert (weight.step, weight.shape, weight.gradient.nan) == (3, (2, 2), 4)
    norms = report.history.gradient_norm["model.0.weight"]
    assert norms.steps == (0, 1, 2, 3) and math.isnan(norms.values[3])
    assert norms.values[0] == pytest.approx(2)
    assert report.history.update_size["model.0.weight"].values[0] == pytest.approx(0.2)
    assert report.resume_step == 3 and report.batch["x"].tolist() == [[1, 3]]


def test_a_report_opens_whole_without_a_framework(tmp_path):
    command = [sys.executable, "-c", WITHOUT_FRAMEWORKS, PRESENT]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert "born in sqrt's backward" in done.stdout and "model.0.bias" in done.stdout
