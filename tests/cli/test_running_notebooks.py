"""`jupyter-gradscope run notebook.ipynb`, and its edits."""

import json

import pytest

from jupyter_gradscope import load
from jupyter_gradscope.cli.console import UsageError
from jupyter_gradscope.cli.ipynb import NotebookFile

DISTANCE = "def distance(x):  # Größe\n    return torch.sqrt((x ** 2).sum())"


def notebook_of(*cells, **metadata):
    """A cell is its code, or its code and other entries."""
    output = {"output_type": "stream", "name": "stdout", "text": ["é 1e-7\n"]}
    blank = {"cell_type": "code", "execution_count": 9, "metadata": {}, "outputs": [output]}
    pairs = [(cell, {}) if isinstance(cell, str) else cell for cell in cells]
    cells = [{**blank, "source": text.splitlines(True), **more} for text, more in pairs]
    return {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4}


def test_a_notebook_runs_with_its_magics_and_is_fixed(command, tmp_path):
    pytest.importorskip("torch")
    content = notebook_of(
        (DISTANCE, {"cell_type": "markdown"}),
        "%matplotlib inline\n%load_ext jupyter_gradscope\nimport torch, sibling\n!echo in a shell",
        "",
        ("1 / 0", {"metadata": {"tags": ["raises-exception"]}}),
        ("raise SystemExit(9)", {"metadata": {"tags": ["skip-execution"]}}),
        DISTANCE,
        "%%time\nw = torch.zeros(2, requires_grad=True)\ndistance(w).backward()",
        "%%gradcheck -o report\nz = torch.tensor([200.0, 0.0], requires_grad=True)\n"
        "torch.log(torch.softmax(z, -1))[1].backward()",
        "import asyncio\nawait asyncio.sleep(0)\n"
        "print('its own:', report.ok, open('sibling.py').read())",
    )
    folder = tmp_path / "study"
    folder.mkdir()
    (folder / "sibling.py").write_text("# beside it")
    before = json.dumps(content, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode()
    (folder / "n.ipynb").write_bytes(before)

    run = command("run", "study/n.ipynb", "--fix", "--out", "r.json")
    assert run.returncode == 1, run.stderr
    assert "in a shell" in run.stdout and "its own: False # beside it" in run.stdout
    places = [(f.op, f.location.file, f.location.line) for f in load(tmp_path / "r.json").findings]
    assert places == [("sqrt", "Cell [3]", 2), ("log", "Cell [5]", 3)]
    expected = before.replace(b"torch.log(torch.softmax(z, -1))", b"torch.log_softmax(z, dim=-1)")
    head, _, tail = expected.rpartition(b"torch.sqrt((x ** 2).sum())")
    assert (folder / "n.ipynb").read_bytes() == head + b"torch.linalg.vector_norm(x)" + tail
    assert (folder / "n.ipynb.orig").read_bytes() == before


def test_a_failing_cell_ends_the_run(command, tmp_path):
    (tmp_path / "n.ipynb").write_text(json.dumps(notebook_of("{}['lost']", "print('went on')")))
    run = command("run", "n.ipynb")
    assert run.returncode == 1 and run.stderr.count("KeyError: 'lost'") == 1
    assert "went on" not in run.stdout and "Nothing was checked" in run.stdout
    assert "jupyter_gradscope" not in run.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", [{}, {"indent": 1}, {"indent": "\t", "ensure_ascii": False}])
def test_an_edit_keeps_the_layout_of_the_file(tmp_path, encoding, layout):
    def encoded(middle, last):
        content = notebook_of("a = 'é'\nb", middle, ("", {"source": last}))
        return json.dumps(content, **layout).encode(encoding)

    (tmp_path / "n.ipynb").write_bytes(encoded("a = 'é'\nb", 'c = {"source": 1}'))
    edited = NotebookFile(str(tmp_path / "n.ipynb")).with_sources({1: "x\na = 'é'\n", 2: "y\nz"})
    assert edited == encoded("x\na = 'é'\n", "y\nz")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (notebook_of("1", kernelspec={"language": "R"}), "in R, not in Python"),
        (notebook_of(("1", {"cell_type": "Code"})), "nbformat 4"),
        ({"worksheets": [], "nbformat": 3}, "nbformat 4"),
    ],
)
def test_what_cannot_be_run_whole_is_refused(tmp_path, content, cause):
    (tmp_path / "n.ipynb").write_text(json.dumps(content))
    with pytest.raises(UsageError, match=cause):
        NotebookFile(str(tmp_path / "n.ipynb"))
