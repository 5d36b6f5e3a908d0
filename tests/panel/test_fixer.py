"""The kernel's part of Apply and Undo, without a browser."""

import math

import pytest

from jupyter_gradscope.live import Refusal
from jupyter_gradscope.notebook.panel.fixer import Fixer
from jupyter_gradscope.notebook.panel.weights import describe_weights

SPOIL = "step([5.0, 5.0])\nstep(weights())\nstep([5.0, 5.0])"


def fixer_for(notebook, report, busy=False):
    return Fixer(notebook.shell, report, lambda: busy, None)


def cell(text):
    return {"id": "a", "text": text}


def is_finite(notebook):
    return all(map(math.isfinite, notebook.run("weights()")))


def test_apply_rewinds_and_undo_brings_the_fault_back(notebook, trainer):
    report = notebook.check(SPOIL)
    weights = describe_weights(report)
    assert weights["spoiled"] and "its 3 steps are discarded" in weights["ifRewound"]
    fixer = fixer_for(notebook, report)
    change = fixer.apply(1, cell(trainer.setup), rewind=True)
    assert trainer.culprit not in change["text"] and not change["needsRerun"]
    assert notebook.run("weights()") == [1.0, 2.0]
    assert notebook.check(SPOIL).ok

    assert fixer.undo(cell(change["text"]))["text"] == trainer.setup
    assert is_finite(notebook)
    assert not notebook.check(SPOIL).ok


@pytest.mark.parametrize("why", ["edited since", "running a cell", "redefined", "have changed"])
def test_a_refusal_changes_nothing(notebook, trainer, why):
    report = notebook.check(SPOIL)
    if why == "redefined":
        notebook.run("def distance(x): return 0")
    if why == "have changed":
        writes = {"torch": "w.data.fill_(7.0)", "tensorflow": "w.assign([7.0, 7.0])"}
        notebook.run(writes.get(trainer.name, "w = jnp.full(2, 7.0)"))
    before = repr(notebook.run("weights()")), notebook["distance"].__code__
    text = trainer.setup + ("print(1)" if why == "edited since" else "")
    with pytest.raises(Refusal, match=why):
        fixer_for(notebook, report, busy=why == "running a cell").apply(1, cell(text), rewind=True)
    assert (repr(notebook.run("weights()")), notebook["distance"].__code__) == before


def test_undo_spares_a_cell_that_was_edited_after_the_fix(notebook, trainer):
    fixer = fixer_for(notebook, notebook.check(SPOIL))
    fixed = fixer.apply(1, cell(trainer.setup), rewind=False)["text"]
    assert not is_finite(notebook)
    with pytest.raises(Refusal, match="edited since the fix"):
        fixer.undo(cell(f"{fixed}print(1)"))


def test_a_model_that_was_spoiled_before_goes_back_further(notebook, trainer):
    notebook.check(SPOIL)
    weights = describe_weights(notebook.check("step([5.0, 5.0])"))
    assert weights["spoiled"] and "the earlier check" in weights["ifRewound"]


def test_spoiled_weights_without_a_snapshot_are_named(notebook, trainer, monkeypatch):
    monkeypatch.setenv("JUPYTER_GRADSCOPE_RESTORE_MB", "0")
    weights = describe_weights(notebook.check(SPOIL))
    assert not weights["canRewind"] and "JUPYTER_GRADSCOPE_RESTORE_MB is 0" in weights["ifKept"]


def test_a_rerun_does_not_add_to_a_nan_gradient(notebook):
    pytest.importorskip("torch")
    notebook.run(setup := "import torch\ndef size(x): return torch.sqrt((x**2).sum())")
    notebook.run("w = torch.zeros(2, requires_grad=True)")
    report = notebook.check("size(w).backward()")
    assert describe_weights(report) is None
    fixer_for(notebook, report).apply(1, cell(setup), rewind=False)
    assert notebook.run("size(w).backward(); w.grad.tolist()") == [0, 0]


def test_undo_in_a_keras_layer_that_was_traced_with_the_fix(notebook):
    pytest.importorskip("tensorflow")
    layer = (
        "import keras\n\nclass Size(keras.layers.Layer):\n"
        "    def call(self, x):\n        return keras.ops.norm(x, axis=1)"
    )
    notebook.run(layer)
    notebook.run("""
        import numpy as np
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), Size()])
        model.compile("sgd", "mse")
    """)
    fit = "model.fit(np.zeros((4, 2)), np.ones(4), verbose=0)"
    fixer = fixer_for(notebook, notebook.check(fit))
    fixed = fixer.apply(1, cell(layer), rewind=True)["text"]
    assert notebook.check(fit).ok
    assert not fixer.undo(cell(fixed))["needsRerun"]
    assert not notebook.check(fit).ok
